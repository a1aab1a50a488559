"""Block-sparse matmuls, with the arguments of cpu/sparse_ops.h. Any operand may be transposed through its strides."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import cdiv, launch

_COLUMNS = 128
_DEPTH_BYTES = 128  # read from a row in each step of the reduction: one cache line


@triton.jit
def tile_ptrs(
    matrix: tl.tensor, rows: tl.tensor, row_step: tl.tensor, columns: tl.tensor, column_step: tl.tensor
) -> tl.tensor:
    return matrix + rows[:, None].to(tl.int64) * row_step + columns[None, :].to(tl.int64) * column_step


@triton.jit
def matmul_tile(
    left: tl.tensor, left_step: tl.tensor, right: tl.tensor, right_step: tl.tensor, depth: tl.tensor,
    DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One output tile of a matmul. `left` points to the start of each row, and `right` to the start of each column."""
    total, k = tl.zeros((left.shape[0], right.shape[0]), tl.float32), tl.arange(0, DEPTH)
    a, b = left[:, None] + k[None, :].to(tl.int64) * left_step, right[None, :] + k[:, None].to(tl.int64) * right_step
    for first in range(0, depth, DEPTH):
        mask = k < depth - first
        total = tl.dot(tl.load(a, mask[None, :], 0.0), tl.load(b, mask[:, None], 0.0), total, PRECISION)
        a += DEPTH * tl.cast(left_step, tl.int64)
        b += DEPTH * tl.cast(right_step, tl.int64)
    return total


@triton.jit
def dsd_kernel(
    left: tl.tensor, offsets: tl.tensor, columns: tl.tensor, block_ids: tl.tensor, right: tl.tensor, out: tl.tensor,
    width: tl.tensor, right_row: tl.tensor, right_column: tl.tensor, out_row: tl.tensor, out_column: tl.tensor,
    LEFT_ROW: tl.constexpr, LEFT_COLUMN: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adjacent programs read the same blocks, so those come from memory only once."""
    STEPS: tl.constexpr = BLOCK // DEPTH
    across = tl.cdiv(width, COLUMNS)
    row, n = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    m, k, mask = tl.arange(0, BLOCK), tl.arange(0, DEPTH), n[None, :] < width
    a, b = tile_ptrs(left, m, LEFT_ROW, k, LEFT_COLUMN), tile_ptrs(right, k, right_row, n, right_column)
    total = tl.zeros((BLOCK, COLUMNS), tl.float32)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    block_id, column = tl.load(block_ids + start, start < end, 0), tl.load(columns + start, start < end, 0)
    # One flat loop, so that loads stay in flight from one block to the next. A step reads the next one's indices: if it
    # read its own, the compiler would spend a stage of the pipeline on them.
    for step in range(start * STEPS, end * STEPS):
        first, entry = step % STEPS * DEPTH, (step + 1) // STEPS
        block = tl.load(a + (block_id.to(tl.int64) * BLOCK * BLOCK + first * LEFT_COLUMN))
        dense = tl.load(b + (column.to(tl.int64) * BLOCK + first) * right_row, mask, 0.0)
        total = tl.dot(block, dense, total, "ieee")
        block_id, column = tl.load(block_ids + entry, entry < end, 0), tl.load(columns + entry, entry < end, 0)
    tl.store(tile_ptrs(out, row * BLOCK + m, out_row, n, out_column), total.to(out.dtype.element_ty), mask)


@triton.jit
def sdd_kernel(
    left: tl.tensor, right: tl.tensor, rows: tl.tensor, columns: tl.tensor, out: tl.tensor,
    depth: tl.tensor, left_row: tl.tensor, left_column: tl.tensor, right_row: tl.tensor, right_column: tl.tensor,
    BLOCK: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    entry, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    m, n = tl.load(rows + entry).to(tl.int64) * BLOCK + i, tl.load(columns + entry).to(tl.int64) * BLOCK + i
    total = matmul_tile(left + m * left_row, left_column, right + n * right_column, right_row, depth, DEPTH, "ieee")
    tl.store(tile_ptrs(out + entry * BLOCK * BLOCK, i, BLOCK, i, 1), total.to(out.dtype.element_ty))


def dsd(left: Tensor, offsets: Tensor, columns: Tensor, block_ids: Tensor, right: Tensor, out: Tensor) -> None:
    block, (height, width) = left.shape[1], out.shape
    launch(
        dsd_kernel, (height // block * cdiv(width, _COLUMNS),), left, offsets, columns, block_ids, right, out,
        width, *right.stride(), *out.stride(), LEFT_ROW=left.stride(1), LEFT_COLUMN=left.stride(2),
        BLOCK=block, DEPTH=min(block, _DEPTH_BYTES // left.itemsize), COLUMNS=_COLUMNS, num_warps=_warps(left),
    )  # fmt: skip


def sdd(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor, out: Tensor) -> None:
    launch(
        sdd_kernel, (len(out),), left, right, rows, columns, out, left.shape[1], *left.stride(), *right.stride(),
        BLOCK=out.shape[1], DEPTH=_DEPTH_BYTES // left.itemsize, num_warps=_warps(out),
    )  # fmt: skip


def _warps(blocks: Tensor) -> int:
    """Float32 does not use tensor cores, so its largest tile needs registers for the operands as well as the sums."""
    return 8 if blocks.shape[1] == 128 and blocks.dtype == torch.float32 else 4
