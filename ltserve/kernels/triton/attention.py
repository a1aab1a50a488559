"""Paged flash attention. A head's keys in a block are `[position, dimension]`, and in FP8 their scales follow.

Tiles of keys are dealt out to a fixed number of lanes, by their absolute positions. Each lane runs its own softmax,
and the lanes are merged in order. In a step of few tokens each lane is a program, which fills the GPU from one
sequence; and the grid does not depend on the context's length, so a CUDA graph can hold it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.library import BLOCK_SIZE
from ltserve.kernels.triton.launch import launch, power_over, stages

BLOCK = tl.constexpr(BLOCK_SIZE)
KEYS = tl.constexpr(64)  # in a tile
LANES = tl.constexpr(8)
FLOOR = tl.constexpr(-1e30)  # below every score, and finite, so that two of them may be subtracted
_QUERY_ROWS = 64  # tokens times grouped heads: the height of the tensor cores' instruction, in a decode step too


@triton.jit
def page_places(
    pages: tl.tensor, blocks: tl.tensor, positions: tl.tensor, head: tl.tensor, SIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, LINES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Where each position's key or value starts, and where its scale would be."""
    SIZE: tl.constexpr = (LINES + 4 * (pages.dtype.element_ty == tl.uint8)) * BLOCK
    start = ((blocks.to(tl.int64) * KV_HEADS + head) * 2 + SIDE) * SIZE
    return start + positions % BLOCK * LINES, (start + BLOCK * LINES) // 4 + positions % BLOCK


@triton.jit
def cache_kernel(
    qkv: tl.tensor, pages: tl.tensor, positions: tl.tensor, rows: tl.tensor, tables: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    t, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    position = tl.load(positions + t)
    block = tl.load(tables + tl.load(rows + t) * table_width + position // BLOCK)
    for side in tl.static_range(2):
        values = tl.load(qkv + (t * (HEADS + 2 * KV_HEADS) + HEADS + side * KV_HEADS + head) * DIM + d, d < DIM, 0.0)
        start, scale_at = page_places(pages, block, position, head, side, KV_HEADS, LINES)
        if pages.dtype.element_ty == tl.uint8:
            scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values)), 1e-30), 448.0)
            tl.store(pages + start + d, tl.div_rn(values, scale).to(tl.float8e4nv).to(tl.uint8, bitcast=True), d < DIM)
            tl.store(pages.to(tl.pointer_type(tl.float32)) + scale_at, scale + tl.sum(values * 0.0))  # keeps a NaN
        else:
            tl.store(pages + start + d, values.to(tl.float16), d < DIM)


@triton.jit
def cached(
    pages: tl.tensor, blocks: tl.tensor, positions: tl.tensor, written: tl.tensor, head: tl.tensor, SIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    starts, scales_at = page_places(pages, blocks, positions, head, SIDE, KV_HEADS, LINES)
    d = tl.arange(0, COLUMNS)[None, :]
    values = tl.load(pages + starts[:, None] + d, written[:, None] & (d < DIM), 0)
    if pages.dtype.element_ty == tl.uint8:
        scales = tl.load(pages.to(tl.pointer_type(tl.float32)) + scales_at, written, 0.0)
        values = (values.to(tl.float8e4nv, bitcast=True).to(tl.float32) * scales[:, None]).to(tl.float16)
    return values


@triton.jit
def merged(
    top: tl.tensor, mass: tl.tensor, mix: tl.tensor, lane_top: tl.tensor, lane_mass: tl.tensor, lane_mix: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    higher = tl.maximum(top, lane_top)
    old, new = tl.exp2(top - higher), tl.exp2(lane_top - higher)
    return higher, tl.fma(mass, old, lane_mass * new), tl.fma(mix, old[:, None], lane_mix * new[:, None])


@triton.jit
def no_keys(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full((ROWS,), FLOOR, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit(do_not_specialize=["tokens", "table_width"])
def attention_kernel(
    qkv: tl.tensor, pages: tl.tensor, positions: tl.tensor, rows: tl.tensor, tables: tl.tensor, out: tl.tensor,
    sums: tl.tensor, tokens: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr,
    GROUP: tl.constexpr, QUERIES: tl.constexpr, SHARPNESS: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """There is a program for each token. One that starts a tile of its sequence's queries does the whole tile, and the
    others leave at once. With `sums` it does one lane, and `merge_kernel` the rest.
    """
    first, kv_head, first_lane = tokens - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)  # the longest first
    row, position, before = tl.load(rows + first), tl.load(positions + first), tl.maximum(first - 1, 0)
    follows = (tl.load(rows + before) == row) & (tl.load(positions + before) == position - 1)
    if (follows & (position % QUERIES != 0)) | (first_lane * KEYS > position):
        return

    m, d = tl.arange(0, QUERIES * GROUP), tl.arange(0, COLUMNS)[None, :]
    t, own = first + m // GROUP, position + m // GROUP
    ours = (t < tokens) & (m % GROUP < HEADS // KV_HEADS) & (own // QUERIES == position // QUERIES)
    ours &= (tl.load(rows + t, ours, -1) == row) & (tl.load(positions + t, ours, -1) == own)
    head, last = kv_head * (HEADS // KV_HEADS) + m % GROUP, tl.max(tl.where(ours, own, 0))
    inside = ours[:, None] & (d < DIM)
    queries = tl.load(qkv + (t.to(tl.int64) * (HEADS + 2 * KV_HEADS) + head)[:, None] * DIM + d, inside, 0.0)
    queries = queries.to(tl.float16)

    top, mass, mix = no_keys(QUERIES * GROUP, COLUMNS)
    for lane in range(first_lane, tl.minimum(position // KEYS + 1, LANES if sums is None else first_lane + 1)):
        lane_top, lane_mass, lane_mix = no_keys(QUERIES * GROUP, COLUMNS)
        # A tile outside a query's window changes no bit of its result, whether or not it is passed over.
        passed = tl.maximum(position + 1 - WINDOW - (lane + 1 - LANES) * KEYS, 0) // (LANES * KEYS) if WINDOW else 0
        for start in range((lane + passed * LANES) * KEYS, last + 1, LANES * KEYS):
            seen = start + tl.arange(0, KEYS)
            written = seen <= last
            if WINDOW:  # the blocks that have left it may hold another sequence's values by now
                written &= seen > position - WINDOW
            blocks = tl.load(tables + row * table_width + seen // BLOCK, written, 0)
            keys = cached(pages, blocks, seen, written, kv_head, 0, KV_HEADS, DIM, LINES, COLUMNS)
            scores = tl.where(seen[None, :] <= own[:, None], tl.dot(queries, tl.trans(keys)) * SHARPNESS, -float("inf"))
            if WINDOW:
                scores = tl.where(seen[None, :] > own[:, None] - WINDOW, scores, -float("inf"))
            higher = tl.maximum(lane_top, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(lane_top - higher)
            values = cached(pages, blocks, seen, written, kv_head, 1, KV_HEADS, DIM, LINES, COLUMNS)
            lane_top, lane_mass = higher, tl.fma(lane_mass, fade, tl.sum(weights, 1))
            lane_mix = tl.dot(weights.to(tl.float16), values, lane_mix * fade[:, None])
        if sums is None:
            top, mass, mix = merged(top, mass, mix, lane_top, lane_mass, lane_mix)
        else:
            top, mass, mix = lane_top, lane_mass, lane_mix

    line = t.to(tl.int64) * HEADS + head
    if sums is None:
        mix /= mass[:, None]
    else:
        line = line * LANES + first_lane
        tl.store(sums + 2 * line, top, ours)
        tl.store(sums + 2 * line + 1, mass, ours)
    tl.store(out + line[:, None] * DIM + d, mix, inside)


@triton.jit
def merge_kernel(
    mixes: tl.tensor, sums: tl.tensor, positions: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    t, d = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    line, position = t * HEADS + tl.program_id(1) + tl.arange(0, 1), tl.load(positions + t)
    top, mass, mix = no_keys(1, COLUMNS)
    for lane in tl.static_range(LANES):  # unrolled, so that the loads wait together. An unused lane changes no bit
        at, used = line * LANES + lane, lane * KEYS <= position
        lane_mix = tl.load(mixes + at[:, None] * DIM + d, used & (d < DIM), 0.0)
        lane_top, lane_mass = tl.load(sums + 2 * at, used, FLOOR), tl.load(sums + 2 * at + 1, used, 0.0)
        top, mass, mix = merged(top, mass, mix, lane_top, lane_mass, lane_mix)
    tl.store(out + line[:, None] * DIM + d, mix / mass[:, None], d < DIM)


def attention(
    qkv: Tensor, pages: Tensor, positions: Tensor, rows: Tensor, tables: Tensor,
    heads: int, kv_heads: int, window: int, scale: float, few: bool,
) -> Tensor:  # fmt: skip
    """A sequence's tokens in the step are neighbours, and in order."""
    tokens, dim, group = qkv.shape[0], qkv.shape[1] // (heads + 2 * kv_heads), power_over(heads // kv_heads)
    columns, lanes = power_over(dim, 16), LANES.value
    shape = {"HEADS": heads, "DIM": dim, "COLUMNS": columns}
    paging = shape | {"KV_HEADS": kv_heads, "LINES": pages.shape[3] - 4 * (pages.dtype == torch.uint8)}
    inputs = qkv, pages, positions, rows, tables
    launch(cache_kernel, (tokens, kv_heads), *inputs, tables.shape[1], **paging, num_warps=1)
    out = qkv.new_empty(tokens, heads * dim)
    results = (qkv.new_empty(tokens, heads, lanes, dim), qkv.new_empty(tokens, heads, lanes, 2)) if few else (out, None)
    launch(
        attention_kernel, (tokens, kv_heads, lanes if few else 1), *inputs, *results, tokens, tables.shape[1],
        **paging, GROUP=group, QUERIES=max(1, _QUERY_ROWS // group), WINDOW=window,
        SHARPNESS=math.log2(math.e) * (scale or 1 / math.sqrt(dim)),
        num_warps=4, num_stages=stages(3) if dim <= 128 else 1,
    )  # fmt: skip
    if few:
        launch(merge_kernel, (tokens, heads), *results, positions, out, **shape, num_warps=1)
    return out
