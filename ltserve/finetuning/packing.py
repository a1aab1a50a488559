"""Cuts a batch into microbatches, whose sequences are concatenated without padding.

Examples are sorted, so that those which begin alike are neighbours, and what they share is computed once: a system
prompt, a list of tools, a preference's prompt. The cuts depend on the data and the device alone, so memory cannot
change a result.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from msgspec.structs import replace

from ltserve.data.dataset import Example
from ltserve.spec.images import ImageTokens
from ltserve.spec.training import PackedSequence, input_tokens
from ltserve.text.examples import LabelledSequence

LABEL_COST = 0.25  # the cost of the head for a label, relative to the blocks' for a token, in a small model


def microbatches(
    examples: Iterable[Example], extra_tokens: int, long_rope_after: int = 0
) -> Iterator[list[PackedSequence]]:
    """Cuts the examples into microbatches, each with at most `extra_tokens` beyond its largest example."""
    microbatch: list[PackedSequence] = []
    size = largest = 0
    for example in sorted(examples, key=_order):
        alone = _rows(example, [], long_rope_after)
        joining = _rows(example, microbatch, long_rope_after)
        largest, size = max(largest, input_tokens(alone)), size + input_tokens(joining)
        if size > largest + extra_tokens:
            yield microbatch
            microbatch, joining = [], alone
            size = largest = input_tokens(alone)
        microbatch += joining
    if microbatch:
        yield microbatch


def shares(examples: Sequence[Example], count: int) -> list[list[Example]]:
    """Splits the examples into `count` shares of nearly equal work: costliest first, each to the lightest share."""
    if count == 1:
        return [list(examples)]
    ordered = sorted(examples, key=_order)
    costs = []
    for i, example in enumerate(ordered):
        neighbour = _rows(ordered[abs(i - 1)], []) if len(ordered) > 1 else []
        costs.append(sum(row.num_inputs + LABEL_COST * len(row.label_positions) for row in _rows(example, neighbour)))
    assigned: list[list[Example]] = [[] for _ in range(count)]
    totals = [0.0] * count
    for i in sorted(range(len(ordered)), key=lambda i: -costs[i]):
        lightest = totals.index(min(totals))
        assigned[lightest].append(ordered[i])
        totals[lightest] += costs[i]
    return assigned


def most_tokens(examples: Iterable[Example], extra_tokens: int, long_rope_after: int = 0) -> int:
    """An upper bound on the tokens in any microbatch of these examples."""
    sizes = array("i", (input_tokens(_rows(example, [], long_rope_after)) for example in examples))
    return min(sum(sizes), max(sizes) + extra_tokens)


def _order(example: Example) -> tuple[list[bytes], "array[int]"]:
    return [image.file.digest for image in example[0].images], example[0].tokens


def _rows(example: Example, before: list[PackedSequence], long_rope_after: int = 0) -> list[PackedSequence]:
    """Returns the example's rows, each sharing what it can with the previous one. The first follows `before`."""
    rows = before[-1:]
    for row in (part for sequence in example for part in _by_rope_factors(sequence, long_rope_after)):
        # With LongRoPE's other factors, the same tokens have other keys.
        previous, shared = rows[-1].tokens if rows and rows[-1].long_rope == row.long_rope else [], 0
        most = min(len(row.tokens) - 1, len(previous) - 1, _first_other_image(row, rows[-1]) if rows else 0)
        while shared < most and row.tokens[shared] == previous[shared]:
            shared += 1
        rows.append(replace(row, shared=shared))
    return rows[bool(before) :]


def _first_other_image(row: PackedSequence, other: PackedSequence) -> int:
    """The position from which two rows' images differ, though their tokens may not."""
    pair = next((pair for pair in zip_longest(row.images, other.images) if pair[0] != pair[1]), ())
    return min((image.spans[0].start for image in pair if image), default=len(row.tokens))


def _by_rope_factors(sequence: LabelledSequence, long_rope_after: int) -> Iterator[PackedSequence]:
    """Yields a sequence as one row, or as two if it is a GRPO sample that outgrew LongRoPE's short factors.

    Each sampled token must be scored with the factors that it was drawn with.
    """
    ids, labels, sampled = sequence.tokens.tolist(), sequence.label_positions.tolist(), list(sequence.sampled)
    images = [ImageTokens(image.file.digest, image.spans) for image in sequence.images]
    is_long = 0 < long_rope_after < len(ids)
    if short := bisect_right(labels, long_rope_after) if is_long and sampled else 0:
        yield PackedSequence(ids[: labels[short - 1] + 1], labels[:short], 0, sequence.advantage, sampled[:short])
    if not short or labels[short:]:
        yield PackedSequence(ids, labels[short:], 0, sequence.advantage, sampled[short:], is_long, images)
