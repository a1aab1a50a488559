"""Compares a block-sparse matmul and its gradients with dense ones in float64, on either device."""

import itertools

import torch

from ltserve.kernels import sparse

MATMULS = "dsd", "dds", "sdd"
TRANSPOSES = list(itertools.product([False, True], repeat=2))


def ragged_mask(height, width, blocking):
    """A random block mask. From 3 x 3 blocks up, it has an empty row, an empty column, and an otherwise full row."""
    kept = torch.rand(height, width) < 0.6
    kept[0] = True
    if min(height, width) > 2:
        kept[1], kept[:, 1] = False, False
    return kept.repeat_interleave(blocking, 0).repeat_interleave(blocking, 1).float()


def check_matmul(name, mask, blocking, other, transposes, dtype=torch.float32, device="cpu"):
    """`other` is the matmul dimension that the sparse matrix does not determine.

    The values are small integers. So every sum is exact in float32, in any order, and is rounded once, to `dtype`.
    """
    m, n = mask.shape
    shapes = {"dsd": [(m, n), (n, other)], "dds": [(other, m), (m, n)], "sdd": [(m, other), (other, n)]}[name]

    def integers(shape):
        return (torch.randint(1, 8, shape) * (2 * torch.randint(2, shape) - 1)).double()

    def operand(values, letter, transposed):
        stored = (values.T if transposed else values).contiguous().to(device, dtype)
        leaf = (sparse.to_sparse(stored, blocking) if letter == "s" else stored).requires_grad_()
        return leaf.t() if transposed else leaf

    def dense(x):
        return (sparse.to_dense(x) if isinstance(x, sparse.Matrix) else x).cpu()

    values = [integers(shape) * (mask if letter == "s" else 1) for shape, letter in zip(shapes, name[1:], strict=True)]
    a, b = map(operand, values, name[1:], transposes)
    topo = [operand(mask, "s", transposes[0])] if name == "sdd" else []
    out = dense(getattr(sparse, name)(a, b, *topo))
    d_out = integers(out.shape) * (mask if topo else 1)
    gradients = torch.autograd.grad(out, [x.data if isinstance(x, sparse.Matrix) else x for x in (a, b)], d_out.to(out))
    d_a, d_b = (x.with_data(d) if isinstance(x, sparse.Matrix) else d for x, d in zip((a, b), gradients, strict=True))
    expected = values[0] @ values[1], d_out @ values[1].T, values[0].T @ d_out
    for actual, wanted, letter in zip((out, dense(d_a), dense(d_b)), expected, name, strict=True):
        torch.testing.assert_close(actual, (wanted * mask if letter == "s" else wanted).to(dtype), rtol=0, atol=0)
