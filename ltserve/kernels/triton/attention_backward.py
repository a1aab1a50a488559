"""Attention's backward pass over packed sequences, in two launches. It uses no atomic adds, so it is deterministic.

Sequences that share prefixes are packed as a prefix tree, in depth-first order. So token t is visible to the tokens in
`[t, ends[t])`, and sees none before `roots[t]`.

As in the forward pass, a large head is sliced by columns, along the grid's third axis.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton import config
from ltserve.kernels.triton.activation import tanh
from ltserve.kernels.triton.attention import DOT_COLUMNS, MAX_COLUMNS
from ltserve.kernels.triton.launch import cast_gradient, cdiv, launch, next_power_of_2


@triton.jit
def head_rows(x: tl.tensor, t: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    return x + (t[:, None].to(tl.int64) * HEADS + head) * DIM


@triton.jit
def load_columns(rows: tl.tensor, valid: tl.tensor, d: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(rows + d, valid[:, None] & (d < DIM), 0.0)


@triton.jit
def sliced_dot(a: tl.tensor, a_valid: tl.tensor, b: tl.tensor, b_valid: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """The dot products of the rows at `a` with the rows at `b`, which are too long to load whole."""
    total = tl.zeros((a.shape[0], b.shape[0]), tl.float32)
    for column in range(0, DIM, DOT_COLUMNS):
        d = column + tl.arange(0, DOT_COLUMNS)[None, :]
        total = tl.dot(load_columns(a, a_valid, d, DIM), tl.trans(load_columns(b, b_valid, d, DIM)), total)
    return total


@triton.jit
def soft_cap(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the capped scores, and the cap's derivative."""
    capped = tanh(scores / SOFTCAP)
    return SOFTCAP * capped, 1 - capped * capped


@triton.jit
def in_window(
    positions: tl.tensor, queries: tl.tensor, keys: tl.tensor, tokens: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    return tl.load(positions + queries, queries < tokens, 0) - tl.load(positions + keys, keys < tokens, 0) < WINDOW


@triton.jit(do_not_specialize=["tokens"])
def query_gradient_kernel(
    qkv: tl.tensor, out: tl.tensor, d_out: tl.tensor, roots: tl.tensor, ends: tl.tensor, sinks: tl.tensor,
    d_qkv: tl.tensor, stats: tl.tensor, positions: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, LATENT: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    SIDE: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Computes dQ, and stores each query's log-sum-exp and delta = sum(out * d_out) in `stats`."""
    VALUE_HEADS: tl.constexpr = 0 if LATENT else KV_HEADS
    ALL: tl.constexpr = HEADS + KV_HEADS + VALUE_HEADS
    first, head = tl.program_id(0) * SIDE, tl.program_id(1)
    t, d = first + tl.arange(0, SIDE), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    key_head, valid = HEADS + head // (HEADS // KV_HEADS), t < tokens
    query_rows, gradient_rows = head_rows(qkv, t, head, ALL, DIM), head_rows(d_out, t, head, HEADS, DIM)
    if DIM <= COLUMNS:
        queries, gradient = load_columns(query_rows, valid, d, DIM), load_columns(gradient_rows, valid, d, DIM)
    delta = tl.zeros((SIDE,), tl.float32)
    for column in range(0, DIM, COLUMNS):
        i = column + tl.arange(0, COLUMNS)[None, :]
        outputs = load_columns(head_rows(out, t, head, HEADS, DIM), valid, i, DIM)
        delta += tl.sum(load_columns(gradient_rows, valid, i, DIM).to(tl.float32) * outputs, 1)
    row_max, row_sum = tl.full((SIDE,), -1e30, tl.float32), tl.zeros((SIDE,), tl.float32)
    if sinks is not None:
        row_max, row_sum = tl.maximum(row_max, tl.load(sinks + head)), row_sum + 1
    total = tl.zeros((SIDE, COLUMNS), tl.float32)
    for start in range(tl.load(roots + first), first + SIDE, SIDE):
        k = start + tl.arange(0, SIDE)
        key_rows = head_rows(qkv, k, key_head, ALL, DIM)
        keys, value_rows = load_columns(key_rows, k < tokens, d, DIM), key_rows + VALUE_HEADS * DIM
        if DIM <= COLUMNS:
            scores = tl.dot(queries, tl.trans(keys)) * SCALE
            d_weights = tl.dot(gradient, tl.trans(load_columns(value_rows, k < tokens, d, DIM)))
        else:
            scores = sliced_dot(query_rows, valid, key_rows, k < tokens, DIM) * SCALE
            d_weights = sliced_dot(gradient_rows, valid, value_rows, k < tokens, DIM)
        d_weights -= delta[:, None]
        if SOFTCAP != 0:
            scores, derivative = soft_cap(scores, SOFTCAP)
            d_weights *= derivative
        visible = (k[None, :] <= t[:, None]) & (t[:, None] < tl.load(ends + k, k < tokens, 0)[None, :])
        if WINDOW:
            visible &= in_window(positions, t[:, None], k[None, :], tokens, WINDOW)
        scores = tl.where(visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, alpha = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        total = tl.dot((weights * d_weights).to(keys.dtype), keys, total * alpha[:, None])
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(weights, 1)
    row_sum = tl.where(valid, row_sum, 1.0)
    tl.store(head_rows(d_qkv, t, head, ALL, DIM) + d, total * (SCALE / row_sum)[:, None], valid[:, None] & (d < DIM))
    if tl.program_id(2) == 0:
        tl.store(stats + 2 * head * tokens + t, row_max + tl.log(row_sum), valid)
        tl.store(stats + (2 * head + 1) * tokens + t, delta, valid)


@triton.jit(do_not_specialize=["tokens"])
def key_gradient_kernel(
    qkv: tl.tensor, d_out: tl.tensor, ends: tl.tensor, stats: tl.tensor, d_qkv: tl.tensor,
    positions: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, LATENT: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    SIDE: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    VALUE_HEADS: tl.constexpr = 0 if LATENT else KV_HEADS
    ALL: tl.constexpr = HEADS + KV_HEADS + VALUE_HEADS
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first, kv_head = tl.program_id(0) * SIDE, tl.program_id(1)
    k, d = first + tl.arange(0, SIDE), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    valid, key_rows = k < tokens, head_rows(qkv, k, HEADS + kv_head, ALL, DIM)
    end, value_rows = tl.load(ends + k, valid, 0), key_rows + VALUE_HEADS * DIM
    if DIM <= COLUMNS:
        keys, values = load_columns(key_rows, valid, d, DIM), load_columns(value_rows, valid, d, DIM)
    d_keys, d_values = tl.zeros((SIDE, COLUMNS), tl.float32), tl.zeros((SIDE, COLUMNS), tl.float32)
    for step in range(tl.cdiv(tl.max(end) - first, SIDE) * GROUP):
        t, head = first + step // GROUP * SIDE + tl.arange(0, SIDE), kv_head * GROUP + step % GROUP
        query_rows, gradient_rows = head_rows(qkv, t, head, ALL, DIM), head_rows(d_out, t, head, HEADS, DIM)
        queries = load_columns(query_rows, t < tokens, d, DIM)
        gradient = load_columns(gradient_rows, t < tokens, d, DIM)
        if DIM <= COLUMNS:
            scores, d_weights = tl.dot(keys, tl.trans(queries)) * SCALE, tl.dot(values, tl.trans(gradient))
        else:
            scores = sliced_dot(key_rows, valid, query_rows, t < tokens, DIM) * SCALE
            d_weights = sliced_dot(value_rows, valid, gradient_rows, t < tokens, DIM)
        lse = tl.load(stats + 2 * head * tokens + t, t < tokens, 0.0)[None, :]
        d_weights -= tl.load(stats + (2 * head + 1) * tokens + t, t < tokens, 0.0)[None, :]
        if SOFTCAP != 0:
            scores, derivative = soft_cap(scores, SOFTCAP)
            d_weights *= derivative
        visible = (k[:, None] <= t[None, :]) & (t[None, :] < end[:, None])
        if WINDOW:
            visible &= in_window(positions, t[None, :], k[:, None], tokens, WINDOW)
        weights = tl.exp(tl.where(visible, scores - lse, -float("inf")))
        d_values = tl.dot(weights.to(queries.dtype), gradient, d_values)
        d_keys = tl.dot((weights * d_weights).to(queries.dtype), queries, d_keys)
    pointers, mask = head_rows(d_qkv, k, HEADS + kv_head, ALL, DIM) + d, valid[:, None] & (d < DIM)
    if LATENT:
        tl.store(pointers, d_keys * SCALE + d_values, mask)
    else:
        tl.store(pointers, d_keys * SCALE, mask)
        tl.store(pointers + KV_HEADS * DIM, d_values, mask)


def tree_attention_backward(
    qkv: Tensor, out: Tensor, d_out: Tensor, roots: Tensor, ends: Tensor, positions: Tensor,
    heads: int, kv_heads: int, window: int, qk_scale: float, softcap: float, latent: int, sinks: Tensor | None,
    fp8: bool, d_sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """Returns the gradient of `qkv`, and writes each query's term of the sinks' gradient to `d_sinks`.

    The operands are always float16, as in the forward pass. Differently rounded scores would not cancel an offset that
    the keys share, and in bfloat16 a large offset would make the queries' gradient meaningless.
    """
    tokens, dim, dtype = len(qkv), out.shape[1] // heads, torch.float16
    operands, (gradient, scale) = qkv.to(dtype), cast_gradient(d_out, dtype)
    if fp8:
        kv = qkv[:, heads * dim :].unflatten(1, (-1, dim))
        kv_scales = kv.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
        operands[:, heads * dim :] = ((kv / kv_scales).to(torch.float8_e4m3fn).float() * kv_scales).flatten(1)
    d_qkv, stats = torch.empty_like(qkv), qkv.new_empty(heads, 2, tokens)
    columns = min(MAX_COLUMNS, next_power_of_2(dim, 16))
    tile_bytes = (16 if config.target.has_bf16 else 8) << 10  # shared memory must hold six tiles
    side = min(64, max(16, tile_bytes // (columns * dtype.itemsize)))
    count, slices, rest = cdiv(tokens, side), cdiv(dim, columns), (positions, tokens)
    shape = {"HEADS": heads, "KV_HEADS": kv_heads, "LATENT": latent, "DIM": dim, "COLUMNS": columns, "SIDE": side}
    scoring = {"SCALE": qk_scale or 1 / math.sqrt(dim), "SOFTCAP": softcap, "WINDOW": window}
    settings = shape | scoring | {"num_warps": 4 if slices == 1 else 8, "num_stages": 2}
    launch(
        query_gradient_kernel, (count, heads, slices), operands, out, gradient, roots, ends, sinks, d_qkv, stats, *rest,
        **settings,
    )  # fmt: skip
    launch(key_gradient_kernel, (count, kv_heads, slices), operands, gradient, ends, stats, d_qkv, *rest, **settings)
    if sinks is not None and d_sinks is not None:
        lse, delta = stats.permute(1, 2, 0)
        d_sinks.copy_(-(sinks - lse).exp() * (delta if scale is None else delta * scale))
    return d_qkv if scale is None else d_qkv.mul_(scale)
