"""A linear layer: the matmul with a packed weight, its per-output scales and bias, and the LoRA terms.

The weights are the left operand. Their tile is then as tall as a tensor core instruction however few tokens there are,
so every batch size uses the same instruction, and the dequantized tile can stay in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton import activation, layout, lora, tiling
from ltserve.kernels.triton.activation import activate
from ltserve.kernels.triton.launch import cdiv, half_dtype, launch, stages
from ltserve.kernels.triton.lora import lora_expand, may_be_adapted
from ltserve.kernels.triton.weights import dequantize, factors_of, inputs_of, section

FEWEST_TOKENS = 16  # in a tile: the least that tensor cores accept
_PROGRAMS = 384  # that a single token should launch: about three for each SM of an H100
_MIN_SPAN_TILES = 4


@triton.jit
def accumulate_tiles(
    acc: tl.tensor, x: tl.tensor, rows: tl.tensor, packed: tl.tensor, outputs: tl.tensor, first: tl.tensor,
    end: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the matmul over some tiles of inputs to `acc`, which is `[outputs, rows]`."""
    wide = outputs.to(tl.int64)
    for tile in range(first, end):
        k = inputs_of(packed, tile, INPUTS, TILE, ORDER)
        pointers = x + rows[:, None] * INPUTS + k
        operand = tl.trans(tl.load(pointers, k < INPUTS, 0.0) if INPUTS % TILE else tl.load(pointers))
        if FORMAT == "fp8":
            acc = tl.dot(section(packed, 0, tl.float8e4nv, tile * OUTPUTS + wide, TILE), operand, acc)
        elif FORMAT == "fp8-block":  # each tile is summed apart, since it has its own scales
            terms = tl.dot(section(packed, 0, tl.float8e4nv, tile * OUTPUTS + wide, TILE), operand)
            acc = tl.fma(terms, section(packed, SCALES, tl.float32, tile * OUTPUTS + wide, 1), acc)
        else:
            acc = tl.dot(dequantize(packed, tile, wide, FORMAT, OUTPUTS, TILE, SCALES).to(operand.dtype), operand, acc)
    return acc


@triton.jit
def apply_scales(
    acc: tl.tensor, x_scales: tl.tensor, rows: tl.tensor, packed: tl.tensor, outputs: tl.tensor, FACTORS: tl.constexpr
) -> tl.tensor:
    """Multiplies by each output's and token's scale. As FMAs, these cannot be contracted with the next addition."""
    if FACTORS:
        acc = tl.fma(acc, factors_of(packed, outputs, FACTORS)[:, None], 0.0)
    if x_scales is not None:
        acc = tl.fma(acc, tl.load(x_scales + rows)[None, :], 0.0)
    return acc


@triton.jit
def matmul_program(
    x: tl.tensor, x_scales: tl.tensor, packed: tl.tensor, bias: tl.tensor, out: tl.tensor,
    shrunk: tl.tensor, slots: tl.tensor, factors: tl.tensor, entries: tl.tensor,
    tokens: tl.tensor, slot_floats: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, SPAN: tl.constexpr, SPLIT: tl.constexpr, ONE_SUM: tl.constexpr,
    STRIDE: tl.constexpr, PARTS: tl.constexpr, SHRUNK_PIECES: tl.constexpr, HALF: tl.constexpr,
    KIND: tl.constexpr, HALVES: tl.constexpr, A: tl.constexpr, B: tl.constexpr, LIMIT: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Starts from the bias and the LoRA terms, and adds spans of `SPAN` tiles: with `SPLIT` one, and otherwise all.

    For a gated activation, the rows are 8 gates and their 8 ups in turn, which puts each pair in one thread.
    """
    TILES: tl.constexpr = (INPUTS + TILE - 1) // TILE
    WIDTH: tl.constexpr = OUTPUTS // HALVES
    t, i = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    rows, piece = tl.minimum(t, tokens - 1).to(tl.int64), tl.program_id(2)
    outputs = tl.minimum(i // (8 * HALVES) * 8 + i % 8, WIDTH - 1) + i // 8 % HALVES * WIDTH
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    if bias is not None:
        total += tl.load(bias + outputs, piece == 0, 0.0)[:, None]
    if slots is not None and may_be_adapted(slot_floats):
        total = lora_expand(
            total, t, outputs, tl.load(slots + t, (t < tokens) & (piece == 0), -1), 0, shrunk, factors, entries,
            tokens, slot_floats, STRIDE, PARTS, INPUTS, SHRUNK_PIECES, HALF,
        )  # fmt: skip
    if ONE_SUM:
        total = accumulate_tiles(total, x, rows, packed, outputs, 0, TILES, FORMAT, OUTPUTS, INPUTS, TILE, SCALES, 0)
    else:
        # The loops are nested because Triton 3.6 has miscompiled accumulators that a condition resets inside one loop.
        for span in range(1 if SPLIT else (TILES + SPAN - 1) // SPAN):
            first = (piece + span) * SPAN
            acc = accumulate_tiles(
                tl.zeros((ROWS, TOKENS), tl.float32), x, rows, packed, outputs, first, tl.minimum(first + SPAN, TILES),
                FORMAT, OUTPUTS, INPUTS, TILE, SCALES, 0,
            )  # fmt: skip
            total += apply_scales(acc, x_scales, rows, packed, outputs, FACTORS)
    if HALVES == 2:
        gate, up = tl.split(tl.permute(tl.reshape(total, (ROWS // 16, 2, 8, TOKENS)), (0, 2, 3, 1)))
        values = tl.reshape(activate(gate, up, KIND, A, B, LIMIT)[0], (ROWS // 2, TOKENS))
    else:
        values = total if KIND == "" else activate(total, 1.0, KIND, A, B, LIMIT)[0]
    n = tl.program_id(1) * (ROWS // HALVES) + tl.arange(0, ROWS // HALVES)[None, :]
    offsets = (piece * tokens + t[:, None].to(tl.int64)) * WIDTH + n
    tl.store(out + offsets, tl.trans(values.to(out.dtype.element_ty)), (t[:, None] < tokens) & (n < WIDTH))


@triton.jit(do_not_specialize=["tokens", "slot_floats"])
def matmul_kernel(
    x: tl.tensor, x_scales: tl.tensor, packed: tl.tensor, bias: tl.tensor, out: tl.tensor,
    shrunk: tl.tensor, slots: tl.tensor, factors: tl.tensor, entries: tl.tensor,
    tokens: tl.tensor, slot_floats: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, SPAN: tl.constexpr, SPLIT: tl.constexpr, ONE_SUM: tl.constexpr,
    STRIDE: tl.constexpr, PARTS: tl.constexpr, SHRUNK_PIECES: tl.constexpr, HALF: tl.constexpr,
    KIND: tl.constexpr, HALVES: tl.constexpr, A: tl.constexpr, B: tl.constexpr, LIMIT: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, HALVINGS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the smallest tile that holds the tokens, of `TOKENS` and its `HALVINGS`, so one graph has them all.

    Adjacent programs read the same weights, so those come from memory only once.
    """
    for halved in tl.static_range(HALVINGS + 1):
        if (halved == 0 or tokens <= TOKENS >> halved) and (halved == HALVINGS or tokens > TOKENS >> halved + 1):
            matmul_program(
                x, x_scales, packed, bias, out, shrunk, slots, factors, entries, tokens, slot_floats,
                FORMAT, OUTPUTS, INPUTS, TILE, SCALES, FACTORS, SPAN, SPLIT, ONE_SUM,
                STRIDE, PARTS, SHRUNK_PIECES, HALF, KIND, HALVES, A, B, LIMIT, TOKENS >> halved, ROWS,
            )  # fmt: skip


def span_tiles(weight: layout.PackedMatrix) -> int:
    """The tiles of inputs that are summed together. This fixes the order of the sum, so only the shape decides it."""
    return max(_MIN_SPAN_TILES, cdiv(weight.tiles, cdiv(_PROGRAMS, cdiv(weight.OUTPUTS, 64))))


def is_one_sum(weight: layout.PackedMatrix) -> bool:
    """Whether an output is a single span that needs no scaling, and so takes one accumulator."""
    return span_tiles(weight) >= weight.tiles and weight.FORMAT not in ("f16", "fp8", "fp8-block", "nvfp4")


def matmul(
    x: Tensor, x_scales: Tensor | None, packed: Tensor, bias: Tensor | None, format: str, outputs: int, few: bool,
    lora_input: Tensor | None, slots: Tensor | None, factors: Tensor | None, entries: Tensor | None, first: int,
    parts: int, kind: int | None, alpha: float, limit: float, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """Multiplies rounded activations, which are in the weight's order, and applies the activation `kind`.

    With `few` tokens it may return partial sums instead, which cannot have an activation.
    """
    (tokens, inputs), width = x.shape, outputs // activation.halves(kind)
    span = span_tiles(weight := layout.matrix(format, outputs, inputs))
    pieces, one_sum = cdiv(weight.tiles, span) if few else 1, is_one_sum(weight)
    tile = tiling.choose(format, tiling.case(few, one_sum))
    out = x.new_empty((pieces, tokens, width) if pieces > 1 else (tokens, width), dtype=dtype)
    adapters: tuple[Tensor | None, ...] = None, None, None, None
    slot_floats = stride = shrunk_pieces = 0
    if lora_input is not None and slots is not None and factors is not None and entries is not None:
        entries = entries.narrow(1, first, parts)  # passing `first` would make Inductor compile a kernel per layer
        shrunk = lora.shrink(lora_input, slots, factors, entries, few)
        adapters = shrunk, slots, factors, entries
        slot_floats, stride, shrunk_pieces = factors.shape[1], entries.stride(0), shrunk.shape[0]
    launch(
        matmul_kernel, (cdiv(tokens, tile.tokens), cdiv(outputs, tile.rows), pieces),
        x, x_scales, packed, bias, out, *adapters, tokens, slot_floats,
        *weight[:-1], SPAN=span, SPLIT=pieces > 1, ONE_SUM=one_sum,
        STRIDE=stride, PARTS=parts, SHRUNK_PIECES=shrunk_pieces, HALF=half_dtype(),
        **activation.constants(kind, alpha, limit), TOKENS=tile.tokens, ROWS=tile.rows,
        HALVINGS=(tile.tokens // FEWEST_TOKENS).bit_length() - 1 if few else 0,
        num_warps=tile.warps, num_stages=stages(tile.stages),
    )  # fmt: skip
    return out
