"""The layout of a packed weight in GPU memory. Memory plans use it too, so it does not import Triton.

The inputs are cut into tiles. Codes (quantized values) are `[tile, output, code]` and scales `[tile, output, block]`,
so a program reads contiguous memory for any range of outputs. The per-output scales, called factors, come last.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Inputs in a tile, bits of a code, inputs that share a scale, bytes of a scale, and whether outputs have factors.
# FP8's tile is the block of its weights' scales, and of its activations'.
_GEOMETRIES = {
    "bf16": (64, 16, 64, 0, False),
    "f16": (64, 16, 64, 0, False),
    "fp8": (128, 8, 128, 0, True),
    "fp8-block": (128, 8, 128, 4, False),
    "int8": (64, 8, 32, 2, False),
    "nvfp4": (64, 4, 16, 1, True),
    "mxfp4": (64, 4, 32, 1, False),
}
_ALIGNMENT = 256


class PackedMatrix(NamedTuple):
    """The constexpr arguments of a kernel that reads a packed weight."""

    FORMAT: str
    OUTPUTS: int
    INPUTS: int
    TILE: int
    SCALES: int  # byte offset, or 0 if the format has none; the same goes for FACTORS
    FACTORS: int

    @property
    def tiles(self) -> int:
        return -(-self.INPUTS // self.TILE)


def matrix(format: str, outputs: int, inputs: int) -> PackedMatrix:
    scales, factors, end = _ends(format, outputs, inputs)
    return PackedMatrix(
        format, outputs, inputs, _GEOMETRIES[format][0], scales * (factors > scales), factors * (end > factors)
    )


def packed_bytes(format: str, outputs: int, inputs: int) -> int:
    return _ends(format, outputs, inputs)[-1]


def pack(codes: Tensor, scales: Tensor | None, factors: Tensor | None, format: str, inputs: int, out: Tensor) -> None:
    tile, bits, block, scale_bytes, _ = _GEOMETRIES[format]
    at = matrix(format, len(codes), inputs)
    sections = (codes, 0, at.tiles, tile * bits // 8), (scales, at.SCALES, at.tiles, tile // block * scale_bytes)
    for rows, first, count, width in *sections, (None if factors is None else factors[:, None], at.FACTORS, 1, 4):
        if rows is not None:
            data = rows.to(out.device).flatten().contiguous().view(torch.uint8).view(len(codes), -1)
            data = functional.pad(data, (0, count * width - data.shape[1])).view(-1, count, width)
            out[first : first + data.numel()].view(count, -1, width).copy_(data.transpose(0, 1))


def _ends(format: str, outputs: int, inputs: int) -> tuple[int, int, int]:
    """The byte offsets at which the codes, the scales and the factors end."""
    tile, bits, block, scale_bytes, has_factors = _GEOMETRIES[format]
    values = outputs * -(-inputs // tile) * tile
    sizes = values * bits // 8, values // block * scale_bytes, 4 * outputs * has_factors
    codes, scales, factors = (-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)
    return codes, codes + scales, codes + scales + factors
