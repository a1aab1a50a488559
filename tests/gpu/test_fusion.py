"""A fused graph gives the bits of the model's own layers, which are also the trainer's, in fewer launches."""

from collections import Counter

import pytest
import torch

from ltserve.compile import tracing
from ltserve.compile.verify import _two_slots
from ltserve.kernels import device
from ltserve.kernels.triton import launch
from ltserve.layers import GatedMLP
from ltserve.layers.slots import LoraSlots
from ltserve.layers.weight import weights_of
from ltserve.models.language_model import attention_layers
from ltserve.spec.target import FEW_TOKENS
from ltserve.worker.weights import packed_bytes
from tests.gpu.models import MIXTRAL, TINY, make_llama
from tests.gpu.test_model import load

# With few tokens, the matmuls after attention and the activation are split, and the others are not.
SPLIT_AFTER = TINY | {"num_hidden_layers": 1, "head_dim": 144, "num_attention_heads": 2, "intermediate_size": 264}
ALL_SPLIT = TINY | {"num_hidden_layers": 1, "hidden_size": 264, "intermediate_size": 72}


def fused(module, inputs):
    graph = tracing.export(module, inputs, None).module(check_guards=False)
    device.ops().fuse(graph)
    return graph


@pytest.fixture
def launches(monkeypatch):
    """Counts the kernels that run, by name."""
    counts, kind = Counter(), type(launch.to_half)
    run = kind.run

    def counted(kernel, *arguments, grid, **options):
        counts[kernel.fn.__name__.removesuffix("_kernel")] += all(grid)
        return run(kernel, *arguments, grid=grid, **options)

    monkeypatch.setattr(kind, "run", counted)
    return counts


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("config", "quant", "tokens", "adapted", "expected"),  # the launches between the embedding and the last norm
    [
        (SPLIT_AFTER, None, 2, False, 9),
        (ALL_SPLIT, "nvfp4", 2, True, 14),  # four shrinks, and the activation
        (TINY | {"num_hidden_layers": 1}, "fp8", 2, True, 15),  # two tokens' scales need launches of their own
        slow(SPLIT_AFTER, None, FEW_TOKENS + 1, True, 13),
        slow(ALL_SPLIT, "f16", FEW_TOKENS + 1, False, 11),
        slow(MIXTRAL | {"num_hidden_layers": 1}, None, 2, False, 15),
    ],
)
def test_a_block(kernels, gpu, launches, tmp_path, config, quant, tokens, adapted, expected):
    model = load(make_llama(tmp_path / "model", config), quant=quant)
    steps, table = torch.arange(tokens, device=gpu).int(), torch.arange(3, device=gpu).int()[None]
    empty = LoraSlots(model.projections, torch.empty(1, 1, device=gpu))
    slots = _two_slots(model.projections, model.projections, gpu) if adapted else empty

    def inputs():
        pages = [torch.zeros(3, *layer.page[1], dtype=layer.page[0], device=gpu) for layer in attention_layers(model)]
        return steps + 5, steps, steps * 0, [table], *slots.choose(steps % 2 * adapted * 2 - 1), *pages

    graph, ours, theirs = fused(model, inputs()), inputs(), inputs()
    wanted = model(*theirs)
    launches.clear()
    assert torch.equal(graph(*ours), wanted)
    assert torch.equal(ours[-1], theirs[-1])
    assert launches.total() - 2 == expected, launches


def test_a_model_that_writes_into_an_activation_keeps_its_result(gpu):
    class Scribbling(GatedMLP):
        def forward(self, x):
            gate_up = self.gate_up(x)
            gate_up[:, :3] = 1
            return self.down(device.ops().lt_gated_act(gate_up, 0, 1.0, 0.0))

    model, x = Scribbling("mlp", 16, 16), torch.randn(2, 16, device=gpu)
    for weight in weights_of(model):
        weight.data = torch.randn(packed_bytes(weight.spec) // 2, device=gpu).bfloat16().view(torch.uint8)
    assert torch.equal(fused(model, (x,))(x), model(x))
