"""Which blocks a sparse matrix has, listed by row and by column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class BlockIndex(NamedTuple):
    """Int32 CSR indices. Entries `offsets[r]` to `offsets[r + 1]` belong to block row r, sorted by column."""

    offsets: Tensor
    rows: Tensor
    columns: Tensor
    block_ids: Tensor  # where each entry's block is in the data


@dataclass(frozen=True, eq=False)
class Topology:
    """A sparsity pattern. Kernels rely on it being valid, so a user's indices must go through `checked`."""

    shape: tuple[int, int]
    blocking: int
    by_row: BlockIndex
    by_column: BlockIndex  # the transpose's `by_row`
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
                f"column_indices must increase within a row, and row {int(rows[at])} has "
                f"{int(columns[at + 1])} after {int(columns[at])}"
            )
        return cls.unchecked(shape, blocking, rows, columns)

    @classmethod
    def unchecked(cls, shape: Sequence[int], blocking: int, rows: Tensor, columns: Tensor) -> "Topology":
        """Builds a topology from blocks that are known to be in bounds and sorted."""

        def index(count: int, major: Tensor, minor: Tensor, block_ids: Tensor) -> BlockIndex:
            major, starts = major[block_ids].int(), torch.arange(count + 1, dtype=torch.int32, device=major.device)
            return BlockIndex(torch.searchsorted(major, starts).int(), major, minor[block_ids].int(), block_ids.int())

        height, width = grid(shape, blocking)
        by_row = index(height, rows, columns, torch.arange(len(rows), device=rows.device))
        return cls((shape[0], shape[1]), blocking, by_row, index(width, columns, rows, columns.argsort(stable=True)))

    @property
    def stored(self) -> BlockIndex:
        """The index whose entries are in the same order as the data."""
        return self.by_column if self.transposed else self.by_row

    def t(self) -> "Topology":
        return Topology(self.shape[::-1], self.blocking, self.by_column, self.by_row, not self.transposed)

    def to(self, device: torch.device) -> "Topology":
        by_row, by_column = (BlockIndex(*(each.to(device) for each in side)) for side in (self.by_row, self.by_column))
        return Topology(self.shape, self.blocking, by_row, by_column, self.transposed)


def grid(shape: Sequence[int], blocking: int) -> tuple[int, int]:
    """Validates `shape` and returns it in blocks."""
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
        raise ValueError(f"offsets must not decrease, and {int(offsets[at + 1])} follows {int(offsets[at])}")
    return torch.repeat_interleave(offsets.diff(), output_size=blocks)


def _first(wrong: Tensor) -> int | None:
    return int(wrong.nonzero()[0]) if wrong.any() else None
