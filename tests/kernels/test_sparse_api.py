"""The public API of `ltserve.kernels.sparse`. The matmuls' arithmetic is checked in each `test_sparse.py`."""

import re
import subprocess
import sys

import pytest
import torch

from ltserve.kernels import sparse
from tests.conftest import ROOT
from tests.kernels.sparse_matmuls import MATMULS, check_matmul, ragged_mask

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.filterwarnings("ignore:Sparse BSR tensor support is in beta")
@pytest.mark.parametrize("blocking", [1, 3, 16])
def test_conversions(blocking):
    mask = ragged_mask(4, 5, blocking)
    x = (torch.randn(mask.shape) * mask).requires_grad_()
    a = sparse.to_sparse(x, blocking)
    assert (a.shape, a.t().shape, a.blocking, a.nnz) == (x.shape, x.T.shape, blocking, mask.sum())
    assert torch.equal(sparse.to_dense(a.t()), x.T)
    assert torch.equal(sparse.to_dense(sparse.ones_like(a)), mask)
    assert torch.equal(torch.autograd.grad(sparse.sum(a), x)[0], mask)

    theirs = x.detach().to_sparse_bsr(blocking)
    data, offsets, columns = theirs.values(), theirs.crow_indices(), theirs.col_indices()
    b = sparse.Matrix(x.shape, data, sparse.row_indices(x.shape, data, offsets, columns), columns, offsets)
    for name in "data", "row_indices", "column_indices", "offsets":
        torch.testing.assert_close(getattr(a, name), getattr(b, name), rtol=0, atol=0)
    assert a.offsets.dtype == a.row_indices.dtype == a.column_indices.dtype == torch.int32
    transposed = sparse.to_sparse(x.T, blocking).t()
    for left, right in (a, b), (a, transposed), (transposed, a), (transposed, transposed.clone()):
        assert torch.equal(sparse.to_dense(sparse.mul(left, right)), x * x)


@pytest.mark.parametrize(("sparsity", "blocks"), [(0, 20), (0.26, 15), (1, 0)])
def test_random_matrices(sparsity, blocks):
    assert sparse.dense_mask(64, 80, sparsity, 16).sum() == blocks * 256
    assert sparse.mask(64, 80, sparsity, 16).nnz == blocks * 256
    assert sparse.to_sparse(sparse.to_dense(sparse.randn((64, 80), sparsity, 16)), 16).nnz == blocks * 256


@pytest.mark.parametrize("name", MATMULS)
def test_nothing_to_multiply(name):
    for mask, other in (torch.zeros(32, 48), 5), (torch.ones(32, 48), 0), (torch.ones(0, 48), 5):
        check_matmul(name, mask, 16, other, (True, False))


def test_any_strides_and_second_gradients():
    a, x = sparse.randn((32, 48), 0.5, 16).requires_grad_(), torch.randn(96, 14, requires_grad=True)
    found = []
    for out in sparse.dsd(a, x[::2, ::2]), sparse.to_dense(a) @ x[::2, ::2]:
        (d_x,) = torch.autograd.grad(out.sum(), x, create_graph=True)  # that gradient's strides are 0
        d_x.square().sum().backward()
        found.append((out, d_x, sparse.to_dense(a.grad)))
        a.data.grad = None
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-4)  # float32 sums in two orders


def matrix(size=(32, 48), data=(3, 16, 16), rows=(0, 0, 1), columns=(0, 2, 1), offsets=(0, 2, 3)):
    return sparse.Matrix(size, torch.ones(data), *map(torch.tensor, (rows, columns, offsets)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: matrix(size=(32, 40)), "two multiples of 16, not (32, 40)"),
        (lambda: matrix(data=(3, 16)), "(blocks, side, side), not (3, 16)"),
        (lambda: matrix(data=(2, 16, 16)), "(3, 16, 16), not (2, 16, 16)"),
        (lambda: matrix(rows=(0, 1, 1)), "row_indices[1] must be 0, as the offsets say, not 1"),
        (lambda: matrix(columns=(0, 2**32, 1)), "column_indices[1] must be in [0, 3), not 4294967296"),
        (lambda: matrix(columns=(2, 2, 1)), "row 0 has 2 after 2"),
        (lambda: matrix(columns=(0.0, 2, 1)), "not torch.float32"),
        (lambda: matrix(offsets=(0, 3)), "of shape (3,), not torch.int64 of (2,)"),
        (lambda: matrix(offsets=(0, 2, 4)), "from 0 to 3, not from 0 to 4"),
        (lambda: matrix(offsets=(0, 9, 3)), "3 follows 9"),
        (lambda: matrix().with_data(torch.ones(3, 32, 32)), "(3, 16, 16), not (3, 32, 32)"),
        (lambda: sparse.mul(matrix(), matrix(columns=(0, 1, 1))), "1 are in other positions"),
        (lambda: sparse.mul(matrix(), matrix().t()), "and Matrix((48, 32), 3 blocks of 16"),
        (lambda: sparse.mask(16, 16, 1.5), "from 0 to 1, not 1.5"),
        (lambda: sparse.to_dense(torch.ones(4, 4)), "to_dense needs a Matrix as x, not a Tensor"),
        (lambda: sparse.dsd(matrix(), torch.ones(48, 4).to_sparse()), "a dense Tensor as b"),
        (lambda: sparse.to_sparse(torch.ones(4, 4), 0), "at least 1, not 0"),
        (lambda: sparse.dsd(matrix(), torch.ones(32, 4)), "not (32, 48) and (32, 4)"),
        (lambda: sparse.dsd(matrix(), matrix().t()), "a Tensor as b, not a Matrix"),
        (lambda: sparse.dsd(sparse.mask(8, 8, 0, 8), torch.ones(8, 8)), "(16, 32, 64, 128), not 8"),
        (lambda: sparse.dds(torch.ones(4, 32).half(), matrix().to(torch.half)), "torch.float32, not torch.float16"),
        (lambda: sparse.dds(torch.ones(4, 32, device="meta"), matrix()), "not on ['cpu', 'meta']"),
        (lambda: sparse.sdd(torch.ones(32, 4), torch.ones(4, 32), matrix()), "(32, 32), not (32, 48)"),
    ],
)
def test_errors_say_what_was_expected(call, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        call()


def test_the_kernels_check_indices_too(kernels):
    ones, zero, wrong = torch.ones(16, 16), torch.tensor([0]).int(), torch.tensor([1]).int()
    with pytest.raises(RuntimeError, match=re.escape("block column 1 is outside [0, 1)")):
        kernels.dsd(ones[None], torch.tensor([0, 1]).int(), wrong, zero, ones, ones.clone())
    with pytest.raises(RuntimeError, match=re.escape("block row 1 is outside [0, 1)")):
        kernels.sdd(ones, ones, wrong, zero, ones[None].clone())


def test_a_forked_child_multiplies_and_exits():
    program = """
import os, signal, sys, torch
from ltserve.kernels import sparse
torch.set_num_threads(2)
a, b = sparse.randn((64, 64), 0.5, 16), torch.randn(64, 64)
expected = sparse.dsd(a, b)
for threads in None, 1, 2:
    if not (child := os.fork()):
        signal.alarm(20)
        torch.set_num_threads(threads or 2)
        sys.exit(0 if not threads or torch.equal(sparse.dsd(a, b), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


def test_the_manual_runs_in_a_process_of_its_own():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/sparse.md").read_text(), re.DOTALL)
    again = "torch.set_num_threads(3)\nassert torch.equal(y, sparse.dsd(hidden, down))"
    subprocess.run([sys.executable, "-c", example + again], check=True, cwd=ROOT, timeout=600)
