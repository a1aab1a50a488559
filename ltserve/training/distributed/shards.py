"""The shard of each checkpoint tensor that a rank trains, and which other ranks hold the same one."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from ltserve.layers.weight import weights_of
from ltserve.models.language_model import LanguageModel
from ltserve.package.manifest import WeightPart, WeightSpec
from ltserve.parallel.training_mesh import TrainingMesh
from ltserve.spec.errors import LtserveError
from ltserve.training.base import LoadedModel
from ltserve.training.dense import parts_of
from ltserve.training.distributed.fsdp import spread_experts


@dataclass
class ParameterShard:
    part: WeightPart
    holder: Tensor  # a matrix's FSDP shard, or a vector that may hold other parts too
    within: slice  # this part's range in `holder`
    first: int  # the shard's first row, among the rows of this rank's layer
    copies: ProcessGroup  # the data-parallel ranks that hold the same part, or shards of it
    is_sharded: bool  # over those, in which case FSDP sums its gradient
    replicas: ProcessGroup | None  # the tensor- or pipeline-parallel ranks that hold the same part
    repeats: int  # how many of those compute the whole gradient; 1 if each computes only a term of it
    counts: bool  # this is the first rank with these values, so it counts them in norms and saves them
    moments: list[Tensor] = field(default_factory=list)

    @property
    def values(self) -> Tensor:
        return _local(self.holder)[self.within]

    @property
    def gradient(self) -> Tensor:
        if self.holder.grad is None:
            self.holder.grad = torch.zeros_like(self.holder)
        return _local(self.holder.grad)[self.within]

    @property
    def place(self) -> tuple[slice, ...]:
        """Where the shard lies in the checkpoint's tensor."""
        first = self.first + (self.part.rows or (0,))[0]
        rows = slice(first, first + len(self.values))
        return (rows, slice(*self.part.columns)) if self.part.columns else (rows,)


def shards_of(
    base: LoadedModel, training_mesh: TrainingMesh, holders: dict[WeightPart, list[int]]
) -> list[ParameterShard]:
    """This rank's shards, given the ranks that hold each part. FSDP must have nothing gathered."""
    groups = {
        ranks: training_mesh.group_in_replica(ranks)
        for ranks in sorted(set(map(tuple, holders.values())))
        if len(ranks) > 1
    }
    layout, rank, shards = training_mesh.layout, base.mesh.rank, []
    spread = set(spread_experts(base.model, training_mesh))
    for weight in {weight.spec: weight for weight in weights_of(base.model)}.values():
        parts, matrix = weight.spec.parts, weight.spec.layout == "packed"
        copies = training_mesh.expert_copies if weight in spread else training_mesh.dp_cp_group
        for i, (part, end) in enumerate(zip(parts, accumulate(part.held[0] for part in parts), strict=True)):
            ranks, sharded = holders[part], matrix and bool(training_mesh.parallelism.shard)
            partial = part.rows or part.columns or weight.shared_by_heads or base.sequence_parallel
            rows = part.held[0]
            shards.append(
                ParameterShard(
                    part,
                    holder=parts_of(weight)[i] if matrix else weight.data,
                    within=slice(None) if matrix else slice(end - rows, end),
                    first=min(rows, -(-rows // copies.size()) * copies.rank()) if sharded else 0,
                    copies=copies,
                    is_sharded=sharded,
                    replicas=groups.get(tuple(ranks)),
                    repeats=1 if partial else sum(layout.stage(other) == layout.stage(rank) for other in ranks),
                    counts=rank == ranks[0] and (sharded or copies.rank() == 0),
                )
            )
    return sorted(shards, key=lambda shard: shard.part.name)  # so that all ranks reduce in one order


def holders_of(parts: list[LanguageModel]) -> dict[WeightPart, list[int]]:
    """Maps each weight part to the ranks that hold it, given every rank's part of the model."""
    holders = defaultdict(list)
    for rank, model in enumerate(parts):
        specs: dict[str, WeightSpec] = {}
        for spec in dict.fromkeys(each.spec for each in weights_of(model)):
            for part in spec.parts:
                if specs.setdefault(part.name, spec) != spec:
                    raise LtserveError(f"--full cannot train {part.name}, which two layers hold in different ways")
                holders[part].append(rank)
    return holders


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
