"""The gradients of a linear layer's LoRA terms, in three launches for all of its projections.

The projections' ranks are stacked. Each is a row of A over the inputs and a row of B over some of the outputs, and the
two sides are treated alike: the inputs with `x`, and the outputs with `d_out`. A side is multiplied in bfloat16 if
it comes in that, and otherwise in TF32.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import cdiv, launch, next_power_of_2, stages

_COLUMNS, _MAX_RANKS = 64, 64
PIECES = tl.constexpr(8)  # of a side's columns, which are projected apart so that a microbatch fills the GPU


@triton.jit
def factor_tile(table: tl.tensor, r: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The offsets in a slot of the stacked ranks `r` at the columns `n`, and which of them exist."""
    offset, first, end = tl.load(table + 4 * r), tl.load(table + 4 * r + 1), tl.load(table + 4 * r + 2)
    return (offset - first)[:, None] + n[None, :], (n[None, :] >= first[:, None]) & (n[None, :] < end[:, None])


@triton.jit
def project_side(
    values: tl.tensor, factors: tl.tensor, table: tl.tensor, low: tl.tensor, tokens: tl.tensor, ranks: tl.tensor,
    WIDTH: tl.constexpr, TOKENS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    t, r = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    total, piece = tl.zeros((TOKENS, RANKS), tl.float32), tl.program_id(2) % PIECES
    for first in range(piece * COLUMNS, WIDTH, PIECES * COLUMNS):
        n = first + tl.arange(0, COLUMNS)
        offsets, exists = factor_tile(table, r, n)
        tile = tl.load(values + t.to(tl.int64) * WIDTH + n[None, :], (t < tokens) & (n[None, :] < WIDTH), 0.0)
        total = tl.dot(tile, tl.trans(tl.load(factors + offsets, exists, 0.0).to(tile.dtype)), total, "tf32")
    scales = tl.load(table + 4 * r + 3).to(tl.float32, bitcast=True)
    tl.store(low + (tl.program_id(2) * tokens + t) * ranks + r[None, :], total * scales[None, :], t < tokens)


@triton.jit(do_not_specialize=["tokens"])
def lora_project_kernel(
    x: tl.tensor, d_out: tl.tensor, factors: tl.tensor, table: tl.tensor, low: tl.tensor,
    tokens: tl.tensor, ranks: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TOKENS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the pieces of x A^T and then of d_out B^T, each times its scale."""
    if tl.program_id(2) < PIECES:
        project_side(x, factors, table, low, tokens, ranks, INPUTS, TOKENS, RANKS, COLUMNS)
    else:
        project_side(d_out, factors, table + 4 * ranks, low, tokens, ranks, OUTPUTS, TOKENS, RANKS, COLUMNS)


@triton.jit
def accumulate_side(
    values: tl.tensor, d_values: tl.tensor, low: tl.tensor, factors: tl.tensor, d_factors: tl.tensor, table: tl.tensor,
    n: tl.tensor, tokens: tl.tensor, ranks: tl.tensor, WIDTH: tl.constexpr, TOKENS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """One pass over the columns `n` of `values` gives their factors' gradient, and adds to `d_values` if given."""
    DTYPE: tl.constexpr = values.dtype.element_ty
    for first_rank in range(0, ranks, RANKS):
        r = first_rank + tl.arange(0, RANKS)
        offsets, exists = factor_tile(table, r, n)
        total, weights = tl.zeros((RANKS, n.shape[0]), tl.float32), tl.load(factors + offsets, exists, 0.0).to(DTYPE)
        for first in range(0, tokens, TOKENS):
            t = first + tl.arange(0, TOKENS)[:, None]
            at, mask = t.to(tl.int64) * WIDTH + n[None, :], (t < tokens) & (n[None, :] < WIDTH)
            projected = tl.load(low + t * ranks + r[None, :], t < tokens, 0.0).to(DTYPE)
            total = tl.dot(tl.trans(projected), tl.load(values + at, mask, 0.0), total, "tf32")
            if d_values is not None:
                tl.store(d_values + at, tl.dot(projected, weights, tl.load(d_values + at, mask, 0.0), "tf32"), mask)
        tl.store(d_factors + offsets, tl.load(d_factors + offsets, exists, 0.0) + total, exists)
        tl.debug_barrier()  # the next ranks read `d_values` again, perhaps from other threads


@triton.jit(do_not_specialize=["tokens"])
def lora_gradient_kernel(
    x: tl.tensor, d_out: tl.tensor, factors: tl.tensor, table: tl.tensor, shrunk: tl.tensor, d_shrunk: tl.tensor,
    tokens: tl.tensor, ranks: tl.tensor, d_factors: tl.tensor, d_x: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TOKENS: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has some columns of the inputs, for A's gradient and x's, or else of the outputs, for B's."""
    PADDED: tl.constexpr = (INPUTS + COLUMNS - 1) // COLUMNS * COLUMNS
    n = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if tl.program_id(0) * COLUMNS < PADDED:
        accumulate_side(x, d_x, d_shrunk, factors, d_factors, table, n, tokens, ranks, INPUTS, TOKENS, RANKS)
    else:
        accumulate_side(
            d_out, None, shrunk, factors, d_factors, table + 4 * ranks, n - PADDED, tokens, ranks,
            OUTPUTS, TOKENS, RANKS,
        )  # fmt: skip


@functools.lru_cache(4096)
def _stacked(entries: tuple[tuple[int, ...], ...], inputs: int, place: torch.device) -> tuple[Tensor, int]:
    """Lists each stacked rank's offset, first and end column and scale, for A and then B. Also gives a tile's ranks."""
    rows = [
        ((offset + r * inputs, 0, inputs, scale), (offset + rank * inputs + r * width, column, column + width, scale))
        for offset, rank, column, width, scale in entries
        for r in range(rank)
    ]
    height = min(_MAX_RANKS, next_power_of_2(len(rows), 16))
    rows += [((0, 0, 0, 0),) * 2] * (-len(rows) % height)
    return torch.tensor(rows, dtype=torch.int32).view(-1, 2, 4).transpose(0, 1).contiguous().to(place), height


def lora_backward(
    d_out: Tensor, x: Tensor, factors: Tensor, entries: Tensor, first: int, parts: int,
    d_factors: Tensor, d_x: Tensor | None,
) -> None:  # fmt: skip
    """Accumulates slot 0's gradients. `entries` must be on the CPU."""
    (tokens, inputs), outputs = x.shape, d_out.shape[1]
    table, height = _stacked(tuple(map(tuple, entries[0, first : first + parts].tolist())), inputs, x.device)
    if not (ranks := table.shape[1]):
        return
    sides, pieces = (x, d_out, factors, table), factors.new_empty(2, PIECES.value, tokens, ranks)
    step = 128 // max(x.itemsize, d_out.itemsize)  # tokens
    sizes = {"INPUTS": inputs, "OUTPUTS": outputs, "TOKENS": step, "RANKS": height, "COLUMNS": _COLUMNS}
    sizes |= {"num_warps": 8 if height == _MAX_RANKS else 4, "num_stages": stages(3)}
    grid = cdiv(tokens, step), ranks // height, 2 * PIECES.value
    launch(lora_project_kernel, grid, *sides, pieces, tokens, ranks, **sizes)
    programs = cdiv(inputs, _COLUMNS) + cdiv(outputs, _COLUMNS)
    launch(lora_gradient_kernel, (programs,), *sides, *pieces.sum(1), tokens, ranks, d_factors, d_x, **sizes)
