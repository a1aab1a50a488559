"""LoRA for the experts' matmuls: `lora`'s tiles applied to one expert's token-expert pairs, and the backward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import cdiv, half_dtype, launch, next_power_of_2
from ltserve.kernels.triton.lora import (
    LORA_TOKENS,
    NO_SLOT,
    if_adapted,
    lora_expand,
    lora_shrink,
    next_slot,
    shrink_span,
)
from ltserve.kernels.triton.routing import group_constants, max_tiles, program_pairs, sort
from ltserve.kernels.triton.sparse import matmul_tile, tile_ptrs
from ltserve.spec.training import MAX_RANK

_COLUMNS = 128
_PAIRS, _RANKS, _DEPTH = 64, 16, 32  # the tile sizes of the backward kernels


@triton.jit(do_not_specialize=["pairs", "slot_floats"])
def expert_shrink_kernel(
    x: tl.tensor, order: tl.tensor, bounds: tl.tensor, slots: tl.tensor, factors: tl.tensor, entries: tl.tensor,
    shrunk: tl.tensor, pairs: tl.tensor, slot_floats: tl.tensor,
    COUNT: tl.constexpr, GROUPS: tl.constexpr, PAIRS: tl.constexpr, TOP: tl.constexpr, STRIDE: tl.constexpr,
    INPUTS: tl.constexpr, HALF: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, SPAN: tl.constexpr, SPLIT: tl.constexpr,
) -> None:  # fmt: skip
    expert, p, valid = program_pairs(order, bounds, COUNT, GROUPS, PAIRS)
    chosen = tl.load(slots + p // TOP, valid & (expert < COUNT), -1)
    lora_shrink(
        x, p // PAIRS_PER_ROW, chosen, expert, factors, entries, shrunk, p, 0, tl.program_id(1), pairs, slot_floats,
        STRIDE, 1, INPUTS, SPAN, SPLIT, HALF,
    )  # fmt: skip


@triton.jit(do_not_specialize=["pairs", "slot_floats"])
def expert_expand_kernel(
    out: tl.tensor, order: tl.tensor, bounds: tl.tensor, slots: tl.tensor, factors: tl.tensor, entries: tl.tensor,
    shrunk: tl.tensor, pairs: tl.tensor, slot_floats: tl.tensor,
    COUNT: tl.constexpr, GROUPS: tl.constexpr, PAIRS: tl.constexpr, TOP: tl.constexpr, STRIDE: tl.constexpr,
    INPUTS: tl.constexpr, HALF: tl.constexpr, OUTPUTS: tl.constexpr, PIECES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    expert, p, valid = program_pairs(order, bounds, COUNT, GROUPS, PAIRS)
    chosen = tl.load(slots + p // TOP, valid & (expert < COUNT), -1)
    if next_slot(chosen, -1) == NO_SLOT:
        return
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    pointers, mask = out + p[None, :] * OUTPUTS + n[:, None], valid[None, :] & (n[:, None] < OUTPUTS)
    values = lora_expand(
        tl.load(pointers, mask, 0.0), p, n, chosen, expert, shrunk, factors, entries, pairs, slot_floats,
        STRIDE, 1, INPUTS, PIECES, HALF,
    )  # fmt: skip
    tl.store(pointers, values, mask)


def add(
    out: Tensor, x: Tensor, order: Tensor, bounds: Tensor, top_k: int, each: int,
    slots: Tensor, factors: Tensor, entries: Tensor, few: bool,
) -> None:  # fmt: skip
    """Adds the LoRA terms to `out`. `x` has `each` rows per token, and `entries` are those of one projection."""
    pairs, count, inputs, outputs = order.shape[0], bounds.shape[0] - 1, x.shape[1], out.shape[1] // top_k
    span, programs = shrink_span(inputs), if_adapted(max_tiles(pairs, count, LORA_TOKENS.value), factors)
    shrunk = out.new_empty(pieces := cdiv(inputs, span) if few else 1, pairs, MAX_RANK)
    arguments = order, bounds, slots, factors, entries, shrunk, pairs, factors.shape[1]
    constants = group_constants(count, LORA_TOKENS.value)
    constants |= {"TOP": top_k, "STRIDE": entries.stride(0), "INPUTS": inputs}
    launch(
        expert_shrink_kernel, (programs, pieces), x, *arguments, **constants,
        HALF=half_dtype(), PAIRS_PER_ROW=top_k // each, SPAN=span, SPLIT=few,
    )  # fmt: skip
    launch(
        expert_expand_kernel, (programs, cdiv(outputs, _COLUMNS)), out, *arguments, **constants,
        HALF=half_dtype(), OUTPUTS=outputs, PIECES=pieces, COLUMNS=_COLUMNS, num_stages=1,
    )  # fmt: skip


@triton.jit
def by_pair_kernel(
    out: tl.tensor, left: tl.tensor, right: tl.tensor, order: tl.tensor, bounds: tl.tensor,
    depth: tl.tensor, width: tl.tensor, left_row: tl.tensor,
    right_expert: tl.tensor, right_row: tl.tensor, right_column: tl.tensor, scale: tl.tensor,
    COUNT: tl.constexpr, GROUPS: tl.constexpr, PAIRS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to each pair's row of `out` its row of `left`, times its expert's matrix in `right`."""
    expert, p, valid = program_pairs(order, bounds, COUNT, GROUPS, PAIRS)
    if expert >= COUNT:
        return
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    columns = right + expert.to(tl.int64) * right_expert + tl.minimum(n, width - 1) * right_column
    total = matmul_tile(left + p // PAIRS_PER_ROW * left_row, 1, columns, right_row, depth, DEPTH, "tf32")
    pointers, mask = tile_ptrs(out, p, width, n, 1), valid[:, None] & (n[None, :] < width)
    tl.store(pointers, tl.load(pointers, mask) + total * scale, mask)


@triton.jit
def by_expert_kernel(
    out: tl.tensor, left: tl.tensor, right: tl.tensor, order: tl.tensor, bounds: tl.tensor,
    rank: tl.tensor, width: tl.tensor, out_expert: tl.tensor, right_row: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr, RANKS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds to each expert's matrix in `out` the outer products of its pairs' rows, in the order of the pairs."""
    expert = tl.program_id(0).to(tl.int64)
    r, n = tl.program_id(1) * RANKS + tl.arange(0, RANKS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    total, end = tl.zeros((RANKS, COLUMNS), tl.float32), tl.load(bounds + 2 * expert + 1)
    for first in range(tl.load(bounds + 2 * expert), end, DEPTH):
        i = first + tl.arange(0, DEPTH)
        p = tl.load(order + i, i < end, 0)
        a = tl.load(tile_ptrs(left, r, 1, p, rank), (r[:, None] < rank) & (i[None, :] < end), 0.0)
        b = tl.load(
            tile_ptrs(right, p // PAIRS_PER_ROW, right_row, n, 1), (i[:, None] < end) & (n[None, :] < width), 0.0
        )
        total = tl.dot(a, b, total, "tf32")
    pointers = tile_ptrs(out + expert * out_expert, r, width, n, 1)
    mask = (r[:, None] < rank) & (n[None, :] < width)
    tl.store(pointers, tl.load(pointers, mask) + total, mask)


def expert_lora_backward(
    d_out: Tensor, x: Tensor, chosen: Tensor, inputs: int, first: int, count: int, factors: Tensor, entries: Tensor,
    projection: int, d_factors: Tensor, d_x: Tensor | None,
) -> None:  # fmt: skip
    """Accumulates the experts' LoRA gradients in TF32. `entries` must be on the CPU."""
    entry = entries[0, projection]
    (offset, rank, column, outputs), scale = entry[:4].tolist(), float(entry[4:].view(torch.float32))
    if not rank:
        return
    (order, bounds), each = sort(chosen, first, count), rank * (inputs + outputs)
    pairs, rows = len(order), x.contiguous().view(-1, inputs)
    d_part = d_out.contiguous().view(pairs, -1)[:, column : column + outputs]

    def split(slot: Tensor) -> list[Tensor]:
        both = slot[offset : offset + count * each].view(count, each).split([rank * inputs, rank * outputs], 1)
        return [factor.unflatten(1, (rank, -1)) for factor in both]

    def by_pair(out: Tensor, left: Tensor, right: Tensor, alpha: float) -> Tensor:
        depth, width = right.shape[1:]
        columns = min(_COLUMNS, next_power_of_2(width, _RANKS))
        launch(
            by_pair_kernel, (max_tiles(pairs, count, _PAIRS), cdiv(width, columns)), out, left, right, order, bounds,
            depth, width, left.stride(0), *right.stride(), alpha, **group_constants(count, _PAIRS),
            PAIRS_PER_ROW=pairs // len(left), DEPTH=_DEPTH, COLUMNS=columns,
        )  # fmt: skip
        return out

    (a, b), (d_a, d_b) = split(factors[0]), split(d_factors)
    shrunk = by_pair(x.new_zeros(pairs, rank), rows, a.mT, scale)
    d_shrunk = by_pair(x.new_zeros(pairs, rank), d_part, b.mT, scale)
    for out, left, right in (d_a, d_shrunk, rows), (d_b, shrunk, d_part):
        launch(
            by_expert_kernel, (count, cdiv(rank, _RANKS), cdiv(right.shape[1], _COLUMNS)),
            out, left, right, order, bounds, rank, right.shape[1], each, right.stride(0),
            PAIRS_PER_ROW=pairs // len(right), RANKS=_RANKS, DEPTH=_DEPTH, COLUMNS=_COLUMNS,
        )  # fmt: skip
    if d_x is not None:
        by_pair(d_x, d_shrunk, a, 1.0)
