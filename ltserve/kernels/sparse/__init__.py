"""Block-sparse matrices and matmuls, with the API of the Sparse Toolkit (STK). See docs/reference/sparse.md."""

from ltserve.kernels.sparse.matmul import dds, dsd, sdd
from ltserve.kernels.sparse.matrix import Matrix, mul, ones_like, row_indices, sum, to_dense, to_sparse
from ltserve.kernels.sparse.random import dense_mask, mask, randn

__all__ = [
    "Matrix",
    "dds",
    "dense_mask",
    "dsd",
    "mask",
    "mul",
    "ones_like",
    "randn",
    "row_indices",
    "sdd",
    "sum",
    "to_dense",
    "to_sparse",
]
