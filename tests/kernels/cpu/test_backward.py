"""Backward kernel = autograd through the reference, in float64."""

import pytest
import torch

from ltserve.kernels import ops, reference
from ltserve.quant.formats import FORMATS
from tests.kernels.cpu.test_formats import SHAPES, random_matrix
from tests.kernels.cpu.test_ops import close


def same_gradients(ours, theirs, *inputs):
    found = []
    for call, dtype in (ours, torch.float32), (theirs, torch.float64):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        out = call(*leaves)
        out = torch.cat(out) if isinstance(out, tuple) else out
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(dtype))
        found.append([leaf.grad for leaf in leaves])
    for actual, expected in zip(*found, strict=True):
        close(actual, expected)


@pytest.mark.parametrize(("rows", "inputs"), SHAPES)
@pytest.mark.parametrize("name", FORMATS)
def test_linear(kernels, variant, name, rows, inputs):
    (matrix, values), d_out = random_matrix(name, rows, inputs), torch.randn(21, sum(rows))
    d_x = ops.linear_backward(d_out, matrix, name, inputs)
    close(d_x, d_out.double() @ values.double(), 4e-6)
    kernels.configure(variant, 3)
    assert torch.equal(ops.linear_backward(d_out[4:7], matrix, name, inputs), d_x[4:7])


@pytest.mark.parametrize("width", [1, 13, 577])
@pytest.mark.parametrize("first", [False, True])
def test_add_norm(width, first):
    weight = torch.randn(width)

    def wrap(op):
        return lambda x, residual=None: op(x, residual, weight.to(x.dtype), 1e-2)

    same_gradients(wrap(ops.add_norm), wrap(reference.add_norm), *torch.randn(2 - first, 11, width))


def test_layer_norm():
    weight, bias = torch.randn(2, 77)

    def wrap(op):
        return lambda x, residual: op(x, residual, weight.to(x.dtype), 1e-2, bias.to(x.dtype))

    same_gradients(wrap(ops.add_norm), wrap(reference.add_norm), *(1 + torch.randn(2, 11, 77)))


@pytest.mark.parametrize("kind", ["geglu", "gelu"])
def test_gelu(kind):
    same_gradients(lambda x: ops.gated_act(x, kind), lambda x: reference.gated_act(x, kind), 3 * torch.randn(9, 74))


@pytest.mark.parametrize("width", [1, 13, 1536])
def test_gated_act(width):
    same_gradients(ops.gated_act, reference.gated_act, torch.randn(9, 2 * width) * torch.logspace(-2, 2, 9)[:, None])


@pytest.mark.parametrize("dim", [4, 12, 80])
@pytest.mark.parametrize("normed", [False, True])
def test_rope(dim, normed):
    positions, frequencies = torch.tensor([0, 1, 77, 8191]).int(), 1 / 1e5 ** (torch.arange(0, dim, 2) / dim)
    norms = torch.randn(2, dim)

    def wrap(op):
        return lambda x: op(x, positions, frequencies, *(norms.to(x.dtype) if normed else [None] * 2), 6, 2, 1e-6)

    same_gradients(wrap(ops.rope), wrap(reference.rope), torch.randn(4, 10 * dim))


@pytest.mark.parametrize(("spec", "dim"), [(ops.Heads(9, 3), 64), (ops.Heads(2, 2, 40, 0.2), 8), (ops.Heads(7, 1), 80)])
@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("cuts", [[0, 1], [0, 300], [0, 5, 32, 33, 290]])
def test_attention(kernels, variant, spec, dim, kv_dtype, cuts):
    heads, kv_heads, window, scale = spec
    qkv, d_out = torch.randn(320, (heads + 2 * kv_heads) * dim), torch.randn(320, heads * dim)
    path, leaf = torch.randperm(320)[: cuts[-1]].int(), qkv.double().requires_grad_()
    reference.attention(leaf[path], heads, kv_heads, kv_dtype, window=window, scale=scale).backward(
        d_out[path].double()
    )
    found = []
    for threads in 1, 3:
        kernels.configure(variant, threads)
        found.append(torch.zeros_like(qkv))
        for queries in map(range, cuts, cuts[1:]):
            ops.attention_backward(qkv, d_out, path, queries, spec, kv_dtype, found[-1])
    close(found[0], leaf.grad, 6e-6)
    assert torch.equal(*found)
