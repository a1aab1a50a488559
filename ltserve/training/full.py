"""Full fine-tuning: the sharded weights, their optimizer state and their files."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Set
from functools import partial
from itertools import groupby
from pathlib import Path

import safetensors
import torch
from torch import Tensor, distributed

from ltserve.models import saving
from ltserve.package.manifest import WeightPart
from ltserve.parallel import wire
from ltserve.parallel.training_mesh import all_reduce_sum, in_buckets
from ltserve.profiling.budget import full_state
from ltserve.spec.errors import LtserveError
from ltserve.spec.memory import Purpose
from ltserve.spec.training import BeginJob, OptimizerStep, PackedSequence, SaveModel
from ltserve.training.base import LoadedModel
from ltserve.training.dense import DenseBatch
from ltserve.training.distributed.fsdp import FsdpModel
from ltserve.training.distributed.muon import ShardedMuon
from ltserve.training.distributed.shards import ParameterShard, shards_of
from ltserve.training.optimizer import clipping_for, moments_of, update


class TrainedWeights:
    def __init__(
        self,
        base: LoadedModel,
        command: BeginJob,
        fsdp: FsdpModel,
        holders: dict[WeightPart, list[int]],
        hidden: Set[str],
    ) -> None:
        """`hidden` names the matrices of the blocks, which are all that Muon steps."""
        assert base.training_mesh
        self._base, self._training_mesh, self._recipe, self._fsdp = base, base.training_mesh, command.recipe, fsdp
        self._shards = shards_of(base, base.training_mesh, holders)
        self._shapes = {part.name: part.shape for part in sorted(holders, key=lambda part: part.name)}
        self._by_muon = hidden if command.recipe.optimizer == "muon" else frozenset()
        for shard in self._shards:
            shard.moments = [torch.zeros_like(shard.values) for _ in self._kinds(shard.part.name)[1:]]
        matrices = [shard for shard in self._shards if shard.part.name in self._by_muon]
        self._muon = ShardedMuon(matrices, {name: self._shapes[name] for name in hidden}) if self._by_muon else None
        self.size = sum(map(math.prod, self._shapes.values()))
        self.local_size = sum(math.prod(shard.part.held) for shard in self._shards)
        memory: Counter[Purpose] = Counter()
        for shard in self._shards:
            stage = base.parallelism.shard if shard.copies is self._training_mesh.dp_cp_group else None
            memory.update(full_state(4 * math.prod(shard.part.held), shard.values.nbytes, len(shard.moments), stage))
        self.memory = dict(memory)
        if command.state:
            self._restore(command.state)

    def batch(
        self, rows: list[PackedSequence], aux_loss_weight: float, seed: int | None, *, reference: bool = False
    ) -> DenseBatch:
        return DenseBatch(self._base, rows, lambda: None, aux_loss_weight)

    def reduce_gradients(self) -> list[Tensor]:
        self._fsdp.reduce_gradients()
        mesh = self._training_mesh
        for copies in dict.fromkeys([mesh.dp_cp_group, mesh.expert_copies]):
            unsummed = (shard.gradient for shard in self._shards if shard.copies is copies and not shard.is_sharded)
            if copies.size() > 1:
                in_buckets(unsummed, partial(wire.all_reduce, group=copies, wire=mesh.parallelism.wire))
        # By group, or a tensor that only some of a group's ranks share would split their buckets and not the others'.
        replicated = [shard for shard in self._shards if shard.replicas]
        replicated.sort(key=lambda shard: distributed.get_process_group_ranks(shard.replicas))
        for group, shards in groupby(replicated, lambda shard: shard.replicas):
            in_buckets((shard.gradient.div_(shard.repeats) for shard in shards), partial(all_reduce_sum, group=group))
        return [shard.gradient for shard in self._shards]

    def step(self, command: OptimizerStep) -> float:
        squares = sum(float(shard.gradient.norm(dim=-1).double().square().sum()) for shard in self._counted())
        norm = math.sqrt(all_reduce_sum(torch.tensor(squares, dtype=torch.float64)))
        clipping = clipping_for(norm, self._recipe, command.step)
        for shard in self._shards:
            if shard.values.numel() and shard.part.name not in self._by_muon:
                decay = self._recipe.weight_decay if shard.values.ndim > 1 else 0  # norms and biases do not decay
                update(shard.values, shard.gradient, shard.moments, command, clipping, decay)
        if self._muon:
            self._muon.step(clipping, command.learning_rate, self._recipe.weight_decay)
        for shard in self._shards:
            shard.holder.grad = None
        self.publish()
        return norm

    def state(self) -> list[Tensor]:
        return [tensor for shard in self._shards for tensor in (shard.values, *shard.moments)]

    def publish(self) -> None:
        self._fsdp.reshard()

    def save_state(self, path: Path) -> None:
        saved = [(name, i, kind) for name in self._shapes for i, kind in enumerate(self._kinds(name))]
        shapes = {f"{kind}/{name}": self._shapes[name] for name, _, kind in saved}
        assemblers = {i: self._assembler(i) for i in {i for _, i, _ in saved}}
        tensors = (assemblers[i](name) for name, i, _ in saved)
        if self._training_mesh.rank == 0:
            saving.write_floats(path, shapes, tensors)
        for _ in tensors:  # the other ranks only take part in the reductions
            pass

    def save(self, command: SaveModel) -> None:
        result, whole = saving.CheckpointWriter(self._base.model.checkpoint, self._shapes.keys()), self._assembler(0)
        if self._training_mesh.rank == 0:
            result.write(Path(command.folder), whole, command.record)
        else:
            for name in result.order:
                whole(name)

    def _kinds(self, name: str) -> tuple[str, ...]:
        """What is saved of a tensor. Muon keeps only the first moment."""
        return ("parameters", *moments_of(self._recipe))[: 2 if name in self._by_muon else None]

    def _counted(self) -> Iterator[ParameterShard]:
        return (shard for shard in self._shards if shard.counts)

    def _assembler(self, kind: int) -> Callable[[str], Tensor]:
        """Returns a function that assembles a whole tensor on rank 0. All ranks must call it in the same order."""
        by_name = {name: list(shards) for name, shards in groupby(self._counted(), lambda shard: shard.part.name)}

        def whole(name: str) -> Tensor:
            tensor = torch.zeros(self._shapes[name])
            for shard in by_name.get(name, ()):
                tensor[shard.place] = (shard.values, *shard.moments)[kind]
            distributed.reduce(tensor, 0)
            return tensor

        return whole

    def _restore(self, path: str) -> None:
        try:
            with safetensors.safe_open(path, "pt") as saved:
                for shard in self._shards:
                    for kind, tensor in zip(self._kinds(shard.part.name), (shard.values, *shard.moments), strict=True):
                        whole = saved.get_tensor(f"{kind}/{shard.part.name}")  # mapped, so only this shard is read
                        tensor.copy_(whole.view(shard.part.shape)[shard.place])
        except (safetensors.SafetensorError, RuntimeError, OSError) as error:
            raise LtserveError(f"cannot resume from {path}, which every host must be able to read: {error}") from None
