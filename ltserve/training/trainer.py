"""One job's state on a rank, and its answer to each order."""

import hashlib
import math
from functools import partial
from pathlib import Path

import msgspec
import torch
from torch import Tensor, distributed

from ltserve.kernels import device
from ltserve.profiling.budget import JobSize, TrainingBudget
from ltserve.spec.errors import LtserveError, mib
from ltserve.spec.training import BeginJob, ForwardBackward, OptimizerStep, Row, SaveResult, SaveState, TrainResult
from ltserve.training import objectives, passes
from ltserve.training.base import LoadedModel
from ltserve.training.batch import PackedBatch
from ltserve.training.objectives import Objective
from ltserve.training.pipeline import Pipeline, ThreadSharing, Weigh
from ltserve.training.trainable import Trainable


class Trainer:
    def __init__(self, base: LoadedModel, order: BeginJob, turns: ThreadSharing, trainable: Trainable) -> None:
        self._base, self._mesh, self._recipe, self.trainable = base, base.mesh, order.recipe, trainable
        self._references: dict[bytes, float] = {}
        self._pipeline = Pipeline(base, turns)

        probe = trainable.batch([Row([0] * 8, [7], 0)], 0, 0)
        ids = probe.pack.ids
        inputs = ids if base.model.first else torch.ones(probe.carried, base.carried, device=ids.device)
        # The ranks of a stage must recompute the same blocks, and so must their copies.
        sizes = torch.tensor([passes.kept_bytes(base.model, probe, inputs), trainable.own])
        if base.grid:
            distributed.all_reduce(sizes, distributed.ReduceOp.MAX, base.grid.data)
        kept, own = map(int, self._mesh.stage.gather(sizes.float()).amax(0))
        job, blocks = JobSize.of(order, trainable.size, base.parallelism), len(base.model.blocks)
        self._memory = order.memory
        model = blocks, kept, base.width, base.vocab_size, device.current().target
        self._budget = TrainingBudget(job, self._mesh.layout, self._mesh.rank, own, *model)
        recomputed = self._budget.recomputed(order.memory)
        self.summary = (
            f"Training {trainable.size:,} parameters. The largest pass has {order.tokens} tokens, recomputes "
            f"{recomputed} of {blocks} blocks, and takes {mib(self._budget.activations(recomputed))}"
        )

    def execute(self, order: ForwardBackward | OptimizerStep | SaveState | SaveResult) -> TrainResult:
        match order:
            case ForwardBackward():
                outcome = self._feed(order)
                if not math.isfinite(outcome.loss):
                    raise LtserveError("the loss is NaN or infinite; lower the learning rate")
                return outcome if self._mesh.reports_loss else TrainResult()
            case OptimizerStep():
                self.trainable.collect()
                return TrainResult(gradient_norm=self.trainable.step(order))
            case SaveState():
                self.trainable.save_state(Path(order.path))
            case SaveResult():
                self.trainable.save(order)
        return TrainResult()

    def _feed(self, order: ForwardBackward) -> TrainResult:
        goals, batches = self._objectives(order.packs), self._batches(order)
        if (weight := order.weight) is None:
            scores = self._pipeline.measure(batches)
        else:
            tokens = order.tokens or max((sum(row.read for row in rows) for rows in order.packs), default=0)
            weighs: list[Weigh] = [-weight if self._recipe.full else partial(_weighed, each, weight) for each in goals]
            scores = self._pipeline.learn(batches, weighs, self._budget.at(tokens).recomputed(self._memory))
        found = [goal.outcome(each) for goal, each in zip(goals, scores, strict=False)]  # only the last stage has any
        return TrainResult(
            loss=sum(each.loss for each in found),
            right=sum(each.right for each in found),
            drift=max((each.drift for each in found), default=0),
        )

    def _objectives(self, packs: list[list[Row]]) -> list[Objective]:
        if rewards := self._recipe.rewards:
            return [objectives.Advantages(rows, rewards.clip) for rows in packs]
        if self._recipe.method == "dpo":
            pairs = zip(packs, self._reference_gaps(packs), strict=True)
            return [objectives.Preferences(rows, gaps, self._recipe.beta) for rows, gaps in pairs]
        return [objectives.Supervised()] * len(packs)

    def _reference_gaps(self, packs: list[list[Row]]) -> list[Tensor]:
        """A pair's bits do not depend on its company, so they are worked out once. Earlier stages keep only keys."""
        if self._base.parallelism.shard == "weights":  # every lane must then run every pass
            self._references.clear()
        keys = [[_key(rows[i : i + 2]) for i in range(0, len(rows), 2)] for rows in packs]
        new = [i for i, some in enumerate(keys) if not (some and self._references.keys() >= set(some))]
        scores = self._pipeline.measure([self.trainable.batch(packs[i], 0, None, reference=True) for i in new])
        for turn, i in enumerate(new):
            gaps = objectives.gaps(scores[turn].logprobs, packs[i]).tolist() if scores else [math.nan] * len(keys[i])
            self._references |= dict(zip(keys[i], gaps, strict=True))
        return [torch.tensor([self._references[key] for key in some], dtype=torch.float64) for some in keys]

    def _batches(self, order: ForwardBackward) -> list[PackedBatch]:
        (step, first), weight = order.place, order.weight

        def seed(turn: int) -> int:
            return int.from_bytes(hashlib.sha256(repr((self._recipe.seed, (step, turn))).encode()).digest()[:8])

        return [
            self.trainable.batch(rows, self._balance(rows) * (weight or 0), None if weight is None else seed(turn))
            for turn, rows in enumerate(order.packs, first)
        ]

    def _balance(self, rows: list[Row]) -> float:
        """The load-balancing loss is the mean over layers, and over packs as the main loss weighs them."""
        units = len(rows) // 2 if self._recipe.method == "dpo" else sum(len(row.labels) for row in rows)
        routers = sum(projection.kind == "router" for projection in self._base.projections)
        return self._recipe.router_aux_loss_coef * units / max(1, routers)


def _weighed(goal: Objective, weight: float, logprobs: Tensor) -> Tensor:
    return goal.slopes(logprobs) * weight


def _key(pair: list[Row]) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode([(row.tokens, row.labels) for row in pair])).digest()
