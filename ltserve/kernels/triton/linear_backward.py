"""The gradient of a linear layer's input, through its packed weight."""

import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton import layout
from ltserve.kernels.triton.launch import cast_gradient, cdiv, gradient_dtype, launch, stages
from ltserve.kernels.triton.weights import dequantize, factors_of, inputs_of


@triton.jit
def input_gradient_tile(
    d_out: tl.tensor, rows: tl.tensor, packed: tl.tensor, tile: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr, FACTORS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The gradient of one tile of inputs. `rows` is a column vector of token indices."""
    total = tl.zeros((rows.shape[0], TILE), tl.float32)
    for first in range(0, OUTPUTS, ROWS):
        n = first + tl.arange(0, ROWS)
        outputs = tl.minimum(n, OUTPUTS - 1)
        values = dequantize(packed, tile, outputs.to(tl.int64), FORMAT, OUTPUTS, TILE, SCALES)
        if FACTORS:
            values *= factors_of(packed, outputs, FACTORS)[:, None]
        gradient = tl.load(d_out + rows * OUTPUTS + n[None, :], n[None, :] < OUTPUTS, 0.0)
        total = tl.dot(gradient, values.to(gradient.dtype), total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def matmul_backward_kernel(
    d_out: tl.tensor, packed: tl.tensor, d_x: tl.tensor, tokens: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, ORDER: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    t, tile = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    rows = tl.minimum(t, tokens - 1).to(tl.int64)[:, None]
    total = input_gradient_tile(d_out, rows, packed, tile, FORMAT, OUTPUTS, TILE, SCALES, FACTORS, ROWS)
    k = inputs_of(packed, tile, INPUTS, TILE, ORDER)
    tl.store(d_x + rows * INPUTS + k, total, (t[:, None] < tokens) & (k < INPUTS))


def backward_height(weight: layout.PackedMatrix) -> int:
    """Tokens per backward tile. An input tile is narrow, so it takes many tokens to amortize dequantizing it."""
    return 256 * 64 // weight.TILE


def linear_backward(d_out: Tensor, packed: Tensor, format: str, inputs: int) -> Tensor:
    dtype = gradient_dtype()
    (tokens, outputs), (operand, scale) = d_out.shape, cast_gradient(d_out, dtype)
    weight, d_x = layout.matrix(format, outputs, inputs), d_out.new_empty(tokens, inputs)
    height = backward_height(weight)
    launch(
        matmul_backward_kernel, (cdiv(tokens, height), weight.tiles), operand, packed, d_x, tokens,
        **weight._asdict(), TOKENS=height, ROWS=128 // dtype.itemsize, num_warps=8, num_stages=stages(4),
    )  # fmt: skip
    return d_x if scale is None else d_x.mul_(scale)
