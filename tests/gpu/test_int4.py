"""int4 in the Triton kernels, with what the tests of every format leave out: full scales, and any order of inputs."""

import pytest
import torch

from ltserve.kernels import ops, reference
from tests.gpu.test_kernels import MANY, ROUNDING, close, on, to_half, with_precision
from tests.kernels.cpu.test_formats import scattered_matrix

OUTPUTS, INPUTS = 45, 203


@pytest.mark.parametrize("name", ["int4-actorder", "int4-g32-actorder"])
def test_an_activation_order_scatters_groups_over_the_inputs(gpu, name):
    matrix, values, _ = scattered_matrix(name, OUTPUTS, INPUTS)
    assert torch.equal(ops.embed(torch.arange(OUTPUTS).int().to(gpu), matrix, name, OUTPUTS, INPUTS).cpu(), values)
    x, d_out = to_half(torch.randn(MANY, INPUTS)).float(), torch.randn(5, OUTPUTS)
    together = ops.linear(x.to(gpu), matrix, None, name, OUTPUTS)
    close(together, reference.linear(x.double(), to_half(values), None), 2e-5)  # a weight is rounded, as int8's is
    assert torch.equal(ops.linear(x[2:5].to(gpu), matrix, None, name, OUTPUTS), together[2:5])
    with with_precision("tf32"):
        d_x = ops.linear_backward(d_out.to(gpu), matrix, name, INPUTS)
    close(d_x, d_out.double() @ values.double(), 2 * ROUNDING["tf32"])


def test_each_expert_has_its_own_order(gpu):
    name = "int4-g64-actorder"
    matrices, values, _ = zip(*(scattered_matrix(name, OUTPUTS, INPUTS) for _ in range(2)), strict=True)
    stack = ops.ExpertStack(torch.cat(matrices), name, OUTPUTS, INPUTS, range(2))
    every = torch.stack([*values, torch.zeros(OUTPUTS, INPUTS)]).double()  # the last is on another rank
    x, chosen = to_half(torch.randn(MANY, INPUTS)).float(), torch.randint(3, (MANY, 1)).int()
    actual = ops.expert_linear(*on(gpu, x, chosen), stack)
    close(actual, reference.expert_linear(x.double(), chosen, to_half(every)), 2e-5)
    d_out = torch.randn(MANY, OUTPUTS)
    with with_precision("tf32"):
        d_x = ops.expert_linear_backward(*on(gpu, d_out, chosen), stack)
    close(d_x, reference.expert_linear(d_out.double(), chosen, every.mT), 2 * ROUNDING["tf32"])
