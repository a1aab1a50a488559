"""Context parallelism: token mixing when each rank has only a share of the microbatch's tokens."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ltserve import parallel
from ltserve.kernels import reference
from ltserve.kernels.recurrent import ScanInputs
from ltserve.layers.attention import PagedAttention, columns_of
from ltserve.layers.recurrent import Scan, ShortConv
from ltserve.layers.weight import data
from ltserve.models.language_model import LanguageModel, attention_layers
from ltserve.parallel import partition
from ltserve.parallel.ulysses import by_heads
from ltserve.spec.errors import LtserveError
from ltserve.spec.layout import DataParallelism
from ltserve.training.packed import PackedTokens


def check(model: LanguageModel, parallelism: DataParallelism) -> None:
    """Refuses a `--cp` that cannot split this rank's layers."""
    cp, is_hybrid = parallelism.cp, bool(model.slot_blocks)
    if cp > 1 and is_hybrid and parallelism.cp_mode == "ring":
        raise LtserveError("a ring cannot split recurrent layers, which take tokens in order; use --cp-mode ulysses")
    heads = [layer.head_config.queries for layer in attention_layers(model)]
    heads += (layer.heads for layer in model.modules() if isinstance(layer, Scan))
    if parallelism.exchanges_heads(is_hybrid) and cp > (most := min(heads, default=cp)):
        raise LtserveError(
            f"Ulysses needs a head for each of the {cp} ranks of --cp, and a rank of --tp has {most}; lower either"
            + ", or use --cp-mode ring" * (not is_hybrid)
        )


def ring_attention(layer: PagedAttention, qkv: Tensor, whole: PackedTokens, group: ProcessGroup) -> Tensor:
    heads = layer.head_config
    q, k, v = reference.split_as_cached(qkv, heads, layer.kv_dtype)
    scores: dict[str, Any] = {"scale": heads.scale, "window": heads.window, "softcap": heads.softcap}
    scores |= {"sinks": data(layer.sinks), "positions": whole.positions, "ends": whole.ends}
    return parallel.ring_attention(q.contiguous(), k, v, group, **scores).flatten(1)


def attend_by_heads(
    layer: PagedAttention, qkv: Tensor, attend: Callable[[PagedAttention, Tensor], Tensor], group: ProcessGroup
) -> Tensor:
    heads, dim = layer.head_config, layer.head_dim
    shares = [partition.of_heads(heads.queries, heads.kv, rank, group.size()) for rank in range(group.size())]
    sections = [(heads.queries, dim), *[(heads.kv, dim)] * (2 - heads.latent)]
    columns = [_columns(sections, [queries, kv, kv]) for queries, kv in shares]
    part = layer.with_heads(*shares[group.rank()])
    return by_heads(qkv, columns, [len(spans[0]) for spans in columns], lambda x: attend(part, x), group)


def convolve_by_channels(
    layer: ShortConv, x: Tensor, convolve: Callable[[ShortConv, Tensor], Tensor], group: ProcessGroup
) -> Tensor:
    shares = [partition.shard_range(layer.channels, rank, group.size()) for rank in range(group.size())]
    part = layer.with_channels(shares[group.rank()])
    return by_heads(x, [[span] for span in shares], [*map(len, shares)], lambda x: convolve(part, x), group)


def scan_by_heads(
    layer: Scan, inputs: ScanInputs, scan: Callable[[Scan, ScanInputs], Tensor], group: ProcessGroup
) -> Tensor:
    given = [x for x in inputs if x is not None]
    shares = [partition.of_heads(layer.heads, layer.groups, rank, group.size()) for rank in range(group.size())]
    sections = [*[(layer.groups, layer.key_dim)] * 2, (layer.heads, layer.value_dim), *[(layer.heads, 1)] * 2]
    columns = [_columns(sections[: len(given)], [groups, groups, heads, heads, heads]) for heads, groups in shares]
    part, sizes = layer.with_heads(*shares[group.rank()]), [*map(len, columns[group.rank()])]
    widths = [len(spans[2]) for spans in columns]
    return by_heads(torch.cat(given, 1), columns, widths, lambda x: scan(part, ScanInputs(*x.split(sizes, 1))), group)


def _columns(sections: list[tuple[int, int]], heads: list[range]) -> list[range]:
    """The columns of some `heads` in each of a row's `sections`, which are given as heads and a head's size."""
    starts = accumulate((count * dim for count, dim in sections), initial=0)
    spans = (columns_of(some, dim) for some, (_, dim) in zip(heads, sections, strict=False))
    return [range(first + span.start, first + span.stop) for first, span in zip(starts, spans, strict=False)]
