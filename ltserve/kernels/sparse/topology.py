"""Which blocks a sparse matrix has, listed by row and by column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Listing(NamedTuple):
    """Entries `offsets[r]` to `offsets[r + 1]` are block row r's, by rising column. All are int32."""

    offsets: Tensor
    rows: Tensor
    columns: Tensor
    places: Tensor  # of each entry's block, in the data


@dataclass(frozen=True, eq=False)
class Topology:
    """Kernels trust one, so only `checked` makes it from a caller's indices."""

    shape: tuple[int, int]
    blocking: int
    by_row: Listing
    by_column: Listing  # the transpose's `by_row`
    transposed: bool = False  # the data is in the order of `by_column`, and each of its blocks is transposed

    @classmethod
    def checked(cls, shape: Sequence[int], blocking: int, rows: Tensor, columns: Tensor, offsets: Tensor) -> "Topology":
        height, width = grid(shape, blocking)
        columns = indices("column_indices", columns, columns.numel())
        rows, expected = indices("row_indices", rows, len(columns)), rows_from(offsets, height, len(columns))
        if (at := _first(rows != expected)) is not None:
            raise ValueError(f"row_indices[{at}] must be {int(expected[at])}, as the offsets say, not {int(rows[at])}")
        if (at := _first((columns < 0) | (columns >= width))) is not None:
            raise ValueError(f"column_indices[{at}] must be in [0, {width}), not {int(columns[at])}")
        if (at := _first((rows.diff() == 0) & (columns.diff() <= 0))) is not None:
            raise ValueError(
                f"column_indices must rise within a row, and row {int(rows[at])} has "
                f"{int(columns[at + 1])} after {int(columns[at])}"
            )
        return cls.of(shape, blocking, rows, columns)

    @classmethod
    def of(cls, shape: Sequence[int], blocking: int, rows: Tensor, columns: Tensor) -> "Topology":
        """Of blocks that are known to be inside the matrix, and in order."""

        def listing(count: int, major: Tensor, minor: Tensor, places: Tensor) -> Listing:
            major, starts = major[places], torch.arange(count + 1, device=major.device)
            return Listing(torch.searchsorted(major, starts).int(), major.int(), minor[places].int(), places.int())

        height, width = grid(shape, blocking)
        by_row = listing(height, rows, columns, torch.arange(len(rows), device=rows.device))
        return cls((shape[0], shape[1]), blocking, by_row, listing(width, columns, rows, columns.argsort(stable=True)))

    @property
    def stored(self) -> Listing:
        """The one that is in the data's order."""
        return self.by_column if self.transposed else self.by_row

    def t(self) -> "Topology":
        return Topology(self.shape[::-1], self.blocking, self.by_column, self.by_row, not self.transposed)

    def to(self, place: torch.device) -> "Topology":
        by_row, by_column = (Listing(*(each.to(place) for each in side)) for side in (self.by_row, self.by_column))
        return Topology(self.shape, self.blocking, by_row, by_column, self.transposed)


def grid(shape: Sequence[int], blocking: int) -> tuple[int, int]:
    """The shape, in blocks."""
    if blocking < 1:
        raise ValueError(f"a block's side must be at least 1, not {blocking}")
    if len(shape) != 2 or any(size < 0 or size % blocking for size in shape):
        raise ValueError(f"a sparse matrix's shape must be two multiples of {blocking}, not {tuple(shape)}")
    return shape[0] // blocking, shape[1] // blocking


def indices(name: str, tensor: Tensor, count: int) -> Tensor:
    if tensor.dtype not in (torch.int16, torch.int32, torch.int64) or tensor.shape != (count,):
        raise ValueError(
            f"{name} must be int16, int32 or int64 of shape {(count,)}, not {tensor.dtype} of {tuple(tensor.shape)}"
        )
    return tensor.long()


def rows_from(offsets: Tensor, height: int, blocks: int) -> Tensor:
    offsets = indices("offsets", offsets, height + 1)
    if offsets[0] != 0 or offsets[-1] != blocks:
        raise ValueError(f"offsets must run from 0 to {blocks}, not from {int(offsets[0])} to {int(offsets[-1])}")
    if (at := _first(offsets[1:] < offsets[:-1])) is not None:
        raise ValueError(f"offsets must not fall, and {int(offsets[at + 1])} follows {int(offsets[at])}")
    return torch.repeat_interleave(offsets.diff(), output_size=blocks)


def _first(wrong: Tensor) -> int | None:
    return int(wrong.nonzero()[0]) if wrong.any() else None
