"""The worker's trainer, in this process, against PEFT and torch.optim."""

import functools
import json
import random
from array import array
from dataclasses import replace

import msgspec
import pytest
import torch
from torch.nn import functional
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from ltserve.finetuning import packing, recipes
from ltserve.package.adapter import AdapterFiles, TrainingRecord
from ltserve.package.lora_config import LoraConfig
from ltserve.spec.request import Adapter
from ltserve.spec.training import BeginJob, ForwardBackward, OptimizerStep, SaveModel, Settings, input_tokens
from ltserve.text.examples import LabelledSequence
from ltserve.training.adapter import TrainedAdapter
from ltserve.training.base import LoadedModel
from ltserve.training.optimizer import FlatOptimizer
from ltserve.training.trainer import Trainer
from tests.adapters import everything, make_adapter, tensors, with_adapter
from tests.checkpoints import VARIETIES, eager_model, make_checkpoint, random_ids, with_rounded_cache

RECORD = msgspec.json.encode(TrainingRecord("base", "", "", None, None, {}, 1)).decode()
PREFIX = random_ids(45)


class Alone:
    def pause(self):
        pass

    def run_while_serving(self, work):
        return work()


def recipe(method="supervised", aux_loss_weight=0, **settings):
    return recipes.resolve(
        Settings(**settings),
        method,
        0,
        LoraConfig([]),
        examples=1,
        width=64,
        length=2048,
        aux_loss_weight=aux_loss_weight,
    )


def sequence(prompt, labels, seed):
    tokens = prompt + random_ids(labels, seed)
    return LabelledSequence(array("i", tokens), array("i", range(len(prompt), len(tokens))))


# Answers of very different lengths, after prompts that share more than a block, less, and nothing.
EXAMPLES = [
    [sequence(PREFIX[:shared] + random_ids(5, n), n, n + 1)] for shared, n in [(45, 2), (45, 50), (9, 7), (0, 90)]
]
PAIRS = [[sequence(PREFIX + random_ids(4, n), n + side, 9 * n + side) for side in (0, 1)] for n in (3, 8, 5)]


class Setup:
    def __init__(self, folder, model_type):
        self.folder, self.count = folder, 0
        self.base = make_checkpoint(folder / "base", model_type, **VARIETIES[model_type])
        self.start = make_adapter(
            self.base,
            folder / "start",
            rank_pattern={"k_proj": 3},
            use_rslora=True,
            lora_alpha=4,
            **everything(model_type),
        )
        self.model = eager_model(self.base)

    def trainer(self, method="supervised", *, start=None, recompute=False, memory=1 << 30, **settings):
        start = start or self.start
        plain = recipe(method, optimizer="sgd", max_grad_norm=0, **settings)
        order = BeginJob(plain, Adapter(AdapterFiles.read(start).digest, str(start)), None, 2048, recompute, memory)
        base = LoadedModel(self.model, self.model.peft_projections, self.model.head.outputs, self.model.head.inputs)
        return Trainer(base, order, Alone(), TrainedAdapter(base, order, Alone()))

    def saved(self, trainer):
        self.count += 1
        trainer.execute(SaveModel(str(folder := self.folder / str(self.count)), RECORD))
        return folder

    def gradient(self, trainer, batches, weight):
        """A step of SGD at a rate of one subtracts it. Returns the loss too."""
        before = tensors(self.saved(trainer))
        loss = sum(
            trainer.execute(ForwardBackward([rows], weight)).loss
            for batch in batches
            for rows in packing.microbatches(batch, 256, self.model.long_rope_after)
        )
        trainer.execute(OptimizerStep(1, 1))
        return loss * weight, {name: before[name] - after for name, after in tensors(self.saved(trainer)).items()}


@pytest.fixture(scope="module")
def setups(kernels, tmp_path_factory):
    return functools.cache(lambda model_type: Setup(tmp_path_factory.mktemp("trainer"), model_type))


@pytest.fixture(params=["llama", "qwen2", "qwen3"])
def setup(request, setups):
    return setups(request.param)


def summed_logprob(model, sequence):
    ids, labels = torch.tensor(sequence.tokens), torch.tensor(sequence.label_positions)
    return -functional.cross_entropy(model(ids[None]).logits[0, labels - 1], ids[labels], reduction="sum")


def agree_with_autograd(ours, model, loss):
    """PEFT keeps keys and values in float32 where our cache has 11 bits, and that is all the difference."""
    loss.backward()
    assert ours[0] == pytest.approx(loss.item(), rel=1e-3)
    theirs = {
        name.replace(".default", ""): p.grad for name, p in model.named_parameters() if p.grad is not None
    }  # no tower's
    assert ours[1].keys() == theirs.keys()
    for name, gradient in theirs.items():
        assert (ours[1][name] - gradient).norm() < 5e-3 * gradient.norm(), name


@pytest.mark.parametrize(("model_type", "packed"), [*((name, True) for name in VARIETIES), ("llama", False)])
def test_gradients_are_pefts(setups, model_type, packed):
    setup, batches = setups(model_type), [EXAMPLES] if packed else [[example] for example in EXAMPLES]
    model = with_rounded_cache(with_adapter(setup.base, setup.start, is_trainable=True))
    loss = -sum(summed_logprob(model, sequence) for (sequence,) in EXAMPLES) / 149
    agree_with_autograd(setup.gradient(setup.trainer(), batches, 1 / 149), model, loss)


def test_a_router_that_trains_is_pulled_towards_an_even_load(setups):
    setup, ((example,),) = setups("mixtral"), EXAMPLES[3:]
    model = with_rounded_cache(with_adapter(setup.base, setup.start, is_trainable=True))
    ours = setup.gradient(setup.trainer(aux_loss_weight=2), [[[example]]], 1 / 90)
    layers = model(torch.tensor([example.tokens[:-1]]), output_router_logits=True).router_logits
    balancing = 2 * torch.stack([load_balancing_loss_func((logits,), 5, 2) for logits in layers]).mean()
    agree_with_autograd((ours[0] + balancing.item(), ours[1]), model, balancing - summed_logprob(model, example) / 90)


@pytest.mark.parametrize(("model_type", "weight"), [("mixtral", 0.02), ("gpt_oss", 0.001), ("deepseek_v3", 0)])
def test_the_default_weight_of_load_balancing_suits_the_router(setups, model_type, weight):
    setup = setups(model_type)
    config = json.loads((setup.base / "config.json").read_text()) | {"router_aux_loss_coef": 0.02}
    files = {"config.json": json.dumps(config).encode()}
    assert recipes.router_aux_loss_coef(Settings(), setup.model.peft_projections, files) == weight


def test_a_sample_that_outgrew_long_ropes_short_factors_is_scored_as_it_was_drawn(setups):
    setup = setups("phi3")
    model, limit = with_rounded_cache(with_adapter(setup.base, setup.start)), setup.model.long_rope_after
    sample = sequence(random_ids(limit - 3), 7, 1)
    with torch.no_grad():
        ids = torch.tensor([sample.tokens])
        drawn = [model(ids[:, :i]).logits[0, -1].log_softmax(0)[ids[0, i]] for i in sample.label_positions]
    (rows,) = packing.microbatches([[replace(sample, sampled=list(map(float, drawn)))]], 256, limit)
    assert [(len(row.sampled), row.long_rope) for row in rows] == [(4, False), (3, True)]
    for row in rows:
        assert setup.trainer().execute(ForwardBackward([[row]], None)).loss == pytest.approx(
            -sum(row.sampled), rel=1e-3
        )


def test_dpo_is_measured_against_the_adapter_that_it_started_from(setup):
    def gaps(model):
        return torch.stack([summed_logprob(model, better) - summed_logprob(model, worse) for better, worse in PAIRS])

    trainer = setup.trainer("dpo", beta=0.3)
    setup.gradient(trainer, [PAIRS], 1e-3)
    model = with_rounded_cache(with_adapter(setup.base, setup.saved(trainer), is_trainable=True))
    start = with_rounded_cache(with_adapter(setup.base, setup.start))
    loss = -functional.logsigmoid(0.3 * (gaps(model) - gaps(start).detach())).mean()
    assert loss < 0.68
    agree_with_autograd(setup.gradient(trainer, [PAIRS], 1 / 3), model, loss)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_recomputing_changes_no_bit(setup, dropout):
    kept, again = (setup.gradient(setup.trainer(recompute=r, dropout=dropout), [EXAMPLES], 0.01) for r in (False, True))
    torch.testing.assert_close(kept, again, rtol=0, atol=0)


def test_with_dropout_the_gradient_is_still_that_of_the_loss(setup):
    trainer, (rows,) = setup.trainer(dropout=0.3), packing.microbatches(EXAMPLES, 256)
    before = trainer.execute(ForwardBackward([rows], 1)).loss
    assert (
        before
        != trainer.execute(ForwardBackward([rows], None)).loss
        == setup.trainer().execute(ForwardBackward([rows], None)).loss
    )
    norm = trainer.execute(OptimizerStep(1, 2e-6)).gradient_norm
    assert before - trainer.execute(ForwardBackward([rows], 1)).loss == pytest.approx(2e-6 * norm**2, rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_an_examples_loss_is_the_same_in_any_microbatch(setup, seed):
    rng, trainer, stems = random.Random(seed), setup.trainer(), [random_ids(100, i) for i in range(2)]
    prompts = [rng.choice(stems)[: rng.choice([1, 31, 32, 33, 64, 100])] for _ in range(12)]
    examples = [[sequence(prompt, rng.randint(1, 40), rng.randrange(2))] for prompt in prompts]

    def loss(examples):
        return sum(trainer.execute(ForwardBackward([rows], None)).loss for rows in packing.microbatches(examples, 256))

    assert loss(examples) == pytest.approx(sum(loss([example]) for example in examples), rel=1e-12)
    assert max(map(input_tokens, packing.microbatches(examples, 256))) <= packing.most_tokens(examples, 256)


@pytest.mark.parametrize(("name", "theirs"), [("adamw", torch.optim.AdamW), ("sgd", torch.optim.SGD)])
def test_the_optimizers_are_torchs(name, theirs):
    torch.manual_seed(0)
    parameter = torch.nn.Parameter(torch.randn(200_000, dtype=torch.float64))
    settings = recipe(optimizer=name, weight_decay=0.1)
    ours = FlatOptimizer(parameter.detach().float(), torch.zeros(200_000), settings, lambda: None, [(8, 25_000)])
    theirs = theirs([parameter], lr=0.05, weight_decay=0.1)
    for step, size in enumerate([1, 1e-4, 10], 1):
        parameter.grad = ours.gradient.normal_(std=size).double()
        assert ours.step(OptimizerStep(step, 0.05)) == pytest.approx(
            torch.nn.utils.clip_grad_norm_(parameter, 1).item()
        )
        theirs.step()
        torch.testing.assert_close(ours.state["parameters"], parameter.detach().float())
        assert not ours.gradient.any()


def test_muon_is_torchs():
    torch.manual_seed(0)
    shapes, flat = [(8, 50), (8, 30)], torch.randn(640)
    ours = FlatOptimizer(flat, torch.zeros(640), recipe(optimizer="muon", weight_decay=0.1), lambda: None, shapes)
    matrices = [torch.nn.Parameter(each.view(8, -1).clone()) for each in flat.split(400)]
    theirs = torch.optim.Muon(matrices, lr=0.05, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for step in 1, 2, 3:
        for matrix, gradient in zip(matrices, ours.gradient.normal_(std=0.01).split(400), strict=True):
            matrix.grad = gradient.view(8, -1).clone()
        ours.step(OptimizerStep(step, 0.05))
        theirs.step()
        torch.testing.assert_close(flat, torch.cat([matrix.detach().flatten() for matrix in matrices]))


@pytest.mark.parametrize(
    ("schedule", "rates"), [("linear", [2, 4, 6, 4, 2]), ("cosine", [2, 4, 6, 4.5, 1.5]), ("constant", [2, 4, 6, 6, 6])]
)
def test_schedules(schedule, rates):
    settled = recipe(learning_rate=2, learning_rate_multiplier=3, warmup_steps=2, schedule=schedule)
    assert [recipes.learning_rate(settled, step, 5) for step in range(1, 6)] == pytest.approx(rates)
