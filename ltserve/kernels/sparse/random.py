"""Random sparse matrices, from torch's generator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ltserve.kernels.sparse.matrix import Matrix, _matrix, to_dense
from ltserve.kernels.sparse.topology import Topology, grid


def mask(m: int, n: int, sparsity: float, blocking: int = 1) -> Matrix:
    """A random sparse matrix of ones. `sparsity` is the fraction of blocks left out, rounded to whole blocks."""
    height, width = grid((m, n), blocking)
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity must be from 0 to 1, not {sparsity}")
    kept = torch.randperm(height * width)[round(sparsity * height * width) :].sort().values
    topology = Topology.unchecked((m, n), blocking, kept // width, kept % width)
    return _matrix(topology, torch.ones(len(kept), blocking, blocking))


def dense_mask(rows: int, cols: int, sparsity: float, blocking: int = 1) -> Tensor:
    return to_dense(mask(rows, cols, sparsity, blocking))


def randn(shape: Sequence[int], sparsity: float, blocking: int = 1) -> Matrix:
    grid(shape, blocking)
    ones = mask(shape[0], shape[1], sparsity, blocking)
    return ones.with_data(torch.randn_like(ones.data))
