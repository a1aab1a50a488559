"""The per-token ops and their gradients: residual add with norm, gated activations, and rotary embeddings."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import cdiv, launch, next_power_of_2

_ACT_COLUMNS = 1024
_GELU = 1.5957691216, 1.5957691216 * 0.044715
_GATES = (2, 1.0, 0.0), (2, *_GELU), (1, *_GELU)  # in the order of `ops.ACTIVATIONS`


@triton.jit
def inverse_rms(squares: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """Gives NaN if the sum of squares overflowed, so that the row is not silently scaled to zeros."""
    return tl.where(squares < float("inf"), tl.rsqrt(squares / WIDTH + EPS), float("nan"))


@triton.jit
def centered(values: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.where(mask, values - tl.sum(values) / WIDTH, 0.0)


@triton.jit
def add_norm_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, normed: tl.tensor, total: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    k = tl.arange(0, COLUMNS)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + k, k < WIDTH
    values = tl.load(x + offsets, mask, 0.0)
    if residual is not None:
        values += tl.load(residual + offsets, mask, 0.0)
    tl.store(total + offsets, values, mask)
    if bias is not None:
        values = centered(values, mask, WIDTH)
    values = values * inverse_rms(tl.sum(values * values), WIDTH, EPS) * tl.load(weight + k, mask)
    tl.store(normed + offsets, values if bias is None else values + tl.load(bias + k, mask), mask)


@triton.jit
def add_norm_backward_kernel(
    total: tl.tensor, d_normed: tl.tensor, d_total: tl.tensor, weight: tl.tensor, d_x: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, EPS: tl.constexpr, CENTERED: tl.constexpr,
) -> None:  # fmt: skip
    k = tl.arange(0, COLUMNS)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + k, k < WIDTH
    values = tl.load(total + offsets, mask, 0.0)
    if CENTERED:
        values = centered(values, mask, WIDTH)
    scale = inverse_rms(tl.sum(values * values), WIDTH, EPS)
    unit, d_unit = values * scale, tl.load(d_normed + offsets, mask, 0.0) * tl.load(weight + k, mask, 0.0)
    d_values = (d_unit - unit * (tl.sum(d_unit * unit) / WIDTH)) * scale
    if CENTERED:
        d_values = centered(d_values, mask, WIDTH)
    tl.store(d_x + offsets, d_values + tl.load(d_total + offsets, mask), mask)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    normed, total = torch.empty_like(x), torch.empty_like(x)
    launch(add_norm_kernel, (x.shape[0],), x, residual, weight, bias, normed, total, **_norm_constants(x, eps))
    return normed, total


def add_norm_backward(
    total: Tensor, d_normed: Tensor, d_total: Tensor, weight: Tensor, eps: float, centered: bool
) -> Tensor:
    d_x = torch.empty_like(total)
    launch(
        add_norm_backward_kernel, (len(total),), total, d_normed, d_total, weight, d_x,
        CENTERED=centered, **_norm_constants(total, eps),
    )  # fmt: skip
    return d_x


def _norm_constants(x: Tensor, eps: float) -> dict[str, float]:
    columns = next_power_of_2(x.shape[1])
    return {"WIDTH": x.shape[1], "COLUMNS": columns, "EPS": eps, "num_warps": min(16, max(1, columns // 512))}


@triton.jit
def gated_act_kernel(
    gate_up: tl.tensor, d_out: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, HALVES: tl.constexpr, A: tl.constexpr, B: tl.constexpr,
) -> None:  # fmt: skip
    """The activation is x sigmoid(x (A + B x^2)). Given `d_out`, this stores the gradient of `gate_up` instead."""
    row, k = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = k < WIDTH
    gate = tl.load(gate_up + HALVES * row + k, mask)
    up = tl.load(gate_up + 2 * row + WIDTH + k, mask) if HALVES == 2 else 1.0
    sigmoid = tl.sigmoid(gate * (A + B * gate * gate))
    if d_out is None:
        tl.store(out + row + k, gate * sigmoid * up, mask)
    else:
        gradient, derivative = tl.load(d_out + row + k, mask) * sigmoid, A + 3 * B * gate * gate
        tl.store(out + HALVES * row + k, gradient * up * (1 + gate * (1 - sigmoid) * derivative), mask)
        if HALVES == 2:
            tl.store(out + 2 * row + WIDTH + k, gradient * gate, mask)


def gated_act(gate_up: Tensor, kind: int) -> Tensor:
    return _run_act(gate_up, None, gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // _GATES[kind][0]), kind)


def gated_act_backward(gate_up: Tensor, d_out: Tensor, kind: int) -> Tensor:
    return _run_act(gate_up, d_out, gate_up.new_empty(gate_up.shape), kind)


def _run_act(gate_up: Tensor, d_out: Tensor | None, out: Tensor, kind: int) -> Tensor:
    halves, a, b = _GATES[kind]
    width = gate_up.shape[1] // halves
    launch(
        gated_act_kernel, (gate_up.shape[0], cdiv(width, _ACT_COLUMNS)), gate_up.contiguous(), d_out, out,
        WIDTH=width, COLUMNS=_ACT_COLUMNS, HALVES=halves, A=a, B=b,
    )  # fmt: skip
    return out


@triton.jit
def rope_kernel(
    x: tl.tensor, qkv: tl.tensor, positions: tl.tensor, frequencies: tl.tensor, query_norm: tl.tensor,
    key_norm: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, EPS: tl.constexpr, BACKWARD: tl.constexpr,
    HEAD_TILE: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """Rotates a tile of one token's heads. With `BACKWARD`, `x` is the output's gradient and `qkv` the norms' input."""
    t, HALF_DIM = tl.program_id(0).to(tl.int64), DIM // 2
    head, i = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, PAIRS)[None, :]
    offsets = (t * (HEADS + 2 * KV_HEADS) + head) * DIM + i
    mask = (head < HEADS + 2 * KV_HEADS) & (i < HALF_DIM)
    angle = tl.load(positions + t).to(tl.float32) * tl.load(frequencies + i, i < HALF_DIM, 0.0)
    cos, sin = tl.cos(angle), -tl.sin(angle) if BACKWARD else tl.sin(angle)
    first, second = tl.load(x + offsets, mask, 0.0), tl.load(x + offsets + HALF_DIM, mask, 0.0)
    a, b = first, second
    if query_norm is not None:
        weight_a = norm_weights(query_norm, key_norm, head < HEADS, i, i < HALF_DIM)
        weight_b = norm_weights(query_norm, key_norm, head < HEADS, i + HALF_DIM, i < HALF_DIM)
        unit_a, unit_b = tl.load(qkv + offsets, mask, 0.0), tl.load(qkv + offsets + HALF_DIM, mask, 0.0)
        scale = inverse_rms(tl.sum(unit_a * unit_a + unit_b * unit_b, 1), DIM, EPS)[:, None]
        unit_a, unit_b = unit_a * scale, unit_b * scale
        if not BACKWARD:
            a, b = unit_a * weight_a, unit_b * weight_b
    a, b = a * cos - b * sin, b * cos + a * sin
    if query_norm is not None and BACKWARD:
        a, b = a * weight_a, b * weight_b
        projection = tl.sum(a * unit_a + b * unit_b, 1)[:, None] / DIM
        a, b = (a - unit_a * projection) * scale, (b - unit_b * projection) * scale
    rotated = head < HEADS + KV_HEADS
    tl.store(out + offsets, tl.where(rotated, a, first), mask)
    tl.store(out + offsets + HALF_DIM, tl.where(rotated, b, second), mask)


@triton.jit
def norm_weights(
    query_norm: tl.tensor, key_norm: tl.tensor, query: tl.tensor, i: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.where(query, tl.load(query_norm + i, mask, 0.0), tl.load(key_norm + i, mask, 0.0))


def rope(
    qkv: Tensor, positions: Tensor, frequencies: Tensor, query_norm: Tensor | None, key_norm: Tensor | None,
    heads: int, kv_heads: int, eps: float,
) -> Tensor:  # fmt: skip
    qkv = qkv.contiguous()
    return _run_rope(qkv, qkv, (positions, frequencies, query_norm, key_norm), heads, kv_heads, eps, backward=False)


def rope_backward(
    qkv: Tensor | None, d_out: Tensor, positions: Tensor, frequencies: Tensor, query_norm: Tensor | None,
    key_norm: Tensor | None, heads: int, kv_heads: int, eps: float,
) -> Tensor:  # fmt: skip
    qkv = qkv if qkv is None else qkv.contiguous()
    return _run_rope(d_out, qkv, (positions, frequencies, query_norm, key_norm), heads, kv_heads, eps, backward=True)


def _run_rope(
    x: Tensor, qkv: Tensor | None, settings: tuple[Tensor | None, ...], heads: int, kv_heads: int, eps: float, *,
    backward: bool,
) -> Tensor:  # fmt: skip
    dim, out, head_tile = x.shape[1] // (heads + 2 * kv_heads), torch.empty_like(x), 16
    launch(
        rope_kernel, (x.shape[0], cdiv(heads + 2 * kv_heads, head_tile)), x, qkv, *settings, out, HEADS=heads,
        KV_HEADS=kv_heads, DIM=dim, EPS=eps, BACKWARD=backward, HEAD_TILE=head_tile, PAIRS=next_power_of_2(dim // 2),
    )  # fmt: skip
    return out
