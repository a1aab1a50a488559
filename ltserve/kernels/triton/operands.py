"""What passes between a matmul and its neighbours: rounded activations going in, and partial sums coming out.

A split-K matmul gives `[pieces, tokens, outputs]`. The ops that usually follow it take that in place of the sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import cdiv, half_dtype, launch, row_constants

SCALED = {"fp8": torch.float8_e4m3fn, "scaled_f16": torch.float16}
"""The kinds of operand that have a scale for each token. One scale lets a whole sum stay in the tensor cores."""

_SUM_COLUMNS = 1024


def operand_kind(format: str) -> str:
    """What a forward matmul's activations are rounded to.

    f16 weights are multiplied in f16, since bf16 would drop their last three bits. Activations may exceed f16's range,
    so each token's are scaled into it.
    """
    if format == "f16":
        return "scaled_f16"
    return "fp8" if format.startswith("fp8") else half_dtype()


def operand_dtype(kind: str) -> torch.dtype:
    return SCALED.get(kind) or getattr(torch, kind)


def count_pieces(x: Tensor) -> int:
    return x.shape[0] if x.ndim == 3 else 1


@triton.jit
def load_sum(x: tl.tensor, offsets: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    """Loads values and adds up their pieces. The grid's first axis must be the tokens."""
    values = tl.load(x + offsets, mask, 0.0)
    for piece in tl.static_range(1, PIECES):
        values += tl.load(x + tl.num_programs(0) * (piece * WIDTH) + offsets, mask, 0.0)
    return values


@triton.jit
def sum_kernel(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, PIECES: tl.constexpr, COLUMNS: tl.constexpr
) -> None:  # fmt: skip
    k = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offsets, mask = tl.program_id(0) * WIDTH + k, k < WIDTH
    tl.store(out + offsets, load_sum(x, offsets, mask, WIDTH, PIECES).to(out.dtype.element_ty), mask)


def sum_pieces(x: Tensor, dtype: torch.dtype) -> Tensor:
    pieces, tokens, width = x.shape
    out = x.new_empty(tokens, width, dtype=dtype)
    launch(sum_kernel, (tokens, cdiv(width, _SUM_COLUMNS)), x, out, WIDTH=width, PIECES=pieces, COLUMNS=_SUM_COLUMNS)
    return out


@triton.jit
def store_operand(values: tl.tensor, pointers: tl.tensor, mask: tl.tensor, scales: tl.tensor) -> None:
    """Rounds and stores this program's token, and its scale if there are `scales`. Masked values must be zeros."""
    if scales is not None:
        peak = tl.maximum(tl.max(tl.abs(values)), 1e-30)
        if pointers.dtype.element_ty == tl.float16:
            # A power of two, built from its bits so that it is exact, brings the peak to between 2^14 and 2^15.
            exponent = (peak.to(tl.int32, bitcast=True) >> 23) - 14
            scale = (exponent << 23).to(tl.float32, bitcast=True)
            values *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        else:
            # The cast to FP8 would hide an infinity, so the scale carries it, and a NaN too.
            scale = peak * (1 / 448) + tl.sum(values * 0.0)
            values *= 1 / scale
        tl.store(scales + tl.program_id(0), scale)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def quantize_kernel(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:  # fmt: skip
    k = tl.arange(0, COLUMNS)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + k, k < WIDTH
    store_operand(tl.load(x + offsets, mask, 0.0), out + offsets, mask, scales)


def quantize(x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Returns the activations as one of the `SCALED` kinds, and each token's scale."""
    out, scales = x.new_empty(x.shape, dtype=SCALED[kind]), x.new_empty(x.shape[0])
    launch(quantize_kernel, (x.shape[0],), x, out, scales, **row_constants(x.shape[1]))
    return out, scales
