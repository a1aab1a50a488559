"""The layout of a packed weight in GPU memory. Memory plans use it too, so it does not import Triton.

The inputs are cut into tiles. Codes (quantized values) are `[tile, output, code]` and scales `[tile, output, block]`,
so a program reads contiguous memory for any range of outputs. The per-output scales, called factors, come next,
and then the order of the inputs if the format has one. An int4 group may span tiles, so its scales are
`[group, output]`.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# In the order of `Format` in cpu/matrix.h.
INT4_GROUP_SIZES = {
    "int4": 128,
    "int4-g64": 64,
    "int4-g32": 32,
    "int4-actorder": 128,
    "int4-g64-actorder": 64,
    "int4-g32-actorder": 32,
}

# Inputs in a tile, bits of a code, inputs that share a scale, bytes of a scale, and whether outputs have factors.
# FP8's tile is the block of its weights' scales.
_GEOMETRIES = {
    "bf16": (64, 16, 64, 0, False),
    "f16": (64, 16, 64, 0, False),
    "fp8": (128, 8, 128, 0, True),
    "fp8-block": (128, 8, 128, 4, False),
    "int8": (64, 8, 32, 2, False),
    "nvfp4": (64, 4, 16, 1, True),
    "mxfp4": (64, 4, 32, 1, False),
    # A scale and its zero point are widened from three bytes to four, to be read with one aligned load.
    **{name: (64, 4, group_size, 4, False) for name, group_size in INT4_GROUP_SIZES.items()},
}
_ALIGNMENT = 256


class PackedMatrix(NamedTuple):
    """The constexpr arguments of a kernel that reads a packed weight."""

    FORMAT: str
    OUTPUTS: int
    INPUTS: int
    TILE: int
    SCALES: int  # byte offset, or 0 if the format has none; the same goes for FACTORS and ORDER
    FACTORS: int
    ORDER: int

    @property
    def tiles(self) -> int:
        return -(-self.INPUTS // self.TILE)


def matrix(format: str, outputs: int, inputs: int) -> PackedMatrix:
    starts = (start * (end > start) for start, end in pairwise(_ends(format, outputs, inputs)))
    return PackedMatrix(format, outputs, inputs, _GEOMETRIES[format][0], *starts)


def packed_bytes(format: str, outputs: int, inputs: int) -> int:
    return _ends(format, outputs, inputs)[-1]


def order_of(packed: Tensor, weight: PackedMatrix) -> Tensor:
    """The input that each of the weight's columns multiplies."""
    return packed.narrow(0, weight.ORDER, 4 * weight.INPUTS).view(torch.int32)


def order_bytes(format: str, inputs: int) -> int:
    return 4 * inputs if format.endswith("actorder") else 0


def pack(
    codes: Tensor, scales: Tensor | None, factors: Tensor | None, format: str, inputs: int, out: Tensor,
    order: Tensor | None = None,
) -> None:  # fmt: skip
    tile, bits, block, scale_bytes, _ = _GEOMETRIES[format]
    at = matrix(format, len(codes), inputs)

    def write(rows: Tensor, first: int, count: int, width: int) -> None:
        """Cuts each row into `count` lines of `width` bytes, and stores them as `[line, row]`."""
        data = rows.to(out.device).flatten().contiguous().view(torch.uint8).view(len(rows), -1)
        data = functional.pad(data, (0, count * width - data.shape[1])).view(-1, count, width)
        out[first : first + data.numel()].view(count, -1, width).copy_(data.transpose(0, 1))

    write(codes, 0, at.tiles, tile * bits // 8)
    if scales is not None and format in INT4_GROUP_SIZES:
        write(functional.pad(scales, (1, 0)), at.SCALES, -(-at.tiles * tile // block), scale_bytes)
    elif scales is not None:
        write(scales, at.SCALES, at.tiles, tile // block * scale_bytes)
    for vector, first in (factors, at.FACTORS), (order, at.ORDER):
        if vector is not None:
            write(vector[:, None], first, 1, 4)


def _ends(format: str, outputs: int, inputs: int) -> list[int]:
    """The byte offsets at which the codes, the scales, the factors and the order end."""
    tile, bits, block, scale_bytes, has_factors = _GEOMETRIES[format]
    columns = -(-inputs // tile) * tile
    row_bytes = columns * bits // 8, -(-columns // block) * scale_bytes, 4 * has_factors
    sizes = *(outputs * size for size in row_bytes), order_bytes(format, inputs)
    return list(accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes))
