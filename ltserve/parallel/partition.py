"""Which rows, heads and layers each rank gets. Nothing needs to divide evenly."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

_PANEL = 32  # the columns in a kernel's tile, and most formats' block size


def shard_range(total: int, rank: int, size: int) -> range:
    """Returns a rank's range in an even split."""
    return range(-(-total * rank // size), -(-total * (rank + 1) // size))


def shard_of(items: range, rank: int, size: int) -> range:
    span = shard_range(len(items), rank, size)
    return items[span.start : span.stop]


def aligned_shard_range(total: int, rank: int, size: int) -> range:
    """Splits in whole kernel tiles if that stays balanced. Later ranks get the extra, and earlier ones more heads."""
    unit = _PANEL if total >= 4 * _PANEL * size else 1
    first, end = (unit * (-(-total // unit) * i // size) for i in (rank, rank + 1))
    return range(first, min(end, total))


def of_heads(heads: int, kv_heads: int, rank: int, size: int) -> tuple[range, range]:
    """Returns a rank's query heads and KV heads. With more ranks than KV heads, ranks replicate a KV head."""
    group = heads // kv_heads
    if size <= kv_heads:
        kv = shard_range(kv_heads, rank, size)
        return range(kv.start * group, kv.stop * group), kv
    head = rank * kv_heads // size
    holders = shard_range(size, head, kv_heads)
    queries = shard_range(group, rank - holders.start, len(holders))
    return range(head * group + queries.start, head * group + queries.stop), range(head, head + 1)


def of_blocks(costs: Sequence[float], last: float, stages: int) -> list[range]:
    """Splits the blocks into non-empty stages of nearly equal cost. The last stage has an extra cost of `last`."""
    before, cuts = list(accumulate(costs, initial=0)), [0]
    for stage in range(1, stages):
        target = (before[-1] + last) * stage / stages
        choices = range(cuts[-1] + 1, len(costs) - (stages - stage) + 1)
        cuts.append(min((abs(before[cut] - target), cut) for cut in choices)[1])
    return [range(*ends) for ends in pairwise([*cuts, len(costs)])]
