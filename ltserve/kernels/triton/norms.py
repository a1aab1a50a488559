"""RMSNorm, LayerNorm and the recurrent layers' gated norm, with the residual add and the gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import launch, row_constants
from ltserve.kernels.triton.operands import SCALED, count_pieces, load_sum, operand_dtype, store_operand


@triton.jit
def sum_of_squares(values: tl.tensor) -> tl.tensor:
    """Reduces the last axis. Triton orders a sum as suits each kernel, and float64 keeps that from showing."""
    return tl.sum(values.to(tl.float64) * values.to(tl.float64), -1).to(tl.float32)


@triton.jit
def inverse_rms(squares: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """Gives NaN if the sum of squares overflowed, so that the row is not silently scaled to zeros."""
    return tl.where(squares < float("inf"), tl.rsqrt(tl.fma(squares, 1 / WIDTH, EPS)), float("nan"))


@triton.jit
def centered(values: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.where(mask, values - (tl.sum(values.to(tl.float64)) / WIDTH).to(tl.float32), 0.0)


@triton.jit
def add_norm_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, bias: tl.tensor, normed: tl.tensor, total: tl.tensor,
    operand: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, EPS: tl.constexpr, PIECES: tl.constexpr,
) -> None:  # fmt: skip
    k = tl.arange(0, COLUMNS)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + k, k < WIDTH
    values = load_sum(x, offsets, mask, WIDTH, PIECES)
    if residual is not None:
        values += tl.load(residual + offsets, mask, 0.0)
    tl.store(total + offsets, values, mask)
    if bias is not None:
        values = centered(values, mask, WIDTH)
    unit, weights = values * inverse_rms(sum_of_squares(values), WIDTH, EPS), tl.load(weight + k, mask, 0.0)
    values = unit * weights if bias is None else tl.fma(unit, weights, tl.load(bias + k, mask, 0.0))
    if normed is not None:
        tl.store(normed + offsets, values, mask)
    if operand is not None:
        store_operand(values, operand + offsets, mask, scales)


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
    scale = inverse_rms(sum_of_squares(values), WIDTH, EPS)
    unit, d_unit = values * scale, tl.load(d_normed + offsets, mask, 0.0) * tl.load(weight + k, mask, 0.0)
    d_values = (d_unit - unit * (tl.sum(d_unit * unit) / WIDTH)) * scale
    if CENTERED:
        d_values = centered(d_values, mask, WIDTH)
    tl.store(d_x + offsets, d_values + tl.load(d_total + offsets, mask), mask)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, bias: Tensor | None,
    kind: str | None, keep_normed: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the norm and the sum, then the norm as a `kind` of operand and its scales. Unwanted ones are empty."""
    tokens, width = x.shape[-2:]
    normed, total = x.new_empty(tokens if keep_normed else 0, width), x.new_empty(tokens, width)
    operand = x.new_empty(tokens, width, dtype=operand_dtype(kind)) if kind else x.new_empty(0)
    scales = x.new_empty(tokens if kind in SCALED else 0)
    launch(
        add_norm_kernel, (tokens,), x, residual, weight, bias, normed if keep_normed else None, total,
        operand if kind else None, scales if kind in SCALED else None,
        EPS=eps, PIECES=count_pieces(x), **row_constants(width),
    )  # fmt: skip
    return normed, total, operand, scales


def add_norm_backward(
    total: Tensor, d_normed: Tensor, d_total: Tensor, weight: Tensor, eps: float, centered: bool
) -> Tensor:
    d_x = torch.empty_like(total)
    launch(
        add_norm_backward_kernel, (len(total),), total, d_normed, d_total, weight, d_x,
        CENTERED=centered, EPS=eps, **row_constants(total.shape[1]),
    )  # fmt: skip
    return d_x


@triton.jit
def gated_norm_kernel(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, EPS: tl.constexpr, WEIGHTS: tl.constexpr, GATE_FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """Normalizes one group of `WIDTH` values. `weight` has as many for each of `WEIGHTS` groups."""
    k = tl.arange(0, COLUMNS)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + k, k < WIDTH
    values, z = tl.load(x + offsets, mask, 0.0), tl.load(gate + offsets, mask, 0.0)
    if GATE_FIRST:
        values *= z * tl.sigmoid(z)
    weights = tl.load(weight + tl.program_id(0) % WEIGHTS * WIDTH + k, mask)
    values = values * inverse_rms(sum_of_squares(values), WIDTH, EPS) * weights
    tl.store(out + offsets, values if GATE_FIRST else values * z * tl.sigmoid(z), mask)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gate_first: int) -> Tensor:
    groups, out = x.view(-1, group), torch.empty_like(x)
    launch(
        gated_norm_kernel, (groups.shape[0],), x, gate.contiguous(), weight, out,
        WEIGHTS=len(weight) // group, GATE_FIRST=bool(gate_first), EPS=eps, **row_constants(group),
    )  # fmt: skip
    return out
