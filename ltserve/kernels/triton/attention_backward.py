"""The gradient of attention over a whole pack, in two launches and without atomic adds, so it is the same every time.

A pack is a tree of prefixes, written depth first. So the tokens that see one are those from it to its `ends`, and
those that it sees start at its `roots`.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels import device
from ltserve.kernels.triton.launch import launch, narrowed, power_over, tiles


@triton.jit
def head_tile(
    x: tl.tensor, t: tl.tensor, tokens: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    d = tl.arange(0, COLUMNS)[None, :]
    return x + (t[:, None].to(tl.int64) * HEADS + head) * DIM + d, (t[:, None] < tokens) & (d < DIM)


@triton.jit
def read_head(
    x: tl.tensor, t: tl.tensor, tokens: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    places, inside = head_tile(x, t, tokens, head, HEADS, DIM, COLUMNS)
    return tl.load(places, inside, 0.0)


@triton.jit
def in_window(
    positions: tl.tensor, queries: tl.tensor, keys: tl.tensor, tokens: tl.tensor, WINDOW: tl.constexpr
) -> tl.tensor:
    return tl.load(positions + queries, queries < tokens, 0) - tl.load(positions + keys, keys < tokens, 0) < WINDOW


@triton.jit(do_not_specialize=["tokens"])
def query_gradient_kernel(
    qkv: tl.tensor, out: tl.tensor, d_out: tl.tensor, roots: tl.tensor, ends: tl.tensor, d_qkv: tl.tensor,
    sums: tl.tensor, positions: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, SIDE: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Also leaves in `sums` each query's log-sum of weights, and the product of its output with that's gradient."""
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    first, head = tl.program_id(0) * SIDE, tl.program_id(1)
    t, key_head = first + tl.arange(0, SIDE), HEADS + head // (HEADS // KV_HEADS)
    queries = read_head(qkv, t, tokens, head, ALL, DIM, COLUMNS)
    gradient = read_head(d_out, t, tokens, head, HEADS, DIM, COLUMNS)
    mean = tl.sum(gradient.to(tl.float32) * read_head(out, t, tokens, head, HEADS, DIM, COLUMNS), 1)
    top, mass = tl.full((SIDE,), -1e30, tl.float32), tl.zeros((SIDE,), tl.float32)
    total = tl.zeros((SIDE, COLUMNS), tl.float32)
    for start in range(tl.load(roots + first), first + SIDE, SIDE):
        k = start + tl.arange(0, SIDE)
        keys = read_head(qkv, k, tokens, key_head, ALL, DIM, COLUMNS)
        seen = (k[None, :] <= t[:, None]) & (t[:, None] < tl.load(ends + k, k < tokens, 0)[None, :])
        if WINDOW:
            seen &= in_window(positions, t[:, None], k[None, :], tokens, WINDOW)
        scores = tl.where(seen, tl.dot(queries, tl.trans(keys)) * SCALE, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        d_weights = tl.dot(gradient, tl.trans(read_head(qkv, k, tokens, key_head + KV_HEADS, ALL, DIM, COLUMNS)))
        total = tl.dot((weights * (d_weights - mean[:, None])).to(keys.dtype), keys, total * fade[:, None])
        top, mass = higher, mass * fade + tl.sum(weights, 1)
    mass = tl.where(t < tokens, mass, 1.0)
    places, inside = head_tile(d_qkv, t, tokens, head, ALL, DIM, COLUMNS)
    tl.store(places, total * (SCALE / mass)[:, None], inside)
    tl.store(sums + 2 * head * tokens + t, top + tl.log(mass), t < tokens)
    tl.store(sums + (2 * head + 1) * tokens + t, mean, t < tokens)


@triton.jit(do_not_specialize=["tokens"])
def key_gradient_kernel(
    qkv: tl.tensor, d_out: tl.tensor, ends: tl.tensor, sums: tl.tensor, d_qkv: tl.tensor,
    positions: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr, SIDE: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first, kv_head = tl.program_id(0) * SIDE, tl.program_id(1)
    k = first + tl.arange(0, SIDE)
    end = tl.load(ends + k, k < tokens, 0)
    keys = read_head(qkv, k, tokens, HEADS + kv_head, ALL, DIM, COLUMNS)
    values = read_head(qkv, k, tokens, HEADS + KV_HEADS + kv_head, ALL, DIM, COLUMNS)
    d_keys, d_values = tl.zeros((SIDE, COLUMNS), tl.float32), tl.zeros((SIDE, COLUMNS), tl.float32)
    for turn in range(tl.cdiv(tl.max(end) - first, SIDE) * GROUP):
        t, head = first + turn // GROUP * SIDE + tl.arange(0, SIDE), kv_head * GROUP + turn % GROUP
        queries = read_head(qkv, t, tokens, head, ALL, DIM, COLUMNS)
        gradient = read_head(d_out, t, tokens, head, HEADS, DIM, COLUMNS)
        log_mass = tl.load(sums + 2 * head * tokens + t, t < tokens, 0.0)[None, :]
        mean = tl.load(sums + (2 * head + 1) * tokens + t, t < tokens, 0.0)[None, :]
        seen = (k[:, None] <= t[None, :]) & (t[None, :] < end[:, None])
        if WINDOW:
            seen &= in_window(positions, t[None, :], k[:, None], tokens, WINDOW)
        weights = tl.exp(tl.where(seen, tl.dot(keys, tl.trans(queries)) * SCALE - log_mass, -float("inf")))
        d_values = tl.dot(weights.to(keys.dtype), gradient, d_values)
        d_keys = tl.dot((weights * (tl.dot(values, tl.trans(gradient)) - mean)).to(keys.dtype), queries, d_keys)
    places, inside = head_tile(d_qkv, k, tokens, HEADS + kv_head, ALL, DIM, COLUMNS)
    tl.store(places, d_keys * SCALE, inside)
    tl.store(places + KV_HEADS * DIM, d_values, inside)


def tree_attention_backward(
    qkv: Tensor, out: Tensor, d_out: Tensor, roots: Tensor, ends: Tensor, positions: Tensor,
    heads: int, kv_heads: int, window: int, sharpness: float, fp8: bool,
) -> Tensor:  # fmt: skip
    """Always in float16, as the forward pass was. Other scores than its own would not cancel an offset that the keys
    share, and with bfloat16 a large one makes the queries' gradient meaningless.
    """
    tokens, dim, dtype = len(qkv), out.shape[1] // heads, torch.float16
    operands, (gradient, scale) = qkv.to(dtype), narrowed(d_out, dtype)
    if fp8:
        kv = qkv[:, heads * dim :].unflatten(1, (-1, dim))
        steps = kv.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
        operands[:, heads * dim :] = ((kv / steps).to(torch.float8_e4m3fn).float() * steps).flatten(1)
    d_qkv, sums, columns = torch.empty_like(qkv), qkv.new_empty(heads, 2, tokens), power_over(dim, 16)
    room = (16 if device.current().target.has_bf16 else 8) << 10  # for a tile, of which shared memory holds six
    side = min(64, max(16, room // (columns * dtype.itemsize)))
    shape = {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "COLUMNS": columns, "SIDE": side}
    settings = shape | {"SCALE": sharpness or 1 / math.sqrt(dim), "WINDOW": window, "num_stages": 2}
    count, rest = tiles(tokens, side), (positions, tokens)
    launch(query_gradient_kernel, (count, heads), operands, out, gradient, roots, ends, d_qkv, sums, *rest, **settings)
    launch(key_gradient_kernel, (count, kv_heads), operands, gradient, ends, sums, d_qkv, *rest, **settings)
    return d_qkv if scale is None else d_qkv.mul_(scale)
