"""The trainer: one job's state on one rank, which executes the driver's commands."""

import hashlib
import math
from itertools import zip_longest
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor, distributed

from ltserve.kernels import device
from ltserve.profiling.budget import JobSize, TrainingBudget, is_rearranged
from ltserve.profiling.shape import expert_values, token_bytes
from ltserve.spec.errors import LtserveError, mib
from ltserve.spec.training import (
    BeginJob,
    ForwardBackward,
    OptimizerStep,
    PackedSequence,
    SaveGradient,
    SaveModel,
    SaveState,
    TrainResult,
    input_tokens,
)
from ltserve.training import objectives, passes
from ltserve.training.base import LoadedModel
from ltserve.training.batch import PackedBatch
from ltserve.training.objectives import Objective
from ltserve.training.pipeline import Pipeline, ThreadSharing
from ltserve.training.trainable import Trainable


class Trainer:
    def __init__(self, base: LoadedModel, command: BeginJob, sharing: ThreadSharing, trainable: Trainable) -> None:
        self._base, self._mesh, self._recipe, self.trainable = base, base.mesh, command.recipe, trainable
        self._references: dict[bytes, float] = {}
        self._pipeline = Pipeline(base, sharing, trains_head=command.recipe.full)

        probe = trainable.batch([PackedSequence([0] * 8, [7], 0)], 0, 0)
        ids = probe.packed.ids
        inputs = ids if base.model.first else torch.ones(probe.local_tokens, base.input_width, device=ids.device)
        # The ranks of a stage must recompute the same blocks, and so must their data-parallel copies.
        saved_bytes, spread, copies = passes.saved_bytes_per_token(base.model, probe, inputs), 0, 1
        if base.training_mesh and base.training_mesh.ep_group:  # the probe's tokens all go to the same few ranks
            saved_bytes = max(saved_bytes, token_bytes(base.model.projections))
            spread, copies = expert_values(base.model.projections), base.training_mesh.expert_copies.size()
        sizes = torch.tensor([saved_bytes, trainable.local_size, spread])
        if base.training_mesh:
            distributed.all_reduce(sizes, distributed.ReduceOp.MAX, base.training_mesh.dp_cp_group)
        saved_bytes, local_size, spread = map(int, self._mesh.tp_group.gather(sizes.float()).amax(0))
        job, blocks = JobSize.of(command, trainable.size, base.parallelism), len(base.model.blocks)
        self._memory = command.memory
        rearranged = is_rearranged(self._mesh.layout, base.model.projections)
        model = blocks, saved_bytes, base.width, base.vocab_size, device.current().target
        self._budget = TrainingBudget(
            job, self._mesh.layout, self._mesh.rank, local_size, *model, rearranged, spread, copies
        )
        recomputed = self._budget.recomputed(command.memory)
        self.summary = (
            f"Training {trainable.size:,} parameters. The largest pass has {command.tokens} tokens, recomputes "
            f"{recomputed} of {blocks} blocks, and takes {mib(self._budget.activations(recomputed))}"
        )

    def execute(self, command: ForwardBackward | OptimizerStep | SaveGradient | SaveState | SaveModel) -> TrainResult:
        match command:
            case ForwardBackward():
                result = self._forward_backward(command)
                if not math.isfinite(result.loss):
                    raise LtserveError("the loss is NaN or infinite; lower the learning rate")
                return result if self._mesh.is_output_rank else TrainResult()
            case OptimizerStep():
                if command.gradients:
                    self._sum_gradients(command.gradients)
                else:
                    self.trainable.reduce_gradients()
                return TrainResult(gradient_norm=self.trainable.step(command))
            case SaveGradient():
                (self._gradient,) = self.trainable.reduce_gradients()
                if self._mesh.rank == 0:  # every rank has the whole of an adapter's gradient
                    self._gradient.cpu().numpy().tofile(command.path)
            case SaveState():
                self.trainable.save_state(Path(command.path))
            case SaveModel():
                self.trainable.save(command)
        return TrainResult()

    def _sum_gradients(self, paths: list[str]) -> None:
        """Every engine adds the same files in the same order, so their adapters stay bit-identical."""
        self._gradient.zero_()
        for path in paths:
            self._gradient.add_(torch.from_numpy(np.fromfile(path, np.float32)).to(self._gradient.device))

    def _forward_backward(self, command: ForwardBackward) -> TrainResult:
        losses, batches = self._objectives(command.microbatches), self._batches(command)
        if (weight := command.weight) is None:
            scores = self._pipeline.forward_only(batches)
        else:
            sizes = map(input_tokens, command.microbatches)
            recomputed = self._budget.at(command.tokens or max(sizes, default=0)).recomputed(self._memory)
            scores = self._pipeline.forward_backward(batches, losses, weight, recomputed)
        # Only the last stage has scores.
        return TrainResult.merge([objective.result(scored) for objective, scored in zip(losses, scores, strict=False)])

    def _objectives(self, microbatches: list[list[PackedSequence]]) -> list[Objective]:
        if rewards := self._recipe.rewards:
            batches = [self.trainable.batch(rows, 0, None, reference=True) for rows in microbatches if rewards.kl_coef]
            # Only the last stage gets scores.
            references = [scored.logprobs for scored in self._pipeline.forward_only(batches)] if batches else []
            return [objectives.GrpoLoss(rows, rewards, each) for rows, each in zip_longest(microbatches, references)]
        if self._recipe.method == "dpo":
            pairs = zip(microbatches, self._reference_margins(microbatches), strict=True)
            return [objectives.DpoLoss(rows, margins, self._recipe.beta) for rows, margins in pairs]
        return [objectives.CrossEntropyLoss()] * len(microbatches)

    def _reference_margins(self, microbatches: list[list[PackedSequence]]) -> list[Tensor]:
        """DPO's reference margins. They do not depend on the batch, so each is computed once, on the last stage."""
        if self._base.in_lockstep:
            self._references.clear()
        keys = [[_key(rows[i : i + 2]) for i in range(0, len(rows), 2)] for rows in microbatches]
        new = [i for i, pairs in enumerate(keys) if not (pairs and self._references.keys() >= set(pairs))]
        batches = [self.trainable.batch(microbatches[i], 0, None, reference=True) for i in new]
        self._references |= {key: math.nan for i in new for key in keys[i]}  # only the last stage gets scores
        for i, scored in zip(new, self._pipeline.forward_only(batches), strict=False):
            self._references |= zip(keys[i], objectives.margins(scored.logprobs, microbatches[i]).tolist(), strict=True)
        return [torch.tensor([self._references[key] for key in pairs], dtype=torch.float64) for pairs in keys]

    def _batches(self, command: ForwardBackward) -> list[PackedBatch]:
        (step, first), weight = command.first_microbatch, command.weight

        def seed(index: int) -> int:
            return int.from_bytes(hashlib.sha256(repr((self._recipe.seed, (step, index))).encode()).digest()[:8])

        return [
            self.trainable.batch(
                rows, self._aux_loss_weight(rows) * (weight or 0), None if weight is None else seed(index)
            )
            for index, rows in enumerate(command.microbatches, first)
        ]

    def _aux_loss_weight(self, rows: list[PackedSequence]) -> float:
        """Each router's load-balancing weight: a mean over layers, with microbatches weighed as in the main loss."""
        denominator = len(rows) // 2 if self._recipe.method == "dpo" else sum(len(row.label_positions) for row in rows)
        routers = sum(projection.kind == "router" for projection in self._base.projections)
        return self._recipe.router_aux_loss_coef * denominator / max(1, routers)


def _key(pair: list[PackedSequence]) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode([*map(_identity, pair)])).digest()


def _identity(row: PackedSequence) -> object:
    return row.tokens, row.label_positions, [image.digest for image in row.images]
