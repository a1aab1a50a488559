"""The experts' grouped matmul: `linear`'s tiles, with each program working on some tokens of one expert.

There is no split-K, since several experts per token give even a small batch enough programs. An expert that no token
chose gets no program, and its weights are not read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton import expert_lora, layout, tiling
from ltserve.kernels.triton.launch import cast_gradient, cdiv, gradient_dtype, launch, stages
from ltserve.kernels.triton.linear import FEWEST_TOKENS, accumulate_tiles, apply_scales
from ltserve.kernels.triton.linear_backward import backward_tile, input_gradient_tile
from ltserve.kernels.triton.routing import group_constants, max_tiles, program_pairs, sort
from ltserve.kernels.triton.weights import inputs_of


@triton.jit
def expert_matmul_kernel(
    x: tl.tensor, x_scales: tl.tensor, order: tl.tensor, bounds: tl.tensor, packed: tl.tensor, out: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, COUNT: tl.constexpr, GROUPS: tl.constexpr, PAIRS: tl.constexpr,
    ORDER: tl.constexpr, BYTES: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each expert may have its own order of inputs, so those are gathered here, and not ahead of the matmul."""
    expert, p, valid = program_pairs(order, bounds, COUNT, GROUPS, PAIRS)
    n = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    pointers, mask = out + p[:, None] * OUTPUTS + n[None, :], valid[:, None] & (n[None, :] < OUTPUTS)
    if expert >= COUNT:
        tl.store(pointers, 0.0, mask)
        return
    matrix, rows, outputs = packed + expert.to(tl.int64) * BYTES, p // PAIRS_PER_ROW, tl.minimum(n, OUTPUTS - 1)
    acc = accumulate_tiles(
        tl.zeros((ROWS, PAIRS), tl.float32), x, rows, matrix, outputs, 0, (INPUTS + TILE - 1) // TILE,
        FORMAT, OUTPUTS, INPUTS, TILE, SCALES, ORDER,
    )  # fmt: skip
    tl.store(pointers, tl.trans(apply_scales(acc, x_scales, rows, matrix, outputs, FACTORS)), mask)


def expert_linear(
    x: Tensor, x_scales: Tensor | None, chosen: Tensor, packed: Tensor, format: str, outputs: int, inputs: int,
    first: int, count: int, few: bool,
    lora_input: Tensor | None, slots: Tensor | None, factors: Tensor | None, entries: Tensor | None, projection: int,
) -> Tensor:  # fmt: skip
    """`x` is rounded, and has a row for each token or for each of its experts."""
    (tokens, top_k), rows = chosen.shape, x.view(-1, inputs)
    each, weight = int(rows.shape[0] // tokens), layout.matrix(format, outputs, inputs)
    tile = tiling.choose(format, "few" if few else "many")
    height = FEWEST_TOKENS if few else tile.tokens  # few tokens are spread over many experts
    (order, bounds), out = sort(chosen, first, count), x.new_empty(tokens, top_k * outputs, dtype=torch.float32)
    launch(
        expert_matmul_kernel, (max_tiles(tokens * top_k, count, height), cdiv(outputs, tile.rows)),
        rows, x_scales, order, bounds, packed, out,
        **weight._asdict(), **group_constants(count, height), BYTES=packed.shape[0] // count,
        PAIRS_PER_ROW=top_k // each, ROWS=tile.rows, num_warps=tile.warps, num_stages=stages(tile.stages),
    )  # fmt: skip
    if lora_input is not None and slots is not None and factors is not None and entries is not None:
        adapters = slots, factors, entries.narrow(1, projection, 1)
        expert_lora.add(out, lora_input.view(-1, inputs), order, bounds, top_k, each, *adapters, few)
    return out


@triton.jit
def expert_matmul_backward_kernel(
    d_out: tl.tensor, order: tl.tensor, bounds: tl.tensor, packed: tl.tensor, d_x: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr, SCALES: tl.constexpr,
    FACTORS: tl.constexpr, COUNT: tl.constexpr, GROUPS: tl.constexpr, PAIRS: tl.constexpr,
    ORDER: tl.constexpr, BYTES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    expert, p, valid = program_pairs(order, bounds, COUNT, GROUPS, PAIRS)
    tile = tl.program_id(1)
    k = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    d_rows, mask = d_x + p[:, None] * INPUTS, valid[:, None] & (k < INPUTS)
    if expert >= COUNT:
        tl.store(d_rows + k, 0.0, mask)
        return
    matrix = packed + expert.to(tl.int64) * BYTES
    total = input_gradient_tile(
        d_out, p[:, None], matrix, tile, FORMAT, OUTPUTS, INPUTS, TILE, SCALES, FACTORS, ROWS, COLUMNS
    )
    tl.store(d_rows + inputs_of(matrix, tile, INPUTS, COLUMNS, ORDER), total, mask)


def expert_linear_backward(
    d_out: Tensor, chosen: Tensor, packed: Tensor, format: str, inputs: int, first: int, count: int
) -> Tensor:
    dtype = gradient_dtype()
    (tokens, top_k), (operand, scale) = chosen.shape, cast_gradient(d_out.contiguous(), dtype)
    weight, d_x = layout.matrix(format, d_out.shape[1] // top_k, inputs), d_out.new_empty(tokens, top_k * inputs)
    height, tile = backward_tile(weight, dtype)
    launch(
        expert_matmul_backward_kernel, (max_tiles(tokens * top_k, count, height), cdiv(inputs, tile["COLUMNS"])),
        operand, *sort(chosen, first, count), packed, d_x, **weight._asdict(), **group_constants(count, height),
        BYTES=len(packed) // count, **tile,
    )  # fmt: skip
    return d_x if scale is None else d_x.mul_(scale)
