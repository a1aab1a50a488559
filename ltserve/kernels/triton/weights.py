"""Dequantizes a packed weight, a tile at a time. `layout` describes how it is stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton import layout
from ltserve.kernels.triton.launch import cdiv, launch

_EMBED_TOKENS = 16


@triton.jit
def section(
    packed: tl.tensor, START: tl.constexpr, TYPE: tl.constexpr, lines: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Loads `lines` of the codes or scales that begin at `START`. A line is one output's data in one tile."""
    return tl.load((packed + START).to(tl.pointer_type(TYPE)) + lines[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def as_bfloat16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def rebias(bits: tl.tensor, BIAS: tl.constexpr) -> tl.tensor:
    """Decodes a narrow float whose fields lie in bfloat16's. It is one with another bias, subnormals included."""
    return as_bfloat16(bits) * as_bfloat16(tl.full((), 254 - BIAS << 7, tl.int16))


@triton.jit
def decode_e2m1(pairs: tl.tensor) -> tl.tensor:
    """Decoding bounds a small batch's speed, so both halves of a byte are moved at once, into one register."""
    both = pairs.to(tl.uint32) * 0x1001
    moved = (both << 6) & 0x01C001C0 | (both << 12) & 0x80008000
    return rebias(tl.interleave(moved, moved >> 16), 1)


@triton.jit
def scale_blocks(elements: tl.tensor, scales: tl.tensor) -> tl.tensor:
    blocks = tl.reshape(elements, (scales.shape[0], scales.shape[1], elements.shape[1] // scales.shape[1]))
    return tl.reshape(blocks * scales[:, :, None], elements.shape)


@triton.jit
def dequantize_int4(
    packed: tl.tensor, tile: tl.tensor, outputs: tl.tensor,
    OUTPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    pairs = section(packed, 0, tl.uint8, tile * OUTPUTS + outputs, TILE // 2)
    groups = tile * TILE // GROUP + tl.arange(0, (TILE + GROUP - 1) // GROUP)
    words = tl.load((packed + SCALES).to(tl.pointer_type(tl.int32)) + groups[None, :] * OUTPUTS + outputs[:, None])
    scales, zero_points = (words & -8192).to(tl.float32, bitcast=True), (words >> 8 & 31).to(tl.float32)
    codes = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32)
    blocks = tl.reshape(codes, (words.shape[0], words.shape[1], TILE // words.shape[1]))
    return tl.reshape((blocks - zero_points[:, :, None]) * scales[:, :, None], codes.shape)


@triton.jit
def dequantize(
    packed: tl.tensor, tile: tl.tensor, outputs: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns a tile of weights with block scales applied, but not the per-output factors. `outputs` are int64."""
    lines = tile * OUTPUTS + outputs
    if FORMAT == "bf16":
        values = section(packed, 0, tl.bfloat16, lines, TILE)
    elif FORMAT == "f16":
        values = section(packed, 0, tl.float16, lines, TILE)
    elif FORMAT == "int8":
        scales = section(packed, SCALES, tl.float16, lines, TILE // 32).to(tl.float32)
        values = scale_blocks(section(packed, 0, tl.int8, lines, TILE).to(tl.float32), scales)
    elif FORMAT == "fp8" or FORMAT == "fp8-block":
        values = section(packed, 0, tl.float8e4nv, lines, TILE).to(tl.float32)
        if SCALES:
            values *= section(packed, SCALES, tl.float32, lines, 1)
    elif FORMAT == "int4" or FORMAT == "int4-actorder":
        values = dequantize_int4(packed, tile, outputs, OUTPUTS, TILE, SCALES, 128)
    elif FORMAT == "int4-g64" or FORMAT == "int4-g64-actorder":
        values = dequantize_int4(packed, tile, outputs, OUTPUTS, TILE, SCALES, 64)
    elif FORMAT == "int4-g32" or FORMAT == "int4-g32-actorder":
        values = dequantize_int4(packed, tile, outputs, OUTPUTS, TILE, SCALES, 32)
    else:
        if FORMAT == "nvfp4":  # widening its E4M3 scales as integers carries the sign up
            scales = rebias(section(packed, SCALES, tl.int8, lines, TILE // 16).to(tl.int16) << 4 & ~0x7800, 7)
        else:
            exponents = section(packed, SCALES, tl.uint8, lines, TILE // 32).to(tl.int16)
            scales = as_bfloat16(tl.maximum(exponents << 7, 1 << 6))  # the least is subnormal
        # The product has at most six significant bits, so it is exact.
        values = scale_blocks(decode_e2m1(section(packed, 0, tl.uint8, lines, TILE // 2)), scales)
    return values


@triton.jit
def factors_of(packed: tl.tensor, outputs: tl.tensor, FACTORS: tl.constexpr) -> tl.tensor:
    return tl.load((packed + FACTORS).to(tl.pointer_type(tl.float32)) + outputs)


@triton.jit
def inputs_of(
    packed: tl.tensor, tile: tl.tensor, INPUTS: tl.constexpr, TILE: tl.constexpr, ORDER: tl.constexpr
) -> tl.tensor:
    """Returns the inputs that a tile's columns multiply, as a row vector. Those of padding are `INPUTS` or more."""
    k = tile * TILE + tl.arange(0, TILE)[None, :]
    if ORDER:
        k = tl.load((packed + ORDER).to(tl.pointer_type(tl.int32)) + k, k < INPUTS, INPUTS).to(k.dtype)
    return k


@triton.jit(do_not_specialize=["tokens"])
def embed_kernel(
    ids: tl.tensor, packed: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, ORDER: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    t, tile = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    rows = tl.load(ids + t, t < tokens, 0).to(tl.int64)
    values = dequantize(packed, tile, rows, FORMAT, OUTPUTS, TILE, SCALES).to(tl.float32)
    if FACTORS:
        values *= factors_of(packed, rows, FACTORS)[:, None]
    k = inputs_of(packed, tile, INPUTS, TILE, ORDER)
    tl.store(out + t[:, None].to(tl.int64) * INPUTS + k, values, (t[:, None] < tokens) & (k < INPUTS))


def embed(ids: Tensor, packed: Tensor, format: str, vocab: int, width: int) -> Tensor:
    table, tokens = layout.matrix(format, vocab, width), ids.shape[0]
    out = ids.new_empty(tokens, width, dtype=torch.float32)
    grid = cdiv(tokens, _EMBED_TOKENS), table.tiles
    launch(embed_kernel, grid, ids.contiguous(), packed, out, tokens, **table._asdict(), TOKENS=_EMBED_TOKENS)
    return out
