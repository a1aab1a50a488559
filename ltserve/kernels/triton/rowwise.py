"""The ops that treat each token alone and read no matrix, and their gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import launch, power_over, tiles

_ACT_COLUMNS = 1024
_GELU = 1.5957691216, 1.5957691216 * 0.044715
_GATES = (2, 1.0, 0.0), (2, *_GELU), (1, *_GELU)  # in the order of `ops.ACTIVATIONS`


@triton.jit
def inverse_rms(squares: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """A sum that has overflowed must not pass for a row of zeros."""
    return tl.where(squares < float("inf"), tl.rsqrt(squares / WIDTH + EPS), float("nan"))


@triton.jit
def centered(values: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)


@triton.jit
def add_norm_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, normed: tl.tensor, total: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    k = tl.arange(0, COLUMNS)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + k, k < WIDTH
    values = tl.load(x + places, inside, 0.0)
    if residual is not None:
        values += tl.load(residual + places, inside, 0.0)
    tl.store(total + places, values, inside)
    if bias is not None:
        values = centered(values, inside, WIDTH)
    values = values * inverse_rms(tl.sum(values * values), WIDTH, EPS) * tl.load(weight + k, inside)
    tl.store(normed + places, values if bias is None else values + tl.load(bias + k, inside), inside)


@triton.jit
def add_norm_backward_kernel(
    total: tl.tensor, d_normed: tl.tensor, d_total: tl.tensor, weight: tl.tensor, d_x: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, EPS: tl.constexpr, CENTERED: tl.constexpr,
) -> None:  # fmt: skip
    k = tl.arange(0, COLUMNS)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + k, k < WIDTH
    values = tl.load(total + places, inside, 0.0)
    if CENTERED:
        values = centered(values, inside, WIDTH)
    scale = inverse_rms(tl.sum(values * values), WIDTH, EPS)
    unit, d_unit = values * scale, tl.load(d_normed + places, inside, 0.0) * tl.load(weight + k, inside, 0.0)
    through = (d_unit - unit * (tl.sum(d_unit * unit) / WIDTH)) * scale
    if CENTERED:
        through = centered(through, inside, WIDTH)
    tl.store(d_x + places, through + tl.load(d_total + places, inside), inside)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    normed, total = torch.empty_like(x), torch.empty_like(x)
    launch(add_norm_kernel, (x.shape[0],), x, residual, weight, bias, normed, total, **_norm(x, eps))
    return normed, total


def add_norm_backward(
    total: Tensor, d_normed: Tensor, d_total: Tensor, weight: Tensor, eps: float, centered: bool
) -> Tensor:
    d_x = torch.empty_like(total)
    launch(
        add_norm_backward_kernel,
        (len(total),),
        total,
        d_normed,
        d_total,
        weight,
        d_x,
        CENTERED=centered,
        **_norm(total, eps),
    )
    return d_x


def _norm(x: Tensor, eps: float) -> dict[str, float]:
    columns = power_over(x.shape[1])
    return {"WIDTH": x.shape[1], "COLUMNS": columns, "EPS": eps, "num_warps": min(16, max(1, columns // 512))}


@triton.jit
def gated_act_kernel(
    gate_up: tl.tensor, d_out: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, HALVES: tl.constexpr, A: tl.constexpr, B: tl.constexpr,
) -> None:  # fmt: skip
    """A gate x opens by the sigmoid of x (A + B x^2). Given `d_out`, `out` gets the gradient of `gate_up`."""
    row, k = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = k < WIDTH
    gate = tl.load(gate_up + HALVES * row + k, inside)
    up = tl.load(gate_up + 2 * row + WIDTH + k, inside) if HALVES == 2 else 1.0
    opening = tl.sigmoid(gate * (A + B * gate * gate))
    if d_out is None:
        tl.store(out + row + k, gate * opening * up, inside)
    else:
        gradient, slope = tl.load(d_out + row + k, inside) * opening, A + 3 * B * gate * gate
        tl.store(out + HALVES * row + k, gradient * up * (1 + gate * (1 - opening) * slope), inside)
        if HALVES == 2:
            tl.store(out + 2 * row + WIDTH + k, gradient * gate, inside)


def gated_act(gate_up: Tensor, kind: int) -> Tensor:
    return _gated(gate_up, None, gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // _GATES[kind][0]), kind)


def gated_act_backward(gate_up: Tensor, d_out: Tensor, kind: int) -> Tensor:
    return _gated(gate_up, d_out, gate_up.new_empty(gate_up.shape), kind)


def _gated(gate_up: Tensor, d_out: Tensor | None, out: Tensor, kind: int) -> Tensor:
    halves, a, b = _GATES[kind]
    width = gate_up.shape[1] // halves
    launch(
        gated_act_kernel, (gate_up.shape[0], tiles(width, _ACT_COLUMNS)), gate_up.contiguous(), d_out, out,
        WIDTH=width, COLUMNS=_ACT_COLUMNS, HALVES=halves, A=a, B=b,
    )  # fmt: skip
    return out


@triton.jit
def rope_kernel(
    x: tl.tensor, qkv: tl.tensor, positions: tl.tensor, frequencies: tl.tensor, query_norm: tl.tensor,
    key_norm: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, EPS: tl.constexpr, BACKWARD: tl.constexpr,
    SOME: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """For some of a token's heads. Backward, `x` is the output's gradient, and `qkv` was the norms' input."""
    t, HALF_DIM = tl.program_id(0).to(tl.int64), DIM // 2
    head, i = tl.program_id(1) * SOME + tl.arange(0, SOME)[:, None], tl.arange(0, PAIRS)[None, :]
    places = (t * (HEADS + 2 * KV_HEADS) + head) * DIM + i
    inside = (head < HEADS + 2 * KV_HEADS) & (i < HALF_DIM)
    angle = tl.load(positions + t).to(tl.float32) * tl.load(frequencies + i, i < HALF_DIM, 0.0)
    cos, sin = tl.cos(angle), -tl.sin(angle) if BACKWARD else tl.sin(angle)
    first, second = tl.load(x + places, inside, 0.0), tl.load(x + places + HALF_DIM, inside, 0.0)
    a, b = first, second
    if query_norm is not None:
        gain_a = head_gains(query_norm, key_norm, head < HEADS, i, i < HALF_DIM)
        gain_b = head_gains(query_norm, key_norm, head < HEADS, i + HALF_DIM, i < HALF_DIM)
        unit_a, unit_b = tl.load(qkv + places, inside, 0.0), tl.load(qkv + places + HALF_DIM, inside, 0.0)
        scale = inverse_rms(tl.sum(unit_a * unit_a + unit_b * unit_b, 1), DIM, EPS)[:, None]
        unit_a, unit_b = unit_a * scale, unit_b * scale
        if not BACKWARD:
            a, b = unit_a * gain_a, unit_b * gain_b
    a, b = a * cos - b * sin, b * cos + a * sin
    if query_norm is not None and BACKWARD:
        a, b = a * gain_a, b * gain_b
        along = tl.sum(a * unit_a + b * unit_b, 1)[:, None] / DIM
        a, b = (a - unit_a * along) * scale, (b - unit_b * along) * scale
    turned = head < HEADS + KV_HEADS
    tl.store(out + places, tl.where(turned, a, first), inside)
    tl.store(out + places + HALF_DIM, tl.where(turned, b, second), inside)


@triton.jit
def head_gains(
    query_norm: tl.tensor, key_norm: tl.tensor, query: tl.tensor, i: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    return tl.where(query, tl.load(query_norm + i, inside, 0.0), tl.load(key_norm + i, inside, 0.0))


def rope(
    qkv: Tensor, positions: Tensor, frequencies: Tensor, query_norm: Tensor | None, key_norm: Tensor | None,
    heads: int, kv_heads: int, eps: float,
) -> Tensor:  # fmt: skip
    qkv = qkv.contiguous()
    return _rotated(qkv, qkv, (positions, frequencies, query_norm, key_norm), heads, kv_heads, eps, backward=False)


def rope_backward(
    qkv: Tensor | None, d_out: Tensor, positions: Tensor, frequencies: Tensor, query_norm: Tensor | None,
    key_norm: Tensor | None, heads: int, kv_heads: int, eps: float,
) -> Tensor:  # fmt: skip
    qkv = qkv if qkv is None else qkv.contiguous()
    return _rotated(d_out, qkv, (positions, frequencies, query_norm, key_norm), heads, kv_heads, eps, backward=True)


def _rotated(
    x: Tensor, qkv: Tensor | None, settings: tuple[Tensor | None, ...], heads: int, kv_heads: int, eps: float, *,
    backward: bool,
) -> Tensor:  # fmt: skip
    dim, out, some = x.shape[1] // (heads + 2 * kv_heads), torch.empty_like(x), 16
    launch(
        rope_kernel, (x.shape[0], tiles(heads + 2 * kv_heads, some)), x, qkv, *settings, out,
        HEADS=heads, KV_HEADS=kv_heads, DIM=dim, EPS=eps, BACKWARD=backward, SOME=some, PAIRS=power_over(dim // 2),
    )  # fmt: skip
    return out
