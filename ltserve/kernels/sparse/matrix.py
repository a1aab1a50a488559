"""The sparse matrix, its conversions, and the ops that touch only its data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ltserve.kernels.sparse.topology import Topology, grid, rows_from


class Matrix:
    """A matrix in blocked CSR: `data[i]` is the block at block row `row_indices[i]` and column `column_indices[i]`.

    A transpose shares the data and the indices of the matrix that it came from.
    """

    _topology: Topology
    _data: Tensor

    def __init__(
        self, size: Sequence[int], data: Tensor, row_indices: Tensor, column_indices: Tensor, offsets: Tensor
    ) -> None:
        check_types(
            "Matrix", Tensor, data=data, row_indices=row_indices, column_indices=column_indices, offsets=offsets
        )
        _check_data(data, column_indices.numel(), _blocking(data))
        given = (each.to(data.device) for each in (row_indices, column_indices, offsets))
        self._topology, self._data = Topology.checked(size, data.shape[1], *given), data

    @property
    def data(self) -> Tensor:
        return self._data

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._topology.shape)

    @property
    def blocking(self) -> int:
        return self._topology.blocking

    @property
    def nnz(self) -> int:
        """The number of stored elements, not of blocks."""
        return self._data.numel()

    @property
    def dtype(self) -> torch.dtype:
        return self._data.dtype

    @property
    def device(self) -> torch.device:
        return self._data.device

    # These return copies, because the GPU kernels do not check the indices again.
    @property
    def row_indices(self) -> Tensor:
        return self._topology.stored.rows.clone()

    @property
    def column_indices(self) -> Tensor:
        return self._topology.stored.columns.clone()

    @property
    def offsets(self) -> Tensor:
        return self._topology.stored.offsets.clone()

    @property
    def grad(self) -> "Matrix | None":
        return None if self._data.grad is None else self.with_data(self._data.grad)

    def requires_grad_(self, requires_grad: bool = True) -> "Matrix":
        self._data.requires_grad_(requires_grad)
        return self

    def is_contiguous(self) -> bool:
        """False for a transposed view."""
        return not self._topology.transposed

    def t(self) -> "Matrix":
        return _matrix(self._topology.t(), self._data)

    def with_data(self, data: Tensor) -> "Matrix":
        """Returns a matrix with this topology and new values, without checking or sorting the indices again."""
        _check_data(data, len(self._data), self.blocking)
        return _matrix(self._topology if data.device == self.device else self._topology.to(data.device), data)

    def to(self, *arguments: Any, **options: Any) -> "Matrix":
        return self.with_data(self._data.to(*arguments, **options))

    def clone(self) -> "Matrix":
        return self.with_data(self._data.clone())

    def __repr__(self) -> str:
        return f"Matrix({tuple(self.shape)}, {len(self._data)} blocks of {self.blocking}, {self.dtype}, {self.device})"


def to_sparse(x: Tensor, blocking: int = 1) -> Matrix:
    """Keeps each block that is not all zeros."""
    check_types("to_sparse", Tensor, x=x)
    blocks = _blocked(x, blocking)
    rows, columns = (blocks != 0).any(3).any(2).nonzero().unbind(1)
    return _matrix(Topology.unchecked(x.shape, blocking, rows, columns), blocks[rows, columns].contiguous())


def to_dense(x: Matrix) -> Tensor:
    check_types("to_dense", Matrix, x=x)
    if not x.is_contiguous():
        return to_dense(x.t()).T
    out, index = x.data.new_zeros(x.shape), x._topology.by_row
    _blocked(out, x.blocking)[index.rows, index.columns] = x.data
    return out


def mul(a: Matrix, b: Matrix) -> Matrix:
    """Multiplies two matrices with the same topology elementwise."""
    check_types("mul", Matrix, a=a, b=b)
    left, right = a._topology.by_row, b._topology.by_row
    if (a.shape, a.data.shape, a.device) != (b.shape, b.data.shape, b.device):
        raise ValueError(f"mul needs two matrices with the same blocks, not {a} and {b}")
    if left is not right and (differ := (left.rows != right.rows) | (left.columns != right.columns)).any():
        raise ValueError(f"mul needs two matrices with the same blocks, and {int(differ.sum())} are in other positions")
    if a.is_contiguous() == b.is_contiguous():
        return a.with_data(a.data * b.data)
    block_ids = (b._topology.by_row if a.is_contiguous() else b._topology.by_column).block_ids
    return a.with_data(a.data * b.data[block_ids].mT)


def sum(x: Matrix) -> Tensor:
    return x.data.sum()


def ones_like(x: Matrix) -> Matrix:
    check_types("ones_like", Matrix, x=x)
    return x.with_data(torch.ones_like(x.data))


def row_indices(shape: Sequence[int], data: Tensor, offsets: Tensor, column_indices: Tensor) -> Tensor:
    """Computes each block's row index, which `Matrix` needs and plain blocked CSR does not store."""
    return rows_from(offsets, grid(shape, _blocking(data))[0], column_indices.numel()).int()


def check_types(name: str, kind: type[Tensor] | type[Matrix], **operands: object) -> None:
    for argument, operand in operands.items():
        if not isinstance(operand, kind):
            raise TypeError(f"{name} needs a {kind.__name__} as {argument}, not a {type(operand).__name__}")
        if isinstance(operand, Tensor) and operand.layout != torch.strided:
            raise TypeError(f"{name} needs a dense Tensor as {argument}, not a {operand.layout}")


def _matrix(topology: Topology, data: Tensor) -> Matrix:
    matrix = object.__new__(Matrix)
    matrix._topology, matrix._data = topology, data
    return matrix


def _blocked(x: Tensor, blocking: int) -> Tensor:
    """Views `x` as `[block rows, block columns, blocking, blocking]`."""
    height, width = grid(x.shape, blocking)
    return x.view(height, blocking, width, blocking).transpose(1, 2)


def _blocking(data: Tensor) -> int:
    if data.dim() != 3:
        raise ValueError(f"data must have the shape (blocks, side, side), not {tuple(data.shape)}")
    return data.shape[1]


def _check_data(data: Tensor, blocks: int, blocking: int) -> None:
    if data.shape != (blocks, blocking, blocking):
        raise ValueError(f"data must have the shape {(blocks, blocking, blocking)}, not {tuple(data.shape)}")
