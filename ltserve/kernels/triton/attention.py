"""Paged flash attention.

Key tiles are assigned round-robin, by absolute position, to a fixed number of splits, as in flash-decoding. Each split
runs its own online softmax, and the splits are merged in order. With few tokens each split is a program, so one
sequence fills the GPU. The grid does not depend on the context length, so a CUDA graph can capture it.

A head of more than `MAX_COLUMNS` dimensions does not fit in an SM. Each program then computes one slice of the output's
columns, and all of the scores, which it sums over `DOT_COLUMNS` dimensions at a time.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.activation import tanh
from ltserve.kernels.triton.kv_cache import BLOCK, cache_constants, load_kv, page_offsets
from ltserve.kernels.triton.launch import cdiv, launch, next_power_of_2, stages

KEYS = tl.constexpr(64)  # keys in a tile
SPLITS = tl.constexpr(8)
MIN_SCORE = tl.constexpr(-1e30)  # below every score, and finite, so that two of them may be subtracted
LOG2_E = tl.constexpr(math.log2(math.e))
DOT_COLUMNS = tl.constexpr(64)  # divides 512 and 576, so their scores need no padding
MAX_COLUMNS = 256  # 64 rows of these in float32 take a quarter of an SM's registers
_QUERY_ROWS = 64  # tokens times grouped heads: the height of a tensor core instruction, also in decode
_LISTED_TOKENS = 1024  # at a time


@triton.jit
def starts_tile(positions: tl.tensor, rows: tl.tensor, t: tl.tensor, QUERIES: tl.constexpr) -> tl.tensor:
    """Whether token `t` is the first of a query tile: one sequence's tokens up to the next multiple of `QUERIES`."""
    position, before = tl.load(positions + t), tl.maximum(t - 1, 0)
    jumps = (tl.load(rows + before) != tl.load(rows + t)) | (tl.load(positions + before) != position - 1)
    return jumps | (position % QUERIES == 0)


@triton.jit(do_not_specialize=["tokens"])
def query_tiles_kernel(
    positions: tl.tensor, rows: tl.tensor, firsts: tl.tensor, tokens: tl.tensor,
    QUERIES: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    found = 0
    for done in range(0, tokens, TOKENS):
        i = done + tl.arange(0, TOKENS)
        t = tl.maximum(tokens - 1 - i, 0)
        starts = starts_tile(positions, rows, t, QUERIES) & (i < tokens)
        counts = found + tl.cumsum(starts.to(tl.int32), 0)
        tl.store(firsts + tl.where(starts, counts - 1, t + counts), tl.where(starts, t, -1), i < tokens)
        found += tl.sum(starts.to(tl.int32))


def query_tiles(positions: Tensor, rows: Tensor, group: int) -> Tensor:
    """Lists each query tile's first token, followed by -1s. The latest come first, since they have the most keys.

    `group` is the number of query heads that share a KV head.
    """
    tokens, firsts = positions.shape[0], positions.new_empty(positions.shape)
    queries = _QUERY_ROWS // _heads_per_tile(group)
    launch(query_tiles_kernel, (1,), positions, rows, firsts, tokens, QUERIES=queries, TOKENS=_LISTED_TOKENS)
    return firsts


def _heads_per_tile(group: int) -> int:
    return min(_QUERY_ROWS, next_power_of_2(group))


@triton.jit
def merge_splits(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor,
    part_max: tl.tensor, part_sum: tl.tensor, part_acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    new_max = tl.maximum(row_max, part_max)
    old, new = tl.exp2(row_max - new_max), tl.exp2(part_max - new_max)
    # A sink's sum is the constant 1. As an FMA's factor it would leave an addition, which only some kernels contract.
    return new_max, tl.fma(part_sum, new, row_sum * old), tl.fma(acc, old[:, None], part_acc * new[:, None])


@triton.jit
def empty_softmax(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full((ROWS,), MIN_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def initial_softmax(
    sinks: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """What the splits are merged into. A sink is a first score that has no value."""
    row_max, row_sum, acc = empty_softmax(ROWS, COLUMNS)
    if sinks is not None:
        sink = tl.load(sinks + head, head < HEADS, 0.0) * LOG2_E
        # The selection also keeps the product from being fused into an FMA in one kernel and not in the other.
        row_max, row_sum = tl.where(sink < MIN_SCORE, MIN_SCORE, sink), row_sum + 1
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["tokens", "table_width"])
def attention_kernel(
    q: tl.tensor, pages: tl.tensor, positions: tl.tensor, rows: tl.tensor, tables: tl.tensor, sinks: tl.tensor,
    firsts: tl.tensor, out: tl.tensor, stats: tl.tensor, tokens: tl.tensor, table_width: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIDES: tl.constexpr, DIM: tl.constexpr, PAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A program has the query tile that `firsts` lists. Without that list it has a token, which may start a tile.

    The grid's second axis is the KV heads, times their tiles of `GROUP` query heads, times the slices of columns.
    With `stats`, a program computes only one split, and `merge_kernel` combines them.
    """
    SLICES: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    HEAD_TILES: tl.constexpr = (HEADS // KV_HEADS + GROUP - 1) // GROUP
    if firsts is None:
        first = tl.where(starts_tile(positions, rows, tl.program_id(0), QUERIES), tl.program_id(0), -1)
    else:
        first = tl.load(firsts + tl.program_id(0))
    head_tile, first_column = tl.program_id(1) // SLICES, tl.program_id(1) % SLICES * COLUMNS
    row, position = tl.load(rows + tl.maximum(first, 0)), tl.load(positions + tl.maximum(first, 0))
    first_split = tl.program_id(2)
    if (first < 0) | (first_split * KEYS > position):
        return

    m, d = tl.arange(0, QUERIES * GROUP), first_column + tl.arange(0, COLUMNS)[None, :]
    t, q_pos = first + m // GROUP, position + m // GROUP
    kv_head, member = head_tile // HEAD_TILES, head_tile % HEAD_TILES * GROUP + m % GROUP
    valid = (t < tokens) & (member < HEADS // KV_HEADS) & (q_pos // QUERIES == position // QUERIES)
    valid &= (tl.load(rows + t, valid, -1) == row) & (tl.load(positions + t, valid, -1) == q_pos)
    head, last = kv_head * (HEADS // KV_HEADS) + member, tl.max(tl.where(valid, q_pos, 0))
    query_rows = q + (t.to(tl.int64) * HEADS + head)[:, None] * DIM
    mask = valid[:, None] & (d < DIM)
    if SLICES == 1:
        queries = tl.load(query_rows + d, mask, 0.0)

    row_max, row_sum, acc = initial_softmax(sinks, head, HEADS, QUERIES * GROUP, COLUMNS)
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
            starts, scales_at = page_offsets(pages, blocks, k_pos, kv_head, 0, STRIDE, SIDES, PAD_DIM)
            if SLICES == 1:
                scores = tl.dot(queries, tl.trans(load_kv(pages, starts, scales_at, written, d, DIM)))
            else:
                scores = tl.zeros((QUERIES * GROUP, KEYS), tl.float32)
                for column in range(0, DIM, DOT_COLUMNS):
                    i = column + tl.arange(0, DOT_COLUMNS)[None, :]
                    some = tl.load(query_rows + i, valid[:, None] & (i < DIM), 0.0)
                    scores = tl.dot(some, tl.trans(load_kv(pages, starts, scales_at, written, i, DIM)), scores)
            if SOFTCAP != 0:
                scores = tanh(scores * (SCALE / SOFTCAP)) * (SOFTCAP * LOG2_E)
            else:
                scores *= SCALE * LOG2_E
            scores = tl.where(k_pos[None, :] <= q_pos[:, None], scores, -float("inf"))
            if WINDOW:
                scores = tl.where(k_pos[None, :] > q_pos[:, None] - WINDOW, scores, -float("inf"))
            new_max = tl.maximum(part_max, tl.max(scores, 1))
            weights, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(part_max - new_max)
            starts, scales_at = page_offsets(pages, blocks, k_pos, kv_head, SIDES - 1, STRIDE, SIDES, PAD_DIM)
            values = load_kv(pages, starts, scales_at, written, d, DIM)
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
        tl.store(stats + 2 * out_row, row_max, valid & (first_column == 0))
        tl.store(stats + 2 * out_row + 1, row_sum, valid & (first_column == 0))
    tl.store(out + out_row[:, None] * DIM + d, acc.to(out.dtype.element_ty), mask)


@triton.jit
def merge_kernel(
    accs: tl.tensor, stats: tl.tensor, positions: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    t, head = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1)
    d = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    out_row, position = t * HEADS + head, tl.load(positions + t)
    row_max, row_sum, acc = initial_softmax(sinks, head, HEADS, 1, COLUMNS)
    for split in tl.static_range(SPLITS):  # unrolled, so that the loads overlap. An unused split changes no bit
        at, used = out_row * SPLITS + split, split * KEYS <= position
        part_acc = tl.load(accs + at[:, None] * DIM + d, used & (d < DIM), 0.0)
        part_max, part_sum = tl.load(stats + 2 * at, used, MIN_SCORE), tl.load(stats + 2 * at + 1, used, 0.0)
        row_max, row_sum, acc = merge_splits(row_max, row_sum, acc, part_max, part_sum, part_acc)
    tl.store(out + out_row[:, None] * DIM + d, (acc / row_sum[:, None]).to(out.dtype.element_ty), d < DIM)


def attention(
    queries: Tensor, pages: Tensor, positions: Tensor, rows: Tensor, tables: Tensor, firsts: Tensor | None,
    heads: int, window: int, scale: float, softcap: float, sinks: Tensor | None, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """Each sequence's tokens must be contiguous in the batch, and in order. Few tokens have no `firsts`."""
    tokens, dim, kv_heads, splits = queries.shape[0], queries.shape[1] // heads, pages.shape[1], SPLITS.value
    group, columns = _heads_per_tile(heads // kv_heads), min(MAX_COLUMNS, next_power_of_2(dim, 16))
    head_tiles, slices, height = kv_heads * cdiv(heads // kv_heads, group), cdiv(dim, columns), _QUERY_ROWS // group
    shape, out = {"HEADS": heads, "DIM": dim, "COLUMNS": columns}, queries.new_empty(queries.shape, dtype=dtype)
    stats: Tensor | None
    if firsts is None:
        grid = tokens, head_tiles * slices, splits
        accs, stats = (queries.new_empty(tokens, heads, splits, size, dtype=torch.float32) for size in (dim, 2))
    else:  # a sequence's first and last tiles may be partly filled
        grid = torch.sym_min(tokens, tokens // height + 2 * tables.shape[0]), head_tiles * slices, 1
        accs, stats = out, None
    launch(
        attention_kernel, grid, queries, pages, positions, rows, tables, sinks, firsts, accs, stats,
        tokens, tables.shape[1], **shape, **cache_constants(pages), GROUP=group, QUERIES=height,
        SCALE=scale or 1 / math.sqrt(dim), SOFTCAP=softcap, WINDOW=window,
        num_warps=4 if slices == 1 else 8, num_stages=stages(3) if dim <= 128 else stages(2) if slices > 1 else 1,
    )  # fmt: skip
    if firsts is None:
        launch(merge_kernel, (tokens, heads, slices), accs, stats, positions, sinks, out, **shape, num_warps=1)
    return out
