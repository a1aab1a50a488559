"""Training a LoRA adapter: its starting point, its optimizer state and its files."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import safetensors.torch
from msgspec.structs import replace
from torch import Tensor

from ltserve.host.files import write_file
from ltserve.layers.slots import LoraSlots, shard_factors, size_of
from ltserve.package.adapter import AdapterFiles, Factors, Lora, TrainingRecord
from ltserve.package.lora_config import LoraConfig
from ltserve.parallel import wire
from ltserve.parallel.training_mesh import BUCKET, all_reduce_sum
from ltserve.spec.errors import LtserveError
from ltserve.spec.memory import Bytes
from ltserve.spec.training import BeginJob, OptimizerStep, PackedSequence, SaveModel
from ltserve.training.adapted import LoraBatch
from ltserve.training.base import LoadedModel
from ltserve.training.factors import BASE, REFERENCE, TRAINED, TrainedFactors
from ltserve.training.optimizer import FlatOptimizer
from ltserve.training.pipeline import ThreadSharing


class TrainedAdapter:
    def __init__(
        self, base: LoadedModel, command: BeginJob, sharing: ThreadSharing, lent: LoraSlots | None = None
    ) -> None:
        self._base, self._recipe, self._sharing = base, command.recipe, sharing
        self._start = sharing.run_while_serving(lambda: self._starting_point(command))
        self.size = self._start.size
        self.local_size = size_of(shard_factors(base.model.projections, self._start.factors))
        self._reference = REFERENCE if command.start and command.recipe.has_reference else BASE
        self._sharded = base.training_mesh if base.parallelism.shard else None
        self.factors, self._optimizer = sharing.run_while_serving(lambda: self._restore(command.state, lent))
        self._start = Lora(self._start.config, self._trained())  # on a CPU this frees the first copy
        self.memory: Bytes = {**self.factors.memory, "optimizer": self._optimizer.state_bytes}

    def batch(
        self, rows: list[PackedSequence], aux_loss_weight: float, seed: int | None, *, reference: bool = False
    ) -> LoraBatch:
        slot, dropout = self._reference if reference else TRAINED, 0 if seed is None else self._recipe.dropout
        return LoraBatch(self._base, rows, self._sharing.pause, aux_loss_weight, self.factors, slot, dropout, seed or 0)

    def reduce_gradients(self) -> list[Tensor]:
        if self._base.mesh.world.size > 1:
            self._sharing.run_while_serving(self.factors.reduce_gradients)
        else:
            self.factors.reduce_gradients()
        if training_mesh := self._base.training_mesh:
            for piece in self.factors.gradient.split(BUCKET):
                wire.all_reduce(piece, training_mesh.dp_cp_group, training_mesh.parallelism.wire)
        return [self.factors.gradient]

    def step(self, command: OptimizerStep) -> float:
        norm = self._optimizer.step(command)
        self.publish()
        return norm

    def state(self) -> list[Tensor]:
        return list(self._optimizer.state.values())

    def publish(self) -> None:
        if self._sharded:
            self.factors.parameters.copy_(self._gather(self.factors.parameters[self._optimizer.shard]))
        self.factors.publish()

    def save_state(self, path: Path) -> None:
        state = {name: self._gather(tensor) for name, tensor in self._optimizer.state.items()}
        self._write(lambda: write_file(path, safetensors.torch.save(state)))

    def save(self, command: SaveModel) -> None:
        config = replace(self._start.config, lora_dropout=self._recipe.dropout)
        record = msgspec.json.decode(command.record, type=TrainingRecord)
        self._write(lambda: AdapterFiles.encode(Lora(config, self._trained(), record)).write(Path(command.folder)))

    def _starting_point(self, command: BeginJob) -> Lora:
        recipe, projections = command.recipe, self._base.projections
        if command.start:
            return AdapterFiles.of(command.start).decode(projections)
        alpha = int(recipe.alpha) if recipe.alpha % 1 == 0 else recipe.alpha  # PEFT declares it an integer
        config = LoraConfig.of(recipe.target_modules, projections, recipe.rank, alpha)
        return Lora.fresh(config, projections, recipe.seed)

    def _restore(self, path: str | None, lent: LoraSlots | None) -> tuple[TrainedFactors, FlatOptimizer]:
        factors = TrainedFactors(self._base, self._start.factors, lent, with_reference=self._reference == REFERENCE)
        share = (self._sharded.dp_cp_rank, self._base.parallelism.dp_cp_size) if self._sharded else (0, 1)
        shapes = [*LoraSlots.matrix_shapes(self._start.factors)]
        optimizer = FlatOptimizer(
            factors.parameters, factors.gradient, self._recipe, self._sharing.pause, shapes, share
        )
        if path:
            try:
                with safetensors.safe_open(path, "pt") as saved:
                    factors.parameters.copy_(saved.get_tensor("parameters").view(self.size))
                    for name, tensor in optimizer.state.items():
                        tensor.copy_(saved.get_tensor(name).view(self.size)[optimizer.shard])
            except (safetensors.SafetensorError, RuntimeError) as error:
                raise LtserveError(f"cannot resume from {path}: {error}") from None
            factors.publish()
        return factors, optimizer

    def _trained(self) -> dict[str, Factors]:
        return LoraSlots.view(self.factors.parameters, self._start.factors)

    def _gather(self, shard: Tensor) -> Tensor:
        if not self._sharded:
            return shard
        whole = shard.new_zeros(self.size)
        whole[self._optimizer.shard] = shard
        return all_reduce_sum(whole, self._sharded.dp_cp_group)

    def _write(self, write: Callable[[], None]) -> None:
        """Only rank 0 writes, since it shares the front process's host."""
        self._sharing.run_while_serving(
            write if (self._base.training_mesh or self._base.mesh).rank == 0 else lambda: None
        )
