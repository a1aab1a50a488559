"""One job's state in the worker, and its answer to each order."""

import hashlib
import math
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from ltserve.host.files import atomic_write
from ltserve.kernels import device
from ltserve.layers.slots import Slots
from ltserve.package.adapter import AdapterFiles, Factors, Lora, Record
from ltserve.package.lora_config import LoraConfig
from ltserve.profiling.budget import Budget, Job
from ltserve.spec.errors import LtserveError, mib
from ltserve.spec.memory import Bytes
from ltserve.spec.training import Begin, Feed, Outcome, Row, SaveAdapter, SaveState, Update
from ltserve.training import loss, passes
from ltserve.training.base import Base
from ltserve.training.batch import PackedBatch
from ltserve.training.factors import BASE, REFERENCE, TRAINED, TrainedFactors
from ltserve.training.optimizer import Optimizer
from ltserve.training.pack import Pack
from ltserve.training.pipeline import Pipeline, Turns, Weigh


class Trainer:
    def __init__(self, base: Base, order: Begin, turns: Turns) -> None:
        self._base, self._mesh, self._recipe, self._turns = base, base.mesh, order.recipe, turns
        self._start = turns.aside(lambda: self._starting_point(order))
        self._reference = REFERENCE if order.start and order.recipe.method == "dpo" else BASE
        self._factors, self._optimizer = turns.aside(lambda: self._restore(order.state))
        self._start = Lora(self._start.config, self._trained())  # which on a CPU frees the first copy
        self._references: dict[bytes, float] = {}
        self._pipeline = Pipeline(base, turns)
        self.held: Bytes = {**self._factors.held, "optimizer": self._optimizer.held}

        (probe,) = self._batches(Feed([[Row([0] * 8, [7], 0)]], 1), TRAINED)
        ids = probe.pack.ids
        inputs = ids if base.model.first else torch.ones(len(ids), base.carried, device=ids.device)
        # The ranks of a stage must recompute the same blocks.
        sizes = torch.tensor([passes.kept_bytes(base.model, probe, inputs), len(self._factors.slot_gradient)])
        kept, own = map(int, self._mesh.stage.gather(sizes.float()).amax(0))
        job, blocks = Job.of(order, self._start.size), len(base.model.blocks)
        self._memory = order.memory
        model = blocks, kept, base.width, base.vocab_size, device.current().target
        self._budget = Budget(job, self._mesh.layout, self._mesh.rank, own, *model)
        recomputed = self._budget.recomputed(order.memory)
        self.summary = (
            f"Training {self._start.size:,} parameters. The largest pass has {order.tokens} tokens, recomputes "
            f"{recomputed} of {blocks} blocks, and takes {mib(self._budget.activations(recomputed))}"
        )

    def obey(self, order: Feed | Update | SaveState | SaveAdapter) -> Outcome:
        match order:
            case Feed():
                outcome = self._feed(order)
                if not math.isfinite(outcome.loss):
                    raise LtserveError("the loss is NaN or infinite; lower the learning rate")
                return outcome if self._mesh.speaks else Outcome()
            case Update():
                if self._mesh.world.size > 1:
                    self._turns.aside(self._factors.collect)
                norm = self._optimizer.step(order.step, order.learning_rate)
                self._factors.publish()
                return Outcome(gradient_norm=norm)
            case SaveState():
                self._save(lambda: self._save_state(Path(order.path)))
            case SaveAdapter():
                self._save(lambda: self._save_adapter(order))
        return Outcome()

    def _feed(self, order: Feed) -> Outcome:
        if self._recipe.method == "supervised":
            scores = self._run(order, [lambda logprobs: -torch.ones_like(logprobs)] * len(order.packs))
            total = sum(float(each.logprobs.double().sum()) for each in scores)
            return Outcome(loss=-total, right=sum(each.right for each in scores))

        beta, references = self._recipe.beta, self._reference_gaps(order.packs)

        def weigh(rows: list[Row], reference: Tensor, logprobs: Tensor) -> Tensor:
            pull = beta * torch.sigmoid(-beta * (_gaps(logprobs, rows) - reference))
            counts = torch.tensor([len(row.labels) for row in rows])
            return torch.stack([-pull, pull], 1).flatten().float().repeat_interleave(counts)

        weighs: list[Weigh] = [partial(weigh, *pair) for pair in zip(order.packs, references, strict=True)]
        if not (scores := self._run(order, weighs)):
            return Outcome()
        gaps = torch.cat([_gaps(each.logprobs, rows) for each, rows in zip(scores, order.packs, strict=True)])
        margins = beta * (gaps - torch.cat(references))
        return Outcome(loss=float(functional.softplus(-margins).sum()), right=int((gaps > 0).sum()))

    def _run(self, order: Feed, weighs: list[Weigh]) -> list[loss.Scores]:
        batches = self._batches(order, TRAINED)
        if (weight := order.weight) is None:
            return self._pipeline.measure(batches)
        recomputed = self._budget.at(max(len(batch.pack.ids) for batch in batches)).recomputed(self._memory)
        weighs = [partial(lambda weigh, logprobs: weigh(logprobs) * weight, weigh) for weigh in weighs]
        return self._pipeline.learn(batches, weighs, recomputed)

    def _reference_gaps(self, packs: list[list[Row]]) -> list[Tensor]:
        """A pair's bits do not depend on its company, so they are worked out once. Earlier stages keep only keys."""
        keys = [[_key(rows[i : i + 2]) for i in range(0, len(rows), 2)] for rows in packs]
        new = [i for i, some in enumerate(keys) if not self._references.keys() >= set(some)]
        scores = self._pipeline.measure(self._batches(Feed([packs[i] for i in new], None), self._reference))
        for turn, i in enumerate(new):
            gaps = _gaps(scores[turn].logprobs, packs[i]).tolist() if scores else [math.nan] * len(keys[i])
            self._references |= dict(zip(keys[i], gaps, strict=True))
        return [torch.tensor([self._references[key] for key in some], dtype=torch.float64) for some in keys]

    def _batches(self, order: Feed, slot: int) -> list[PackedBatch]:
        dropout, (step, first), factors = (
            0 if order.weight is None else self._recipe.dropout,
            order.place,
            self._factors,
        )
        seeds = (hashlib.sha256(repr((self._recipe.seed, (step, turn))).encode()).digest() for turn in count(first))
        return [
            PackedBatch(
                Pack.of(rows),
                factors.slots,
                slot,
                factors.slot_gradient,
                self._turns.pause,
                dropout,
                int.from_bytes(seed[:8]),
                self._balance(rows) * (order.weight or 0),
            )
            for rows, seed in zip(order.packs, seeds, strict=False)
        ]

    def _balance(self, rows: list[Row]) -> float:
        """The load-balancing loss is the mean over layers, and over packs as the main loss weighs them."""
        units = len(rows) // 2 if self._recipe.method == "dpo" else sum(len(row.labels) for row in rows)
        routers = sum(projection.kind == "router" for projection in self._base.projections)
        return self._recipe.router_aux_loss_coef * units / max(1, routers)

    def _starting_point(self, order: Begin) -> Lora:
        recipe, projections = order.recipe, self._base.projections
        if order.start:
            return AdapterFiles.of(order.start).decode(projections)
        alpha = int(recipe.alpha) if recipe.alpha % 1 == 0 else recipe.alpha  # PEFT declares it an integer
        return Lora.fresh(
            LoraConfig.of(recipe.target_modules, projections, recipe.rank, alpha), projections, recipe.seed
        )

    def _restore(self, path: str | None) -> tuple[TrainedFactors, Optimizer]:
        factors = TrainedFactors(self._base, self._start.factors, with_reference=self._reference == REFERENCE)
        optimizer = Optimizer(factors.parameters, factors.gradient, self._recipe, self._turns.pause)
        if path:
            try:
                with safetensors.safe_open(path, "pt") as saved:
                    for name, tensor in optimizer.state.items():
                        tensor.copy_(saved.get_tensor(name).view_as(tensor))
            except (safetensors.SafetensorError, RuntimeError) as error:
                raise LtserveError(f"cannot resume from {path}: {error}") from None
            factors.publish()
        return factors, optimizer

    def _trained(self) -> dict[str, Factors]:
        return Slots.view(self._factors.parameters, self._start.factors)

    def _save(self, write: Callable[[], None]) -> None:
        """Rank 0 writes, as it shares the front process's host."""
        self._turns.aside(write if self._mesh.rank == 0 else lambda: None)

    def _save_state(self, path: Path) -> None:
        with atomic_write(path) as file:
            file.write(safetensors.torch.save(self._optimizer.state))

    def _save_adapter(self, order: SaveAdapter) -> None:
        config = replace(self._start.config, lora_dropout=self._recipe.dropout)
        lora = Lora(config, self._trained(), msgspec.json.decode(order.record, type=Record))
        AdapterFiles.encode(lora).write(Path(order.folder))


def _key(pair: list[Row]) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode([(row.tokens, row.labels) for row in pair])).digest()


def _gaps(logprobs: Tensor, rows: list[Row]) -> Tensor:
    """How much likelier each pair's first row is than its second."""
    sums = torch.stack([row.sum() for row in logprobs.double().split([len(row.labels) for row in rows])])
    return sums[0::2] - sums[1::2]
