"""Writes and reads the KV cache. In a block, a head's keys are `[position, dimension]`, then in FP8 their scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.library import BLOCK_SIZE
from ltserve.kernels.triton.launch import launch
from ltserve.kernels.triton.operands import load_sum
from ltserve.kernels.triton.rope import head_tiling, rotate_heads

BLOCK = tl.constexpr(BLOCK_SIZE)


@triton.jit
def page_offsets(
    pages: tl.tensor, blocks: tl.tensor, positions: tl.tensor, head: tl.tensor, side: tl.tensor,
    STRIDE: tl.constexpr, SIDES: tl.constexpr, PAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The offsets of each position's key (`side` 0) or value (1), and of its FP8 scale."""
    SIZE: tl.constexpr = (PAD_DIM + 4 * (pages.dtype.element_ty == tl.uint8)) * BLOCK
    start = blocks.to(tl.int64) * STRIDE + (head * SIDES + side) * SIZE
    return start + positions % BLOCK * PAD_DIM, (start + BLOCK * PAD_DIM) // 4 + positions % BLOCK


@triton.jit
def load_kv(
    pages: tl.tensor, starts: tl.tensor, scales_at: tl.tensor, written: tl.tensor, d: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    values = tl.load(pages + starts[:, None] + d, written[:, None] & (d < DIM), 0)
    if pages.dtype.element_ty == tl.uint8:
        scales = tl.load(pages.to(tl.pointer_type(tl.float32)) + scales_at, written, 0.0)
        values = (values.to(tl.float8e4nv, bitcast=True).to(tl.float32) * scales[:, None]).to(tl.float16)
    return values


@triton.jit(do_not_specialize=["table_width"])
def write_kv_kernel(
    qkv: tl.tensor, pages: tl.tensor, positions: tl.tensor, rows: tl.tensor, tables: tl.tensor, queries: tl.tensor,
    rope_positions: tl.tensor, frequencies: tl.tensor, query_norm: tl.tensor, key_norm: tl.tensor,
    table_width: tl.tensor,
    WIDTH: tl.constexpr, PIECES: tl.constexpr, DIM: tl.constexpr, HEAD_TILE: tl.constexpr, COLUMNS: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIDES: tl.constexpr, PAD_DIM: tl.constexpr, STRIDE: tl.constexpr,
    PAIRS: tl.constexpr, EPS: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    t, d = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    head = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    if frequencies is None:
        values = load_sum(qkv, t * WIDTH + head * DIM + d, (d < DIM) & (head * DIM < WIDTH), WIDTH, PIECES)
    else:
        values = rotate_heads(
            qkv, None, rope_positions, frequencies, query_norm, key_norm, head, d,
            WIDTH, PIECES, HEADS, KV_HEADS, DIM, PAIRS, EPS, SCALE, False,
        )  # fmt: skip
    tl.store(queries + (t * HEADS + head) * DIM + d, values.to(tl.float16), (head < HEADS) & (d < DIM))
    position, is_cached, kv = tl.load(positions + t), (head >= HEADS) & (head * DIM < WIDTH), head - HEADS
    block = tl.load(tables + tl.load(rows + t) * table_width + position // BLOCK)
    starts, scales_at = page_offsets(pages, block, position, kv % KV_HEADS, kv // KV_HEADS, STRIDE, SIDES, PAD_DIM)
    if pages.dtype.element_ty == tl.uint8:
        scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30), 448.0)
        codes = tl.div_rn(values, scale).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
        tl.store(pages + starts + d, codes, is_cached & (d < DIM))
        scale += tl.sum(values * 0.0, 1, keep_dims=True)  # propagates NaN
        tl.store(pages.to(tl.pointer_type(tl.float32)) + scales_at, scale, is_cached)
    else:
        tl.store(pages + starts + d, values.to(tl.float16), is_cached & (d < DIM))


def cache_constants(pages: Tensor) -> dict[str, int]:
    padded_dim = pages.shape[3] - 4 * (pages.dtype == torch.uint8)
    return {"KV_HEADS": pages.shape[1], "SIDES": pages.shape[2], "PAD_DIM": padded_dim, "STRIDE": pages.stride(0)}


def write_kv(
    qkv: Tensor, pages: Tensor, positions: Tensor, rows: Tensor, tables: Tensor, heads: int, kv_heads: int, dim: int,
    rope_positions: Tensor | None, frequencies: Tensor | None, query_norm: Tensor | None, key_norm: Tensor | None,
    eps: float, scale: float,
) -> Tensor:  # fmt: skip
    """Caches the keys and values, and returns the queries in float16. Given `frequencies`, it applies `rope` first."""
    (grid, tiling), queries = head_tiling(qkv, dim), qkv.new_empty(qkv.shape[-2], heads * dim, dtype=torch.float16)
    frequencies, pairs = (None, 0) if frequencies is None else (frequencies.contiguous(), frequencies.shape[1])
    launch(
        write_kv_kernel, grid, qkv.contiguous(), pages, positions, rows, tables, queries,
        rope_positions, frequencies, query_norm, key_norm, tables.shape[1],
        **tiling, **cache_constants(pages), HEADS=heads, PAIRS=pairs, EPS=eps, SCALE=float(scale),
    )  # fmt: skip
    return queries
