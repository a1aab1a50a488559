"""Attention's backward pass over packed sequences, in two launches. It uses no atomic adds, so it is deterministic.

Sequences that share prefixes are packed as a prefix tree, in depth-first order. So token t is visible to the tokens in
`[t, ends[t])`, and sees none before `roots[t]`.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton import config
from ltserve.kernels.triton.launch import cast_gradient, cdiv, launch, next_power_of_2


@triton.jit
def head_tile(
    x: tl.tensor, t: tl.tensor, tokens: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    d = tl.arange(0, COLUMNS)[None, :]
    return x + (t[:, None].to(tl.int64) * HEADS + head) * DIM + d, (t[:, None] < tokens) & (d < DIM)


@triton.jit
def load_head(
    x: tl.tensor, t: tl.tensor, tokens: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pointers, mask = head_tile(x, t, tokens, head, HEADS, DIM, COLUMNS)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def in_window(
    positions: tl.tensor, queries: tl.tensor, keys: tl.tensor, tokens: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    return tl.load(positions + queries, queries < tokens, 0) - tl.load(positions + keys, keys < tokens, 0) < WINDOW


@triton.jit(do_not_specialize=["tokens"])
def query_gradient_kernel(
    qkv: tl.tensor, out: tl.tensor, d_out: tl.tensor, roots: tl.tensor, ends: tl.tensor, d_qkv: tl.tensor,
    stats: tl.tensor, positions: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, SIDE: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Computes dQ, and stores each query's log-sum-exp and delta = sum(out * d_out) in `stats`."""
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    first, head = tl.program_id(0) * SIDE, tl.program_id(1)
    t, key_head = first + tl.arange(0, SIDE), HEADS + head // (HEADS // KV_HEADS)
    queries = load_head(qkv, t, tokens, head, ALL, DIM, COLUMNS)
    gradient = load_head(d_out, t, tokens, head, HEADS, DIM, COLUMNS)
    delta = tl.sum(gradient.to(tl.float32) * load_head(out, t, tokens, head, HEADS, DIM, COLUMNS), 1)
    row_max, row_sum = tl.full((SIDE,), -1e30, tl.float32), tl.zeros((SIDE,), tl.float32)
    total = tl.zeros((SIDE, COLUMNS), tl.float32)
    for start in range(tl.load(roots + first), first + SIDE, SIDE):
        k = start + tl.arange(0, SIDE)
        keys = load_head(qkv, k, tokens, key_head, ALL, DIM, COLUMNS)
        visible = (k[None, :] <= t[:, None]) & (t[:, None] < tl.load(ends + k, k < tokens, 0)[None, :])
        if WINDOW:
            visible &= in_window(positions, t[:, None], k[None, :], tokens, WINDOW)
        scores = tl.where(visible, tl.dot(queries, tl.trans(keys)) * SCALE, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, alpha = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        d_weights = tl.dot(gradient, tl.trans(load_head(qkv, k, tokens, key_head + KV_HEADS, ALL, DIM, COLUMNS)))
        total = tl.dot((weights * (d_weights - delta[:, None])).to(keys.dtype), keys, total * alpha[:, None])
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(weights, 1)
    row_sum = tl.where(t < tokens, row_sum, 1.0)
    pointers, mask = head_tile(d_qkv, t, tokens, head, ALL, DIM, COLUMNS)
    tl.store(pointers, total * (SCALE / row_sum)[:, None], mask)
    tl.store(stats + 2 * head * tokens + t, row_max + tl.log(row_sum), t < tokens)
    tl.store(stats + (2 * head + 1) * tokens + t, delta, t < tokens)


@triton.jit(do_not_specialize=["tokens"])
def key_gradient_kernel(
    qkv: tl.tensor, d_out: tl.tensor, ends: tl.tensor, stats: tl.tensor, d_qkv: tl.tensor,
    positions: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, SIDE: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first, kv_head = tl.program_id(0) * SIDE, tl.program_id(1)
    k = first + tl.arange(0, SIDE)
    end = tl.load(ends + k, k < tokens, 0)
    keys = load_head(qkv, k, tokens, HEADS + kv_head, ALL, DIM, COLUMNS)
    values = load_head(qkv, k, tokens, HEADS + KV_HEADS + kv_head, ALL, DIM, COLUMNS)
    d_keys, d_values = tl.zeros((SIDE, COLUMNS), tl.float32), tl.zeros((SIDE, COLUMNS), tl.float32)
    for step in range(tl.cdiv(tl.max(end) - first, SIDE) * GROUP):
        t, head = first + step // GROUP * SIDE + tl.arange(0, SIDE), kv_head * GROUP + step % GROUP
        queries = load_head(qkv, t, tokens, head, ALL, DIM, COLUMNS)
        gradient = load_head(d_out, t, tokens, head, HEADS, DIM, COLUMNS)
        lse = tl.load(stats + 2 * head * tokens + t, t < tokens, 0.0)[None, :]
        delta = tl.load(stats + (2 * head + 1) * tokens + t, t < tokens, 0.0)[None, :]
        visible = (k[:, None] <= t[None, :]) & (t[None, :] < end[:, None])
        if WINDOW:
            visible &= in_window(positions, t[None, :], k[:, None], tokens, WINDOW)
        weights = tl.exp(tl.where(visible, tl.dot(keys, tl.trans(queries)) * SCALE - lse, -float("inf")))
        d_values = tl.dot(weights.to(keys.dtype), gradient, d_values)
        d_keys = tl.dot((weights * (tl.dot(values, tl.trans(gradient)) - delta)).to(keys.dtype), queries, d_keys)
    pointers, mask = head_tile(d_qkv, k, tokens, HEADS + kv_head, ALL, DIM, COLUMNS)
    tl.store(pointers, d_keys * SCALE, mask)
    tl.store(pointers + KV_HEADS * DIM, d_values, mask)


def tree_attention_backward(
    qkv: Tensor, out: Tensor, d_out: Tensor, roots: Tensor, ends: Tensor, positions: Tensor,
    heads: int, kv_heads: int, window: int, qk_scale: float, fp8: bool,
) -> Tensor:  # fmt: skip
    """Returns the gradient of `qkv`. The operands are always float16, as in the forward pass.

    Differently rounded scores would not cancel an offset that the keys share, and in bfloat16 a large offset would make
    the queries' gradient meaningless.
    """
    tokens, dim, dtype = len(qkv), out.shape[1] // heads, torch.float16
    operands, (gradient, scale) = qkv.to(dtype), cast_gradient(d_out, dtype)
    if fp8:
        kv = qkv[:, heads * dim :].unflatten(1, (-1, dim))
        kv_scales = kv.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
        operands[:, heads * dim :] = ((kv / kv_scales).to(torch.float8_e4m3fn).float() * kv_scales).flatten(1)
    d_qkv, stats, columns = torch.empty_like(qkv), qkv.new_empty(heads, 2, tokens), next_power_of_2(dim, 16)
    tile_bytes = (16 if config.target.has_bf16 else 8) << 10  # shared memory must hold six tiles
    side = min(64, max(16, tile_bytes // (columns * dtype.itemsize)))
    shape = {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "COLUMNS": columns, "SIDE": side}
    settings = shape | {"SCALE": qk_scale or 1 / math.sqrt(dim), "WINDOW": window, "num_stages": 2}
    count, rest = cdiv(tokens, side), (positions, tokens)
    launch(query_gradient_kernel, (count, heads), operands, out, gradient, roots, ends, d_qkv, stats, *rest, **settings)
    launch(key_gradient_kernel, (count, kv_heads), operands, gradient, ends, stats, d_qkv, *rest, **settings)
    return d_qkv if scale is None else d_qkv.mul_(scale)
