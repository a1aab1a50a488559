"""One job's state in the worker, and its answer to each order."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
import safetensors.torch
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from ltserve.host.files import atomic_write
from ltserve.layers.slots import Slots
from ltserve.models.language_model import LanguageModel
from ltserve.package.adapter import AdapterFiles, Lora, Record
from ltserve.package.lora_config import LoraConfig
from ltserve.package.manifest import Projection
from ltserve.spec.errors import LtserveError, mib
from ltserve.spec.training import Begin, Feed, Outcome, Row, SaveAdapter, SaveState, Update
from ltserve.training import passes
from ltserve.training.batch import PackedBatch
from ltserve.training.budget import Budget
from ltserve.training.optimizer import Optimizer
from ltserve.training.pack import Pack

T = TypeVar("T")

TRAINED, REFERENCE, BASE = 0, 1, -1  # slots
_COPIES = 8  # of the adapter: the two slots, the start, the gradient, two moments, and room to save them


class Turns(Protocol):
    """How the trainer shares its thread with serving."""

    def pause(self) -> None:
        """Runs the serving steps that are due."""

    def aside(self, work: Callable[[], T]) -> T:
        """Serves while another thread does `work`, which calls no kernel."""


@dataclass(frozen=True)
class Base:
    model: LanguageModel
    projections: Sequence[Projection]
    vocab_size: int
    width: int


class Trainer:
    def __init__(self, base: Base, order: Begin, memory: int, turns: Turns) -> None:
        self._base, self._recipe, self._turns = base, order.recipe, turns
        self._start = turns.aside(lambda: self._starting_point(order))
        fixed = 4 * (_COPIES * self._start.size + 3 * passes.head_rows(base.vocab_size) * base.vocab_size)
        if fixed > memory:
            raise LtserveError(
                f"this adapter and its optimizer need {mib(fixed)}, and training has {mib(memory)}; "
                "lower rank, or raise --train-memory"
            )
        self._reference = REFERENCE if order.start and order.recipe.method == "dpo" else BASE
        self._slots = Slots(base.projections, torch.empty(1 + (self._reference == REFERENCE), self._start.size))
        self._optimizer = turns.aside(lambda: self._restore(order.state))
        self._references: dict[bytes, float] = {}

        probe = self._batch(Pack.of([Row([0] * 8, [7], 0)]), TRAINED, Feed([], 1))
        blocks, kept = len(base.model.blocks), passes.kept_bytes(base.model, probe)
        self._budget = Budget(memory, fixed, blocks, kept, 2 * 4 * base.width, order.recompute)
        recomputed = self._budget.recomputed(order.tokens)
        self.summary = (
            f"Training {self._start.size:,} parameters. The largest pass has {order.tokens} tokens, recomputes "
            f"{recomputed} of {blocks} blocks, and takes {mib(self._budget.activations(order.tokens, recomputed))}"
        )

    def obey(self, order: Feed | Update | SaveState | SaveAdapter) -> Outcome:
        match order:
            case Feed():
                outcome = self._feed(order)
                if not math.isfinite(outcome.loss):
                    raise LtserveError("the loss is NaN or infinite; lower the learning rate")
                return outcome
            case Update():
                return Outcome(gradient_norm=self._optimizer.step(order.step, order.learning_rate))
            case SaveState():
                self._turns.aside(lambda: self._save_state(Path(order.path)))
            case SaveAdapter():
                self._turns.aside(lambda: self._save_adapter(order))
        return Outcome()

    def _feed(self, order: Feed) -> Outcome:
        pack, counts = Pack.of(order.rows), [len(row.labels) for row in order.rows]
        if self._recipe.method == "supervised":
            scores = self._pass(pack, order, lambda logprobs: -torch.ones_like(logprobs))
            return Outcome(loss=-float(scores.logprobs.double().sum()), right=scores.right)

        beta, reference = self._recipe.beta, self._reference_gaps(pack, order.rows, counts)

        def weigh(logprobs: Tensor) -> Tensor:
            pull = beta * torch.sigmoid(-beta * (_gaps(logprobs, counts) - reference))
            return torch.stack([-pull, pull], 1).flatten().float().repeat_interleave(torch.tensor(counts))

        gaps = _gaps(self._pass(pack, order, weigh).logprobs, counts)
        return Outcome(loss=float(functional.softplus(-beta * (gaps - reference)).sum()), right=int((gaps > 0).sum()))

    def _pass(self, pack: Pack, order: Feed, weigh: passes.Weigh) -> passes.Scores:
        model, vocab_size, batch = self._base.model, self._base.vocab_size, self._batch(pack, TRAINED, order)
        if (weight := order.weight) is None:
            return passes.measure(model, batch, vocab_size)
        recomputed = self._budget.recomputed(len(pack.ids))
        return passes.learn(model, batch, vocab_size, lambda logprobs: weigh(logprobs) * weight, recomputed)

    def _reference_gaps(self, pack: Pack, rows: list[Row], counts: list[int]) -> Tensor:
        """A pair's bits do not depend on its company, so they are worked out once."""
        pairs = ([(row.tokens, row.labels) for row in rows[i : i + 2]] for i in range(0, len(rows), 2))
        keys = [hashlib.sha256(msgspec.msgpack.encode(pair)).digest() for pair in pairs]
        if not self._references.keys() >= set(keys):
            batch = self._batch(pack, self._reference, Feed(rows, None))
            gaps = _gaps(passes.measure(self._base.model, batch, self._base.vocab_size).logprobs, counts)
            self._references |= dict(zip(keys, gaps.tolist(), strict=True))
        return torch.tensor([self._references[key] for key in keys], dtype=torch.float64)

    def _batch(self, pack: Pack, slot: int, order: Feed) -> PackedBatch:
        dropout = 0 if order.weight is None else self._recipe.dropout
        seed = int.from_bytes(hashlib.sha256(repr((self._recipe.seed, order.place)).encode()).digest()[:8])
        return PackedBatch(pack, self._slots, slot, self._optimizer.gradient, self._turns.pause, dropout, seed)

    def _starting_point(self, order: Begin) -> Lora:
        recipe, projections = order.recipe, self._base.projections
        if order.start:
            return AdapterFiles.of(order.start).decode(projections)
        alpha = int(recipe.alpha) if recipe.alpha % 1 == 0 else recipe.alpha  # PEFT declares it an integer
        return Lora.fresh(LoraConfig(recipe.target_modules, recipe.rank, alpha), projections, recipe.seed)

    def _restore(self, path: str | None) -> Optimizer:
        for slot in range(len(self._slots.factors)):
            self._slots.load(slot, self._start.factors)
        optimizer = Optimizer(self._slots.factors[TRAINED], self._recipe, self._turns.pause)
        if path:
            try:
                with safetensors.safe_open(path, "pt") as saved:
                    for name, tensor in optimizer.state.items():
                        tensor.copy_(saved.get_tensor(name).view_as(tensor))
            except (safetensors.SafetensorError, RuntimeError) as error:
                raise LtserveError(f"cannot resume from {path}: {error}") from None
        return optimizer

    def _save_state(self, path: Path) -> None:
        with atomic_write(path) as file:
            file.write(safetensors.torch.save(self._optimizer.state))

    def _save_adapter(self, order: SaveAdapter) -> None:
        config = replace(self._start.config, lora_dropout=self._recipe.dropout)
        factors = Slots.view(self._slots.factors[TRAINED], self._start.factors)
        lora = Lora(config, factors, msgspec.json.decode(order.record, type=Record))
        AdapterFiles.encode(lora).write(Path(order.folder))


def _gaps(logprobs: Tensor, counts: list[int]) -> Tensor:
    """How much likelier each pair's first row is than its second."""
    sums = torch.stack([row.sum() for row in logprobs.double().split(counts)])
    return sums[0::2] - sums[1::2]
