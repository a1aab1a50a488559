"""The activation functions, gated or not, and their gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.activations import ACTIVATIONS
from ltserve.kernels.triton.launch import cdiv, launch
from ltserve.kernels.triton.operands import count_pieces, load_sum

_COLUMNS = 1024
_GELU = 1.5957691216, 1.5957691216 * 0.044715


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Gives NaN for an infinity, which would otherwise hide an overflow."""
    return 1 - 2 / (tl.exp(x + x) + 1) + x * 0.0


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, A: tl.constexpr, B: tl.constexpr, LIMIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the output, and its derivatives by `gate` and `up`. SiLU and GELU are both x sigmoid(x (A + B x^2))."""
    if KIND == "clamped_swiglu":  # by comparison, since `tl.minimum` would drop a NaN
        gate_clamped, up_clamped = gate > LIMIT, tl.abs(up) > LIMIT
        gate, up = tl.where(gate_clamped, LIMIT, gate), tl.where(up_clamped, tl.where(up > 0, LIMIT, -LIMIT), up) + 1
    if KIND == "softcap":
        capped = tanh(gate / LIMIT)
        activated, derivative = LIMIT * capped, 1 - capped * capped
    elif KIND == "sigmoid":
        activated = tl.sigmoid(gate)
        derivative = activated * (1 - activated)
    elif KIND == "relu2":
        rectified = tl.where(gate < 0, 0.0, gate)
        activated, derivative = rectified * rectified, 2 * rectified
    else:
        sigmoid = tl.sigmoid(gate * tl.fma(B * gate, gate, A))
        activated, derivative = gate * sigmoid, sigmoid * (1 + gate * (1 - sigmoid) * (A + 3 * B * gate * gate))
    by_gate, by_up = up * derivative, activated
    if KIND == "clamped_swiglu":
        by_gate, by_up = tl.where(gate_clamped, 0.0, by_gate), tl.where(up_clamped, 0.0, by_up)
    return activated * up, by_gate, by_up


@triton.jit
def gated_act_kernel(
    gate_up: tl.tensor, d_out: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
    PIECES: tl.constexpr, KIND: tl.constexpr, HALVES: tl.constexpr, A: tl.constexpr, B: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    """Given `d_out`, this stores `gate_up`'s gradient."""
    row, k = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = k < WIDTH
    gate = load_sum(gate_up, HALVES * row + k, mask, HALVES * WIDTH, PIECES)
    up = load_sum(gate_up, 2 * row + WIDTH + k, mask, 2 * WIDTH, PIECES) if HALVES == 2 else 1.0
    values, by_gate, by_up = activate(gate, up, KIND, A, B, LIMIT)
    if d_out is None:
        tl.store(out + row + k, values.to(out.dtype.element_ty), mask)
    else:
        gradient = tl.load(d_out + row + k, mask)
        tl.store(out + HALVES * row + k, gradient * by_gate, mask)
        if HALVES == 2:
            tl.store(out + 2 * row + WIDTH + k, gradient * by_up, mask)


def halves(kind: int | None) -> int:
    """How many values go into each output of an activation: two if it is gated."""
    return 2 if kind is not None and ACTIVATIONS[kind].endswith("glu") else 1


def constants(kind: int | None, alpha: float, limit: float) -> dict[str, object]:
    """The constexpr arguments of a kernel that calls `activate`. `kind` is an index into `ACTIVATIONS`."""
    name = "" if kind is None else ACTIVATIONS[kind]
    a, b = _GELU if name in ("geglu", "gelu") else (float(alpha), 0.0)
    return {"KIND": name, "HALVES": halves(kind), "A": a, "B": b, "LIMIT": float(limit)}


def gated_act(gate_up: Tensor, kind: int, alpha: float, limit: float, dtype: torch.dtype) -> Tensor:
    out = gate_up.new_empty(gate_up.shape[-2], gate_up.shape[-1] // halves(kind), dtype=dtype)
    return _run(gate_up, None, out, kind, alpha, limit)


def gated_act_backward(gate_up: Tensor, d_out: Tensor, kind: int, alpha: float, limit: float) -> Tensor:
    return _run(gate_up, d_out, gate_up.new_empty(gate_up.shape), kind, alpha, limit)


def _run(gate_up: Tensor, d_out: Tensor | None, out: Tensor, kind: int, alpha: float, limit: float) -> Tensor:
    width = gate_up.shape[-1] // halves(kind)
    launch(
        gated_act_kernel, (out.shape[0], cdiv(width, _COLUMNS)), gate_up.contiguous(), d_out, out,
        WIDTH=width, COLUMNS=_COLUMNS, PIECES=count_pieces(gate_up), **constants(kind, alpha, limit),
    )  # fmt: skip
    return out
