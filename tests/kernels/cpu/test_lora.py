"""Multi-LoRA = the reference, for any mix of adapter slots; and its gradients = autograd's."""

import pytest
import torch

from ltserve.kernels import ops, reference
from ltserve.layers.slots import LoraSlots
from ltserve.package.adapter import Factors
from ltserve.package.manifest import Projection
from ltserve.quant.formats import FORMATS
from tests.kernels.cpu.test_formats import exact_activations, random_matrix
from tests.kernels.cpu.test_ops import close

INPUTS, ROWS = 75, (70, 13, 45)  # so that panels straddle projections
PROJECTIONS = [Projection("earlier", 9, 9, 0)] + [
    Projection(str(i), INPUTS, rows, sum(ROWS[:i])) for i, rows in enumerate(ROWS)
]
OURS = range(1, 4)
RANKS = [{"earlier": 2, "0": 8, "1": 3, "2": 17}, {"1": 1}, {"0": 16, "2": 5}]


def adapters():
    def factors(projection, rank):
        return Factors(torch.randn(rank, projection.inputs).numpy(), torch.randn(projection.outputs, rank).numpy(), 0.7)

    loras = [{p.name: factors(p, ranks[p.name]) for p in PROJECTIONS if p.name in ranks} for ranks in RANKS]
    slots = LoraSlots(PROJECTIONS, torch.full((len(loras), 5000), torch.nan))
    for slot, lora in enumerate(loras):
        slots.load(slot, lora)
    return slots, [
        {name: [torch.tensor(m).double().requires_grad_() for m in (pair.a, pair.b)] for name, pair in lora.items()}
        for lora in loras
    ]


def term(x, lora):
    parts = [
        reference.lora(x, *lora[str(i)], 0.7) if str(i) in lora else x.new_zeros(len(x), rows)
        for i, rows in enumerate(ROWS)
    ]
    return torch.cat(parts, 1)


@pytest.mark.parametrize("name", FORMATS)
def test_adapters_and_the_base_mix_in_one_batch(kernels, variant, name):
    (matrix, values), (slots, loras) = random_matrix(name, ROWS, INPUTS), adapters()
    chosen = torch.cat([torch.randint(-1, 3, (30,)), torch.zeros(41), torch.full((9,), -1)]).int()
    x, bias = exact_activations(len(chosen), INPUTS), torch.randn(sum(ROWS))

    def linear(rows):
        return ops.linear(x[rows], matrix, bias, name, sum(ROWS), slots.choose(chosen[rows]), OURS)

    together, expected = linear(slice(None)), reference.linear(x.double(), values, bias.double())
    for slot, lora in enumerate(loras):
        expected[chosen == slot] += term(x[chosen == slot].double(), lora).detach()
    close(together, expected, 4e-6)
    assert torch.equal(together[chosen < 0], ops.linear(x[chosen < 0], matrix, bias, name, sum(ROWS)))
    for tokens in [*range(1, 10), 33]:
        kernels.configure(variant, 1 + tokens % 3)
        assert torch.equal(linear(slice(26, 26 + tokens)), together[26 : 26 + tokens])


@pytest.mark.parametrize("tokens", [1, 50])
def test_the_factors_gradients_are_added(tokens):
    slots, (lora, *_) = adapters()
    x, d_out = torch.randn(tokens, INPUTS), torch.randn(tokens, sum(ROWS))
    d_factors, d_x = torch.ones(5000), torch.ones_like(x)
    ops.lora_backward(d_out, x, slots.choose(torch.zeros(tokens).int()), OURS, d_factors, d_x)
    term(leaf := x.double().requires_grad_(), lora).backward(d_out.double())
    close(d_x, leaf.grad + 1)
    like = {name: Factors(a.detach().numpy(), b.detach().numpy(), 0.7) for name, (a, b) in lora.items()}
    for name, pair in LoraSlots.view(d_factors, like).items():
        for ours, theirs in zip((pair.a, pair.b), lora[name], strict=True):
            close(torch.tensor(ours), torch.ones_like(theirs) if name == "earlier" else theirs.grad + 1)


def test_a_slot_that_does_not_exist_is_refused():
    matrix, (slots, _) = random_matrix("bf16", ROWS, INPUTS)[0], adapters()
    with pytest.raises(RuntimeError, match="slot 3 is outside"):
        ops.linear(torch.zeros(1, INPUTS), matrix, None, "bf16", sum(ROWS), slots.choose(torch.tensor([3]).int()), OURS)
