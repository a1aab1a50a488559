"""A model's own layers and the trainer, on Triton's kernels, against the same on the CPU's."""

from array import array

import pytest
import torch
from msgspec.structs import replace

from ltserve.compile import precision, tensors
from ltserve.finetuning import packing
from ltserve.kernels import device
from ltserve.kernels.device import Device
from ltserve.layers.slots import LoraSlots
from ltserve.layers.weight import weights_of
from ltserve.models import program, sharding
from ltserve.models.checkpoint import store_of
from ltserve.models.language_model import attention_layers
from ltserve.spec.layout import Layout
from ltserve.spec.options import BuildSpec
from ltserve.spec.training import BeginJob, ForwardBackward, OptimizerStep
from ltserve.text.examples import LabelledSequence
from ltserve.training.adapter import TrainedAdapter
from ltserve.training.base import LoadedModel
from ltserve.training.trainer import Trainer
from ltserve.worker.weights import prepare
from tests.gpu.journey import PROMPTS
from tests.gpu.models import MIXTRAL, TINY, make_llama
from tests.training.test_trainer import Alone, recipe

PROMPT = [16, 235, 7, 95, 58]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("models") / "tiny")


def load(folder, **options):
    spec = BuildSpec(str(folder), **options)
    whole = program.load(spec).model.requires_grad_(False)
    store = store_of(whole.checkpoint)
    precision.assign(whole, store, spec, {}, device.current().target)
    model = sharding.shard_for_rank(whole, Layout(), 0)
    for weight in weights_of(model):
        weight.data = prepare(weight.spec, [tensors.read(store, weight.spec, part) for part in weight.spec.parts])
    return model


def generate(model, prompt, count):
    """Decodes greedily. Returns the tokens, and the log-probabilities at each step."""
    place = device.current().torch_device
    pages = [torch.empty(2, *layer.page[1], dtype=layer.page[0], device=place) for layer in attention_layers(model)]
    slots, table = LoraSlots(model.projections, torch.empty(1, 1, device=place)), torch.tensor([[1, 0]]).int().to(place)
    tokens, rows, done = list(prompt), [], 0
    for _ in range(count):
        ids, positions = (torch.tensor(each).int().to(place) for each in (tokens[done:], range(done, len(tokens))))
        hidden = model(ids, positions, ids * 0, [table] * len(model.windows), *slots.choose(ids * 0 - 1), *pages)
        rows.append(model.head(hidden[-1:])[0].log_softmax(0).cpu())
        tokens, done = [*tokens, int(rows[-1].argmax())], len(tokens)
    return tokens[len(prompt) :], torch.stack(rows)


def check_generation(target, folder, options, prompt, count, tolerance):
    tokens, expected = generate(load(folder, **options), prompt, count)
    best, second = expected.topk(2).values.T
    assert (best - second).min() > 2 * tolerance, "this prompt has a near tie, which rounding could decide"
    with device.using(Device.open(target)):
        ours, actual = generate(load(folder, **options), prompt, count)
    assert ours == tokens
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("options", "prompt", "tolerance"),  # in nats. Each device rounds activations in its own way, to 16 bits or to 8
    [
        ({}, PROMPT, 0.03),
        pytest.param({"quant": "int8"}, PROMPT, 0.1, marks=pytest.mark.slow),
        pytest.param({"quant": "nvfp4"}, PROMPT, 0.1, marks=pytest.mark.slow),
        pytest.param({"quant": "fp8", "kv_dtype": "fp8"}, [100, 105, 110, 115, 120], 0.4, marks=pytest.mark.slow),
    ],
)
def test_it_generates_what_the_cpu_does(kernels, target, folder, options, prompt, tolerance):
    check_generation(target, folder, options, prompt, 3, tolerance)


def test_experts_generate_what_the_cpus_do(kernels, target, tmp_path):
    folder = make_llama(tmp_path / "mixtral", MIXTRAL | {"num_hidden_layers": 1})
    check_generation(target, folder, {}, PROMPT, 2, 0.03)


def train(folder):
    """Returns each step's loss, and the total change in the adapter. The examples share a prefix."""
    model, examples = (
        load(folder),
        [[LabelledSequence(array("i", [9] * 5 + PROMPTS[2][:n]), array("i", [6, n + 4]))] for n in (4, 9)],
    )
    examples[1][0].tokens[6] = 77
    every = tuple(projection.name for projection in model.projections)
    command = BeginJob(replace(recipe(optimizer="sgd"), target_modules=every), None, None, 64, None, 1 << 30)
    base = LoadedModel(model, model.projections, TINY["vocab_size"], TINY["hidden_size"])
    trainer = Trainer(base, command, Alone(), adapter := TrainedAdapter(base, command, Alone()))
    before, losses = adapter.factors.parameters.clone(), []
    for step in 1, 2:
        losses.append(trainer.execute(ForwardBackward(list(packing.microbatches(examples, 64)), 1 / 4)).loss)
        trainer.execute(OptimizerStep(step, 0.5))
    return losses, (adapter.factors.parameters - before).cpu()


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (TINY, "auto"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(TINY, "fp16"), (TINY, "tf32"), (MIXTRAL, "auto")]),
    ],
)
def test_it_trains_as_the_cpu_does(kernels, target, tmp_path, config, name):
    folder = make_llama(tmp_path / "shallow", config | {"num_hidden_layers": 1})
    losses, expected = train(folder)
    with device.using(Device.open(target, precision=name)):
        ours, actual = train(folder)
    assert losses[1] < 0.9 * losses[0]
    assert ours == pytest.approx(losses, rel=3e-3)
    assert (actual - expected).norm() < 0.02 * expected.norm()  # a few of bfloat16's roundings


@pytest.mark.slow
def test_it_trains_in_fp8(kernels, target, tmp_path):
    losses, expected = train(folder := make_llama(tmp_path / "shallow", TINY | {"num_hidden_layers": 1}))
    with device.using(Device.open(target, precision="fp8")):
        ours, actual = train(folder)
    assert ours == pytest.approx(losses, rel=0.01)
    assert 0.02 * expected.norm() < (actual - expected).norm() < 2**-3 * expected.norm()  # a few of FP8's roundings
