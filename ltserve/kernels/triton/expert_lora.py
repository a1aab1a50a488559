"""The adapters' part of the experts' products: `lora`'s tiles on pairs of one expert, and the factors' gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import half, launch, power_over, tiles
from ltserve.kernels.triton.lora import LORA_TOKENS, NO_SLOT, expanded, next_slot, shrink_span, store_shrunk
from ltserve.kernels.triton.routing import grouped, most_tiles, own_pairs, sort
from ltserve.kernels.triton.sparse import multiplied, strided
from ltserve.spec.training import MAX_RANK

_COLUMNS = 128
_PAIRS, _RANKS, _DEPTH = 64, 16, 32  # of a gradient's tile


@triton.jit(do_not_specialize=["pairs", "slot_floats"])
def expert_shrink_kernel(
    x: tl.tensor, order: tl.tensor, bounds: tl.tensor, slots: tl.tensor, factors: tl.tensor, entries: tl.tensor,
    shrunk: tl.tensor, pairs: tl.tensor, slot_floats: tl.tensor,
    COUNT: tl.constexpr, GROUPS: tl.constexpr, PAIRS: tl.constexpr, TOP: tl.constexpr, STRIDE: tl.constexpr,
    INPUTS: tl.constexpr, HALF: tl.constexpr, SHARING: tl.constexpr, SPAN: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    expert, p, real = own_pairs(order, bounds, COUNT, GROUPS, PAIRS)
    chosen = tl.load(slots + p // TOP, real & (expert < COUNT), -1)
    store_shrunk(
        x, p // SHARING, chosen, expert, factors, entries, shrunk, p, 0, tl.program_id(1), pairs, slot_floats,
        STRIDE, 1, INPUTS, SPAN, SPLIT, HALF,
    )  # fmt: skip


@triton.jit(do_not_specialize=["pairs", "slot_floats"])
def expert_expand_kernel(
    out: tl.tensor, order: tl.tensor, bounds: tl.tensor, slots: tl.tensor, factors: tl.tensor, entries: tl.tensor,
    shrunk: tl.tensor, pairs: tl.tensor, slot_floats: tl.tensor,
    COUNT: tl.constexpr, GROUPS: tl.constexpr, PAIRS: tl.constexpr, TOP: tl.constexpr, STRIDE: tl.constexpr,
    INPUTS: tl.constexpr, HALF: tl.constexpr, OUTPUTS: tl.constexpr, PIECES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    expert, p, real = own_pairs(order, bounds, COUNT, GROUPS, PAIRS)
    chosen, first = tl.load(slots + p // TOP, real & (expert < COUNT), -1), tl.program_id(1) * COLUMNS
    if next_slot(chosen, -1) == NO_SLOT:
        return
    n = first + tl.arange(0, COLUMNS)[None, :]
    places, inside = out + p[:, None] * OUTPUTS + n, real[:, None] & (n < OUTPUTS)
    values = expanded(
        tl.load(places, inside, 0.0), p, first, chosen, expert, shrunk, factors, entries, pairs, slot_floats,
        STRIDE, 1, INPUTS, PIECES, HALF,
    )  # fmt: skip
    tl.store(places, values, inside)


def add(
    out: Tensor, x: Tensor, order: Tensor, bounds: Tensor, top_k: int, each: int,
    slots: Tensor, factors: Tensor, entries: Tensor, few: bool,
) -> None:  # fmt: skip
    """A token has `each` rows of `x`. `entries` are those of one projection."""
    pairs, count, inputs, outputs = order.shape[0], bounds.shape[0] - 1, x.shape[1], out.shape[1] // top_k
    span, programs = shrink_span(inputs), most_tiles(pairs, count, LORA_TOKENS.value)
    shrunk = x.new_empty(pieces := tiles(inputs, span) if few else 1, pairs, MAX_RANK)
    arguments = order, bounds, slots, factors, entries, shrunk, pairs, factors.shape[1]
    constants = grouped(count, LORA_TOKENS.value) | {"TOP": top_k, "STRIDE": entries.stride(0), "INPUTS": inputs}
    launch(
        expert_shrink_kernel, (programs, pieces), x, *arguments, **constants,
        HALF=half(), SHARING=top_k // each, SPAN=span, SPLIT=few,
    )  # fmt: skip
    launch(
        expert_expand_kernel, (programs, tiles(outputs, _COLUMNS)), out, *arguments, **constants,
        HALF=half(), OUTPUTS=outputs, PIECES=pieces, COLUMNS=_COLUMNS, num_stages=1,
    )  # fmt: skip


@triton.jit
def by_pair_kernel(
    out: tl.tensor, left: tl.tensor, right: tl.tensor, order: tl.tensor, bounds: tl.tensor,
    depth: tl.tensor, width: tl.tensor, left_row: tl.tensor,
    right_expert: tl.tensor, right_row: tl.tensor, right_column: tl.tensor, scale: tl.tensor,
    COUNT: tl.constexpr, GROUPS: tl.constexpr, PAIRS: tl.constexpr,
    SHARING: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to each pair's row of `out` its row of `left`, times its expert's matrix in `right`."""
    expert, p, real = own_pairs(order, bounds, COUNT, GROUPS, PAIRS)
    if expert >= COUNT:
        return
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    columns = right + expert.to(tl.int64) * right_expert + tl.minimum(n, width - 1) * right_column
    total = multiplied(left + p // SHARING * left_row, 1, columns, right_row, depth, DEPTH, "tf32")
    places, inside = strided(out, p, width, n, 1), real[:, None] & (n[None, :] < width)
    tl.store(places, tl.load(places, inside) + total * scale, inside)


@triton.jit
def by_expert_kernel(
    out: tl.tensor, left: tl.tensor, right: tl.tensor, order: tl.tensor, bounds: tl.tensor,
    rank: tl.tensor, width: tl.tensor, out_expert: tl.tensor, right_row: tl.tensor,
    SHARING: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to each expert's matrix in `out` the outer products of its pairs' rows, in the order of the pairs."""
    expert = tl.program_id(0).to(tl.int64)
    r, n = tl.program_id(1) * RANKS + tl.arange(0, RANKS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    total, end = tl.zeros((RANKS, COLUMNS), tl.float32), tl.load(bounds + 2 * expert + 1)
    for first in range(tl.load(bounds + 2 * expert), end, DEPTH):
        i = first + tl.arange(0, DEPTH)
        p = tl.load(order + i, i < end, 0)
        a = tl.load(strided(left, r, 1, p, rank), (r[:, None] < rank) & (i[None, :] < end), 0.0)
        b = tl.load(strided(right, p // SHARING, right_row, n, 1), (i[:, None] < end) & (n[None, :] < width), 0.0)
        total = tl.dot(a, b, total, "tf32")
    places, inside = strided(out + expert * out_expert, r, width, n, 1), (r[:, None] < rank) & (n[None, :] < width)
    tl.store(places, tl.load(places, inside) + total, inside)


def expert_lora_backward(
    d_out: Tensor, x: Tensor, chosen: Tensor, inputs: int, first: int, count: int, factors: Tensor, entries: Tensor,
    projection: int, d_factors: Tensor, d_x: Tensor | None,
) -> None:  # fmt: skip
    """In TF32, as any other layer's. `entries` lie on the host."""
    entry = entries[0, projection]
    (offset, rank, column, outputs), scale = entry[:4].tolist(), float(entry[4:].view(torch.float32))
    if not rank:
        return
    (order, bounds), each = sort(chosen, first, count), rank * (inputs + outputs)
    pairs, rows = len(order), x.contiguous().view(-1, inputs)
    ours = d_out.contiguous().view(pairs, -1)[:, column : column + outputs]

    def split(slot: Tensor) -> list[Tensor]:
        both = slot[offset : offset + count * each].view(count, each).split([rank * inputs, rank * outputs], 1)
        return [factor.unflatten(1, (rank, -1)) for factor in both]

    def by_pair(out: Tensor, left: Tensor, right: Tensor, gain: float) -> Tensor:
        depth, width = right.shape[1:]
        columns = min(_COLUMNS, power_over(width, _RANKS))
        launch(
            by_pair_kernel, (most_tiles(pairs, count, _PAIRS), tiles(width, columns)), out, left, right, order, bounds,
            depth, width, left.stride(0), *right.stride(), gain, **grouped(count, _PAIRS),
            SHARING=pairs // len(left), DEPTH=_DEPTH, COLUMNS=columns,
        )  # fmt: skip
        return out

    (a, b), (d_a, d_b) = split(factors[0]), split(d_factors)
    shrunk = by_pair(x.new_zeros(pairs, rank), rows, a.mT, scale)
    d_shrunk = by_pair(x.new_zeros(pairs, rank), ours, b.mT, scale)
    for out, left, right in (d_a, d_shrunk, rows), (d_b, shrunk, ours):
        launch(
            by_expert_kernel, (count, tiles(rank, _RANKS), tiles(right.shape[1], _COLUMNS)),
            out, left, right, order, bounds, rank, right.shape[1], each, right.stride(0),
            SHARING=pairs // len(right), RANKS=_RANKS, DEPTH=_DEPTH, COLUMNS=_COLUMNS,
        )  # fmt: skip
    if d_x is not None:
        by_pair(d_x, d_shrunk, a, 1.0)
