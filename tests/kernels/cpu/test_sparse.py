"""Block-sparse matmul = dense matmul, with gradients, on each variant."""

import pytest
import torch

from ltserve.kernels import sparse
from tests.kernels.sparse_matmuls import MATMULS, TRANSPOSES, check_matmul, ragged_mask

# Block rows, block columns, block size, and the dense dimension. The first exceeds a task's depth and width.
SHAPES = [(3, 35, 16, 531), (11, 3, 16, 1), (3, 6, 32, 77), (4, 3, 64, 130), (1, 2, 128, 40)]


@pytest.mark.parametrize("name", MATMULS)
def test_matmuls_and_gradients(name):
    for height, width, blocking, other in SHAPES:
        for transposes in TRANSPOSES:
            check_matmul(name, ragged_mask(height, width, blocking), blocking, other, transposes)


def test_the_thread_count_changes_no_bit(kernels, variant):
    a, b = sparse.randn((96, 320), 0.4, 16), torch.randn(320, 530)
    results = []
    for threads in 1, 3:
        kernels.configure(variant, threads)
        out = sparse.dsd(a, b)
        results.append((out, sparse.dds(out.T, a), sparse.sdd(out, b.T, a).data))
    assert all(map(torch.equal, *results))
    # A chain of some 200 roundings, of sums that reach 60.
    torch.testing.assert_close(out.double(), sparse.to_dense(a).double() @ b.double(), rtol=0, atol=1e-4)
