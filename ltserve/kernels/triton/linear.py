"""A linear layer: the matmul with a packed weight, its per-output scales and bias, and the LoRA terms.

The weights are the left operand. Their tile is then as tall as a tensor core instruction however few tokens there are,
so every batch size uses the same instruction, and the dequantized tile can stay in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton import layout, lora
from ltserve.kernels.triton.launch import cast_gradient, cdiv, gradient_dtype, half_dtype, launch, stages, to_half
from ltserve.kernels.triton.lora import LORA_TOKENS, NO_SLOT, lora_expand, next_slot
from ltserve.kernels.triton.weights import dequantize, factors_of, inputs_of, section

# (tokens, outputs). The large tile's two accumulators take half the registers, and scaled operands need a third.
_FEW_TILE, _MANY_TILE, _SCALED_TILE = (16, 64), (128, 128), (64, 128)
_PROGRAMS = 384  # that a single token should launch: about three for each SM of an H100
_MIN_SPAN_TILES = 4
_ROUND_TOKENS, _FINISH_COLUMNS = 32, 128
_SCALED_OPERANDS = {"fp8": torch.float8_e4m3fn, "scaled_f16": torch.float16}


@triton.jit
def round_tile(
    x: tl.tensor, rows: tl.tensor, k: tl.tensor, INPUTS: tl.constexpr, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the inputs `k` and rounds them to `HALF`. Also returns each token's scale, for FP8 and scaled f16."""
    values = tl.load(x + rows[:, None] * INPUTS + k, k < INPUTS, 0.0)
    peak = tl.maximum(tl.max(tl.abs(values), 1), 1e-30)
    scale = peak * (1 / 448)
    if HALF == "fp8":
        # The cast would hide an infinity, so the scale carries it, and a NaN too.
        operand, scale = (values * (1 / scale)[:, None]).to(tl.float8e4nv), scale + tl.sum(values * 0.0, 1)
    elif HALF == "scaled_f16":
        # A power of two, built from its bits so that it is exact, brings the peak to between 2^14 and 2^15.
        exponent = (peak.to(tl.int32, bitcast=True) >> 23) - 14
        scale = (exponent << 23).to(tl.float32, bitcast=True)
        inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        operand = (values * inverse[:, None]).to(tl.float16)
    else:
        operand = to_half(values, HALF)
    return operand, scale


@triton.jit(do_not_specialize=["tokens"])
def round_kernel(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, packed: tl.tensor, tokens: tl.tensor,
    INPUTS: tl.constexpr, TILE: tl.constexpr, ORDER: tl.constexpr, HALF: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    t, tile = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1).to(tl.int64)
    k = inputs_of(packed, tile, INPUTS, TILE, ORDER)
    operand, scale = round_tile(x, tl.minimum(t, tokens - 1).to(tl.int64), k, INPUTS, HALF)
    lines = tile * tokens + t
    tl.store(out + lines[:, None] * TILE + tl.arange(0, TILE)[None, :], operand, t[:, None] < tokens)
    if scales is not None:
        tl.store(scales + lines, scale, t < tokens)


@triton.jit
def epilogue(total: tl.tensor, packed: tl.tensor, bias: tl.tensor, n: tl.tensor, FACTORS: tl.constexpr) -> tl.tensor:
    factor = factors_of(packed, n, FACTORS)[None, :] if FACTORS else 1.0
    return total * factor if bias is None else tl.fma(total, factor, tl.load(bias + n)[None, :])


@triton.jit
def accumulate_tile(
    acc: tl.tensor, x: tl.tensor, x_scales: tl.tensor, rows: tl.tensor, tokens: tl.tensor,
    packed: tl.tensor, outputs: tl.tensor, tile: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    ORDER: tl.constexpr, HALF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the matmul over one tile of inputs to `acc`, which is `[outputs, rows]`."""
    if x.dtype.element_ty == tl.float32:
        operand, scale = round_tile(x, rows, inputs_of(packed, tile, INPUTS, TILE, ORDER), INPUTS, HALF)
    else:
        operand = tl.load(x + (tile * tokens + rows)[:, None] * TILE + tl.arange(0, TILE)[None, :])
        scale = tl.load(x_scales + tile * tokens + rows) if x_scales is not None else 1.0
    wide = outputs.to(tl.int64)
    if HALF == "fp8":
        lines = tile * OUTPUTS + wide
        # Each tile is summed apart: it has its own scales, and FP8 tensor cores keep few bits of a long sum.
        combined = scale[None, :] * section(packed, SCALES, tl.float32, lines, 1) if SCALES else scale[None, :]
        acc = tl.fma(tl.dot(section(packed, 0, tl.float8e4nv, lines, TILE), tl.trans(operand)), combined, acc)
    elif HALF == "scaled_f16":
        terms = tl.dot(dequantize(packed, tile, wide, FORMAT, OUTPUTS, TILE, SCALES), tl.trans(operand))
        acc = tl.fma(terms, scale[None, :], acc)
    else:
        acc = tl.dot(
            to_half(dequantize(packed, tile, wide, FORMAT, OUTPUTS, TILE, SCALES), HALF), tl.trans(operand), acc
        )
    return acc


@triton.jit(do_not_specialize=["tokens"])
def matmul_kernel(
    x: tl.tensor, x_scales: tl.tensor, packed: tl.tensor, bias: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, ORDER: tl.constexpr, SPAN: tl.constexpr, SPLIT: tl.constexpr, HALF: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Reduces in spans of `SPAN` tiles. With `SPLIT`, a program computes one span, and `finish_kernel` adds them up.

    Adjacent programs read the same weights, so those come from memory only once.
    """
    TILES: tl.constexpr = (INPUTS + TILE - 1) // TILE
    t, n = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    rows, outputs, piece = tl.minimum(t, tokens - 1).to(tl.int64), tl.minimum(n, OUTPUTS - 1), tl.program_id(2)
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    # The loops are nested because Triton 3.6 has miscompiled accumulators that a condition resets inside one loop.
    for span in range(1 if SPLIT else (TILES + SPAN - 1) // SPAN):
        acc, first = tl.zeros((ROWS, TOKENS), tl.float32), (piece + span) * SPAN
        for tile in range(first, tl.minimum(first + SPAN, TILES)):
            acc = accumulate_tile(
                acc, x, x_scales, rows, tokens, packed, outputs, tile,
                FORMAT, OUTPUTS, INPUTS, TILE, SCALES, ORDER, HALF,
            )  # fmt: skip
        total = acc if SPLIT or SPAN >= TILES else total + acc
    values = tl.trans(total)
    if not SPLIT:
        values = epilogue(values, packed, bias, outputs, FACTORS)
    offsets = (piece * tokens + t[:, None].to(tl.int64)) * OUTPUTS + n[None, :]
    tl.store(out + offsets, values, (t[:, None] < tokens) & (n[None, :] < OUTPUTS))


@triton.jit(do_not_specialize=["tokens", "slot_floats"])
def finish_kernel(
    out: tl.tensor, pieces: tl.tensor, packed: tl.tensor, bias: tl.tensor,
    shrunk: tl.tensor, slots: tl.tensor, factors: tl.tensor, entries: tl.tensor,
    tokens: tl.tensor, slot_floats: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FACTORS: tl.constexpr, PIECES: tl.constexpr,
    STRIDE: tl.constexpr, PARTS: tl.constexpr, SHRUNK_PIECES: tl.constexpr, HALF: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds up the split-K partial sums, `pieces`, if there are any, and adds the LoRA terms if there are `slots`."""
    t, first = tl.program_id(0) * LORA_TOKENS + tl.arange(0, LORA_TOKENS), tl.program_id(1) * COLUMNS
    n = first + tl.arange(0, COLUMNS)
    rows, mask = t[:, None].to(tl.int64), (t[:, None] < tokens) & (n[None, :] < OUTPUTS)
    if slots is not None:
        chosen = tl.load(slots + t, t < tokens, -1)
    if pieces is None:
        if next_slot(chosen, -1) == NO_SLOT:
            return
        values = tl.load(out + rows * OUTPUTS + n[None, :], mask, 0.0)
    else:
        values = tl.zeros((LORA_TOKENS, COLUMNS), tl.float32)
        for piece in tl.static_range(PIECES):
            values += tl.load(pieces + (piece * tokens + rows) * OUTPUTS + n[None, :], mask, 0.0)
        values = epilogue(values, packed, bias, tl.minimum(n, OUTPUTS - 1), FACTORS)
    if slots is not None:
        values = lora_expand(
            values, t, first, chosen, 0, shrunk, factors, entries, tokens, slot_floats,
            STRIDE, PARTS, INPUTS, SHRUNK_PIECES, HALF,
        )  # fmt: skip
    tl.store(out + rows * OUTPUTS + n[None, :], values, mask)


def linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, format: str, outputs: int,
    slots: Tensor | None, factors: Tensor | None, entries: Tensor | None, first: int, parts: int,
    thinned: Tensor | None, few: bool,
) -> Tensor:  # fmt: skip
    """`thinned` is LoRA's input if that differs from `x`, as it does with dropout."""
    tokens, inputs = x.shape
    weight, (height, width) = layout.matrix(format, outputs, inputs), tile_shape(format, few)
    span = max(_MIN_SPAN_TILES, cdiv(weight.tiles, cdiv(_PROGRAMS, cdiv(outputs, _FEW_TILE[1]))))
    count, kind = cdiv(weight.tiles, span) if few else 1, operand_kind(format)
    out = x.new_empty(tokens, outputs)
    pieces = x.new_empty(count, tokens, outputs) if count > 1 else None
    launch(
        matmul_kernel, (cdiv(tokens, height), cdiv(outputs, width), count),
        *((x, None) if few else round_activations(x, packed, weight, kind)), packed, bias,
        out if pieces is None else pieces, tokens, **weight._asdict(), SPAN=span, SPLIT=count > 1, HALF=kind,
        TOKENS=height, ROWS=width, num_warps=4 if few else 8, num_stages=stages(4),
    )  # fmt: skip

    adapters: tuple[Tensor | None, ...] = None, None, None, None
    slot_floats = stride = shrunk_pieces = 0
    if slots is not None and factors is not None and entries is not None:
        entries = entries.narrow(1, first, parts)  # passing `first` would make Inductor compile a kernel per layer
        shrunk = lora.shrink(x if thinned is None else thinned, slots, factors, entries, few)
        adapters = shrunk, slots, factors, entries
        slot_floats, stride, shrunk_pieces = factors.shape[1], entries.stride(0), shrunk.shape[0]
    if pieces is not None or slots is not None:
        launch(
            finish_kernel, (cdiv(tokens, LORA_TOKENS.value), cdiv(outputs, _FINISH_COLUMNS)),
            out, pieces, packed, bias, *adapters, tokens, slot_floats,
            OUTPUTS=outputs, INPUTS=inputs, FACTORS=weight.FACTORS, PIECES=count,
            STRIDE=stride, PARTS=parts, SHRUNK_PIECES=shrunk_pieces, HALF=half_dtype(), COLUMNS=_FINISH_COLUMNS,
            num_stages=1,
        )  # fmt: skip
    return out


def tile_shape(format: str, few: bool) -> tuple[int, int]:
    return _FEW_TILE if few else _SCALED_TILE if operand_kind(format) in _SCALED_OPERANDS else _MANY_TILE


def operand_kind(format: str) -> str:
    """What a forward matmul's activations are rounded to.

    f16 weights are multiplied in f16, since bf16 would drop their last three bits. Activations may exceed f16's range,
    so each tile of them is scaled into it.
    """
    if format == "f16":
        return "scaled_f16"
    return "fp8" if format.startswith("fp8") else half_dtype()


def round_activations(
    x: Tensor, packed: Tensor, weight: layout.PackedMatrix, kind: str
) -> tuple[Tensor, Tensor | None]:
    """Rounds the activations once, ahead of the matmul, so that its many programs do not each round the same tile."""
    tokens, dtype = x.shape[0], _SCALED_OPERANDS.get(kind) or getattr(torch, kind)
    out = x.new_empty(weight.tiles, tokens, weight.TILE, dtype=dtype)
    scales = x.new_empty(weight.tiles, tokens) if kind in _SCALED_OPERANDS else None
    launch(
        round_kernel, (cdiv(tokens, _ROUND_TOKENS), weight.tiles), x, out, scales,
        packed if weight.ORDER else None, tokens,
        INPUTS=weight.INPUTS, TILE=weight.TILE, ORDER=weight.ORDER, HALF=kind, TOKENS=_ROUND_TOKENS,
    )  # fmt: skip
    return out, scales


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
