"""Paged flash attention. Within a block, a head's keys are `[position, dimension]`, followed in FP8 by their scales.

Key tiles are assigned round-robin, by absolute position, to a fixed number of splits, as in flash-decoding. Each split
runs its own online softmax, and the splits are merged in order. With few tokens each split is a program, so one
sequence fills the GPU. The grid does not depend on the context length, so a CUDA graph can capture it.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.library import BLOCK_SIZE
from ltserve.kernels.triton.launch import launch, next_power_of_2, stages

BLOCK = tl.constexpr(BLOCK_SIZE)
KEYS = tl.constexpr(64)  # keys in a tile
SPLITS = tl.constexpr(8)
MIN_SCORE = tl.constexpr(-1e30)  # below every score, and finite, so that two of them may be subtracted
_QUERY_ROWS = 64  # tokens times grouped heads: the height of a tensor core instruction, also in decode


@triton.jit
def page_offsets(
    pages: tl.tensor, blocks: tl.tensor, positions: tl.tensor, head: tl.tensor, SIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, PAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The offsets of each position's key (`SIDE` 0) or value (1), and of its FP8 scale."""
    SIZE: tl.constexpr = (PAD_DIM + 4 * (pages.dtype.element_ty == tl.uint8)) * BLOCK
    start = ((blocks.to(tl.int64) * KV_HEADS + head) * 2 + SIDE) * SIZE
    return start + positions % BLOCK * PAD_DIM, (start + BLOCK * PAD_DIM) // 4 + positions % BLOCK


@triton.jit
def cache_kernel(
    qkv: tl.tensor, pages: tl.tensor, positions: tl.tensor, rows: tl.tensor, tables: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAD_DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    t, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    position = tl.load(positions + t)
    block = tl.load(tables + tl.load(rows + t) * table_width + position // BLOCK)
    for side in tl.static_range(2):
        values = tl.load(qkv + (t * (HEADS + 2 * KV_HEADS) + HEADS + side * KV_HEADS + head) * DIM + d, d < DIM, 0.0)
        start, scale_at = page_offsets(pages, block, position, head, side, KV_HEADS, PAD_DIM)
        if pages.dtype.element_ty == tl.uint8:
            scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values)), 1e-30), 448.0)
            tl.store(pages + start + d, tl.div_rn(values, scale).to(tl.float8e4nv).to(tl.uint8, bitcast=True), d < DIM)
            tl.store(pages.to(tl.pointer_type(tl.float32)) + scale_at, scale + tl.sum(values * 0.0))  # propagates NaN
        else:
            tl.store(pages + start + d, values.to(tl.float16), d < DIM)


@triton.jit
def load_kv(
    pages: tl.tensor, blocks: tl.tensor, positions: tl.tensor, written: tl.tensor, head: tl.tensor, SIDE: tl.constexpr,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAD_DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    starts, scales_at = page_offsets(pages, blocks, positions, head, SIDE, KV_HEADS, PAD_DIM)
    d = tl.arange(0, COLUMNS)[None, :]
    values = tl.load(pages + starts[:, None] + d, written[:, None] & (d < DIM), 0)
    if pages.dtype.element_ty == tl.uint8:
        scales = tl.load(pages.to(tl.pointer_type(tl.float32)) + scales_at, written, 0.0)
        values = (values.to(tl.float8e4nv, bitcast=True).to(tl.float32) * scales[:, None]).to(tl.float16)
    return values


@triton.jit
def merge_splits(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor,
    part_max: tl.tensor, part_sum: tl.tensor, part_acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    new_max = tl.maximum(row_max, part_max)
    old, new = tl.exp2(row_max - new_max), tl.exp2(part_max - new_max)
    return new_max, tl.fma(row_sum, old, part_sum * new), tl.fma(acc, old[:, None], part_acc * new[:, None])


@triton.jit
def empty_softmax(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full((ROWS,), MIN_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit(do_not_specialize=["tokens", "table_width"])
def attention_kernel(
    qkv: tl.tensor, pages: tl.tensor, positions: tl.tensor, rows: tl.tensor, tables: tl.tensor, out: tl.tensor,
    stats: tl.tensor, tokens: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAD_DIM: tl.constexpr, COLUMNS: tl.constexpr,
    GROUP: tl.constexpr, QUERIES: tl.constexpr, SCALE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Launched with a program per token. The first token of each query tile computes the tile, and the others exit.

    With `stats`, a program computes only one split, and `merge_kernel` combines them.
    """
    first, kv_head, first_split = tokens - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)  # longest first
    row, position, before = tl.load(rows + first), tl.load(positions + first), tl.maximum(first - 1, 0)
    follows = (tl.load(rows + before) == row) & (tl.load(positions + before) == position - 1)
    if (follows & (position % QUERIES != 0)) | (first_split * KEYS > position):
        return

    m, d = tl.arange(0, QUERIES * GROUP), tl.arange(0, COLUMNS)[None, :]
    t, q_pos = first + m // GROUP, position + m // GROUP
    valid = (t < tokens) & (m % GROUP < HEADS // KV_HEADS) & (q_pos // QUERIES == position // QUERIES)
    valid &= (tl.load(rows + t, valid, -1) == row) & (tl.load(positions + t, valid, -1) == q_pos)
    head, last = kv_head * (HEADS // KV_HEADS) + m % GROUP, tl.max(tl.where(valid, q_pos, 0))
    mask = valid[:, None] & (d < DIM)
    queries = tl.load(qkv + (t.to(tl.int64) * (HEADS + 2 * KV_HEADS) + head)[:, None] * DIM + d, mask, 0.0)
    queries = queries.to(tl.float16)

    row_max, row_sum, acc = empty_softmax(QUERIES * GROUP, COLUMNS)
    for split in range(first_split, tl.minimum(position // KEYS + 1, SPLITS if stats is None else first_split + 1)):
        part_max, part_sum, part_acc = empty_softmax(QUERIES * GROUP, COLUMNS)
        # A key tile outside a query's window leaves its result bit-identical, whether or not it is skipped.
        skipped = tl.maximum(position + 1 - WINDOW - (split + 1 - SPLITS) * KEYS, 0) // (SPLITS * KEYS) if WINDOW else 0
        for start in range((split + skipped * SPLITS) * KEYS, last + 1, SPLITS * KEYS):
            k_pos = start + tl.arange(0, KEYS)
            written = k_pos <= last
            if WINDOW:  # blocks that have left the window may hold another sequence's values by now
                written &= k_pos > position - WINDOW
            blocks = tl.load(tables + row * table_width + k_pos // BLOCK, written, 0)
            keys = load_kv(pages, blocks, k_pos, written, kv_head, 0, KV_HEADS, DIM, PAD_DIM, COLUMNS)
            scores = tl.where(k_pos[None, :] <= q_pos[:, None], tl.dot(queries, tl.trans(keys)) * SCALE, -float("inf"))
            if WINDOW:
                scores = tl.where(k_pos[None, :] > q_pos[:, None] - WINDOW, scores, -float("inf"))
            new_max = tl.maximum(part_max, tl.max(scores, 1))
            weights, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(part_max - new_max)
            values = load_kv(pages, blocks, k_pos, written, kv_head, 1, KV_HEADS, DIM, PAD_DIM, COLUMNS)
            part_max, part_sum = new_max, tl.fma(part_sum, alpha, tl.sum(weights, 1))
            part_acc = tl.dot(weights.to(tl.float16), values, part_acc * alpha[:, None])
        if stats is None:
            row_max, row_sum, acc = merge_splits(row_max, row_sum, acc, part_max, part_sum, part_acc)
        else:
            row_max, row_sum, acc = part_max, part_sum, part_acc

    out_row = t.to(tl.int64) * HEADS + head
    if stats is None:
        acc /= row_sum[:, None]
    else:
        out_row = out_row * SPLITS + first_split
        tl.store(stats + 2 * out_row, row_max, valid)
        tl.store(stats + 2 * out_row + 1, row_sum, valid)
    tl.store(out + out_row[:, None] * DIM + d, acc, mask)


@triton.jit
def merge_kernel(
    accs: tl.tensor, stats: tl.tensor, positions: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    t, d = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    out_row, position = t * HEADS + tl.program_id(1) + tl.arange(0, 1), tl.load(positions + t)
    row_max, row_sum, acc = empty_softmax(1, COLUMNS)
    for split in tl.static_range(SPLITS):  # unrolled, so that the loads overlap. An unused split changes no bit
        at, used = out_row * SPLITS + split, split * KEYS <= position
        part_acc = tl.load(accs + at[:, None] * DIM + d, used & (d < DIM), 0.0)
        part_max, part_sum = tl.load(stats + 2 * at, used, MIN_SCORE), tl.load(stats + 2 * at + 1, used, 0.0)
        row_max, row_sum, acc = merge_splits(row_max, row_sum, acc, part_max, part_sum, part_acc)
    tl.store(out + out_row[:, None] * DIM + d, acc / row_sum[:, None], d < DIM)


def attention(
    qkv: Tensor, pages: Tensor, positions: Tensor, rows: Tensor, tables: Tensor,
    heads: int, kv_heads: int, window: int, scale: float, few: bool,
) -> Tensor:  # fmt: skip
    """Each sequence's tokens must be contiguous in the batch, and in order."""
    tokens, dim, group = qkv.shape[0], qkv.shape[1] // (heads + 2 * kv_heads), next_power_of_2(heads // kv_heads)
    columns, splits = next_power_of_2(dim, 16), SPLITS.value
    shape = {"HEADS": heads, "DIM": dim, "COLUMNS": columns}
    paging = shape | {"KV_HEADS": kv_heads, "PAD_DIM": pages.shape[3] - 4 * (pages.dtype == torch.uint8)}
    inputs = qkv, pages, positions, rows, tables
    launch(cache_kernel, (tokens, kv_heads), *inputs, tables.shape[1], **paging, num_warps=1)
    out = qkv.new_empty(tokens, heads * dim)
    results = (
        (qkv.new_empty(tokens, heads, splits, dim), qkv.new_empty(tokens, heads, splits, 2)) if few else (out, None)
    )
    launch(
        attention_kernel, (tokens, kv_heads, splits if few else 1), *inputs, *results, tokens, tables.shape[1],
        **paging, GROUP=group, QUERIES=max(1, _QUERY_ROWS // group), WINDOW=window,
        SCALE=math.log2(math.e) * (scale or 1 / math.sqrt(dim)),
        num_warps=4, num_stages=stages(3) if dim <= 128 else 1,
    )  # fmt: skip
    if few:
        launch(merge_kernel, (tokens, heads), *results, positions, out, **shape, num_warps=1)
    return out
