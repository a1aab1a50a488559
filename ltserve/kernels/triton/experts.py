"""The experts' products: `linear`'s tiles, with each program on some pairs of one expert.

A sum is never split, since a token's several experts give a step of few tokens programs enough. An expert that nobody
chose has no program, and is not read.
"""

import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels import device
from ltserve.kernels.triton import expert_lora, layout
from ltserve.kernels.triton.launch import launch, narrowed, stages, tiles
from ltserve.kernels.triton.linear import (
    FEW_TILE,
    MANY_TILE,
    backward_height,
    finished,
    input_gradients,
    operand_kind,
    round_once,
    with_tile,
)
from ltserve.kernels.triton.routing import grouped, most_tiles, own_pairs, sort


@triton.jit(do_not_specialize=["x_rows"])
def expert_product_kernel(
    x: tl.tensor, x_scales: tl.tensor, order: tl.tensor, bounds: tl.tensor, packed: tl.tensor, out: tl.tensor,
    x_rows: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, COUNT: tl.constexpr, GROUPS: tl.constexpr, PAIRS: tl.constexpr,
    BYTES: tl.constexpr, SHARING: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`SHARING` pairs read each row of `x`."""
    expert, p, real = own_pairs(order, bounds, COUNT, GROUPS, PAIRS)
    n = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    places, inside = out + p[:, None] * OUTPUTS + n[None, :], real[:, None] & (n[None, :] < OUTPUTS)
    if expert >= COUNT:
        tl.store(places, 0.0, inside)
        return
    matrix, rows, outputs = packed + expert.to(tl.int64) * BYTES, p // SHARING, tl.minimum(n, OUTPUTS - 1)
    summed = tl.zeros((ROWS, PAIRS), tl.float32)
    for tile in range((INPUTS + TILE - 1) // TILE):
        summed = with_tile(
            summed, x, x_scales, rows, x_rows, matrix, outputs, tile, FORMAT, OUTPUTS, INPUTS, TILE, SCALES, HALF
        )
    tl.store(places, finished(tl.trans(summed), matrix, None, outputs, FACTORS), inside)


def expert_linear(
    x: Tensor, chosen: Tensor, packed: Tensor, format: str, outputs: int, inputs: int, first: int, count: int,
    slots: Tensor | None, factors: Tensor | None, entries: Tensor | None, projection: int, few: bool,
) -> Tensor:  # fmt: skip
    (tokens, top_k), each = chosen.shape, x.shape[1] // inputs
    weight, (height, width) = layout.matrix(format, outputs, inputs), FEW_TILE if few else MANY_TILE
    rows, kind = x.contiguous().view(tokens * each, inputs), operand_kind(format)
    (order, bounds), out = sort(chosen, first, count), x.new_empty(tokens, top_k * outputs)
    launch(
        expert_product_kernel, (most_tiles(tokens * top_k, count, height), tiles(outputs, width)),
        *((rows, None) if few else round_once(rows, weight, kind)), order, bounds, packed, out, tokens * each,
        **weight._asdict(), **grouped(count, height), BYTES=packed.shape[0] // count, SHARING=top_k // each,
        HALF=kind, ROWS=width, num_warps=4 if few else 8, num_stages=stages(4),
    )  # fmt: skip
    if slots is not None and factors is not None and entries is not None:
        expert_lora.add(out, rows, order, bounds, top_k, each, slots, factors, entries.narrow(1, projection, 1), few)
    return out


@triton.jit
def expert_product_backward_kernel(
    d_out: tl.tensor, order: tl.tensor, bounds: tl.tensor, packed: tl.tensor, d_x: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, COUNT: tl.constexpr, GROUPS: tl.constexpr, PAIRS: tl.constexpr,
    BYTES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    expert, p, real = own_pairs(order, bounds, COUNT, GROUPS, PAIRS)
    tile = tl.program_id(1)
    k = tile * TILE + tl.arange(0, TILE)[None, :]
    places, inside = d_x + p[:, None] * INPUTS + k, real[:, None] & (k < INPUTS)
    if expert >= COUNT:
        tl.store(places, 0.0, inside)
        return
    matrix = packed + expert.to(tl.int64) * BYTES
    total = input_gradients(d_out, p[:, None], matrix, tile, FORMAT, OUTPUTS, TILE, SCALES, FACTORS, ROWS)
    tl.store(places, total, inside)


def expert_linear_backward(
    d_out: Tensor, chosen: Tensor, packed: Tensor, format: str, inputs: int, first: int, count: int
) -> Tensor:
    dtype = device.current().gradient_dtype
    (tokens, top_k), (operand, scale) = chosen.shape, narrowed(d_out.contiguous(), dtype)
    weight, d_x = layout.matrix(format, d_out.shape[1] // top_k, inputs), d_out.new_empty(tokens, top_k * inputs)
    height = backward_height(weight)
    launch(
        expert_product_backward_kernel, (most_tiles(tokens * top_k, count, height), weight.tiles),
        operand, *sort(chosen, first, count), packed, d_x, **weight._asdict(), **grouped(count, height),
        BYTES=len(packed) // count, ROWS=128 // dtype.itemsize, num_warps=8, num_stages=stages(4),
    )  # fmt: skip
    return d_x if scale is None else d_x.mul_(scale)
