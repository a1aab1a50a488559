"""The gradient of a linear layer's input, through its packed weight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton import layout, linear, operands
from ltserve.kernels.triton.launch import cast_gradient, cdiv, gradient_dtype, has_large_tiles, launch, stages
from ltserve.kernels.triton.weights import dequantize, factors_of, inputs_of

_TRANSPOSED_ROWS = 32


@triton.jit
def input_gradient_tile(
    d_out: tl.tensor, rows: tl.tensor, packed: tl.tensor, tile: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The gradient of the `tile`-th `COLUMNS` of inputs. `rows` is a column vector of token indices."""
    total, k = tl.zeros((rows.shape[0], COLUMNS), tl.float32), tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for first in range(0, OUTPUTS, ROWS):
        n = first + tl.arange(0, ROWS)
        outputs = tl.minimum(n, OUTPUTS - 1).to(tl.int64)
        if COLUMNS == TILE:
            values = dequantize(packed, tile, outputs, FORMAT, OUTPUTS, TILE, SCALES)
        else:
            lines = tl.minimum(k // TILE, (INPUTS - 1) // TILE) * OUTPUTS + outputs[:, None]
            values = tl.load(packed.to(tl.pointer_type(tl.bfloat16)) + lines * TILE + k % TILE)
        if FACTORS:
            values *= factors_of(packed, outputs, FACTORS)[:, None]
        pointers = d_out + rows * OUTPUTS + n[None, :]
        gradient = tl.load(pointers, n[None, :] < OUTPUTS, 0.0) if OUTPUTS % ROWS else tl.load(pointers)
        total = tl.dot(gradient, values.to(gradient.dtype), total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def matmul_backward_kernel(
    d_out: tl.tensor, packed: tl.tensor, d_x: tl.tensor, tokens: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, ORDER: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    t, tile = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    rows = tl.minimum(t, tokens - 1).to(tl.int64)[:, None]
    total = input_gradient_tile(
        d_out, rows, packed, tile, FORMAT, OUTPUTS, INPUTS, TILE, SCALES, FACTORS, ROWS, COLUMNS
    )
    k = inputs_of(packed, tile, INPUTS, COLUMNS, ORDER)
    tl.store(d_x + rows * INPUTS + k, total, (t[:, None] < tokens) & (k < INPUTS))


def backward_tile(weight: layout.PackedMatrix, dtype: torch.dtype) -> tuple[int, dict[str, int]]:
    """A backward tile's tokens, and its other constants.

    A weight that needs no decoding is read several of its tiles at a time. Otherwise a tile is narrow, and it takes
    many tokens to amortize the decoding.
    """
    is_wide = weight.FORMAT == "bf16" and dtype == torch.bfloat16 and has_large_tiles()
    tokens, columns = (128, 256) if is_wide else (256 * 64 // weight.TILE, weight.TILE)
    return tokens, {"ROWS": 128 // dtype.itemsize, "COLUMNS": columns, "num_warps": 8, "num_stages": stages(4)}


def linear_backward(d_out: Tensor, packed: Tensor, format: str, inputs: int) -> Tensor:
    dtype = gradient_dtype()
    (tokens, outputs), (operand, scale) = d_out.shape, cast_gradient(d_out, dtype)
    weight, d_x = layout.matrix(format, outputs, inputs), d_out.new_empty(tokens, inputs, dtype=torch.float32)
    height, tile = backward_tile(weight, dtype)
    launch(
        matmul_backward_kernel, (cdiv(tokens, height), cdiv(inputs, tile["COLUMNS"])), operand, packed, d_x, tokens,
        **weight._asdict(), TOKENS=height, **tile,
    )  # fmt: skip
    return d_x if scale is None else d_x.mul_(scale)


@triton.jit
def transpose_fp8_kernel(
    packed: tl.tensor, transposed: tl.tensor, scales: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, ORDER: tl.constexpr, ROWS: tl.constexpr, FP8_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Finds some outputs' scales in one pass over their weights, and stores them as columns of FP8 in a second."""
    TILES: tl.constexpr = (INPUTS + TILE - 1) // TILE
    n = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    outputs, peaks = tl.minimum(n, OUTPUTS - 1).to(tl.int64), tl.full((ROWS, TILE), 1e-30, tl.float32)
    for tile in range(TILES):
        values = dequantize(packed, tile, outputs, FORMAT, OUTPUTS, TILE, SCALES).to(tl.float32)
        peaks = tl.maximum(peaks, tl.where(inputs_of(packed, tile, INPUTS, TILE, ORDER) < INPUTS, tl.abs(values), 0.0))
    scale = tl.max(peaks, 1) * (1 / 448)
    tl.store(scales + n, scale * factors_of(packed, outputs, FACTORS) if FACTORS else scale, n < OUTPUTS)
    for tile in range(TILES):
        values = dequantize(packed, tile, outputs, FORMAT, OUTPUTS, TILE, SCALES).to(tl.float32)
        codes, k = (values * (1 / scale)[:, None]).to(tl.float8e4nv), inputs_of(packed, tile, INPUTS, TILE, ORDER)
        offsets = (n[:, None].to(tl.int64) // FP8_TILE * INPUTS + k) * FP8_TILE + n[:, None] % FP8_TILE
        tl.store(transposed + offsets, codes.to(tl.uint8, bitcast=True), k < INPUTS)


def linear_backward_fp8(d_out: Tensor, packed: Tensor, format: str, inputs: int) -> Tensor:
    """FP8 tensor cores cannot transpose, so this makes a transposed FP8 copy of the weight for the forward kernel.

    The copy has a scale for each output, which moves into the gradient. That then gets a scale for each token.
    """
    outputs = d_out.shape[1]
    weight, copy = layout.matrix(format, outputs, inputs), layout.matrix("fp8", inputs, outputs)
    transposed, scales = packed.new_empty(layout.packed_bytes("fp8", inputs, outputs)), d_out.new_empty(outputs)
    transposed[copy.FACTORS :].view(torch.float32).fill_(1)
    launch(
        transpose_fp8_kernel, (copy.tiles * copy.TILE // _TRANSPOSED_ROWS,), packed, transposed, scales,
        **weight._asdict(), ROWS=_TRANSPOSED_ROWS, FP8_TILE=copy.TILE,
    )  # fmt: skip
    return linear.matmul(
        *operands.quantize(d_out * scales, "fp8"), transposed, None, "fp8", inputs, False,
        lora_input=None, slots=None, factors=None, entries=None, first=0, parts=0,
        kind=None, alpha=0.0, limit=0.0, dtype=torch.float32,
    )  # fmt: skip
