"""A training rank's torch.distributed groups. From innermost to outermost, ranks are ordered by tp, pp, cp and dp."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from ltserve.kernels import device
from ltserve.kernels.triton import collective
from ltserve.parallel.groups import Gloo, Group, HostStaged, Link, Nccl, SingleRank
from ltserve.parallel.mesh import Mesh, Traffic
from ltserve.spec.layout import DataParallelism, Layout
from ltserve.spec.step import ANSWER_SECONDS

TIMEOUT = timedelta(seconds=ANSWER_SECONDS)
BUCKET = 1 << 22  # elements: enough to amortize a collective's latency


class TrainingMesh:
    def __init__(self, layout: Layout, parallelism: DataParallelism, expert_ranks: int = 1) -> None:
        """Each `expert_ranks` replicas share one copy of the experts."""
        self.layout, self.parallelism, self.rank = layout, parallelism, distributed.get_rank()
        self.dp_cp_rank, part = divmod(self.rank, layout.size)
        self.dp_rank = self.dp_cp_rank // parallelism.cp
        ranks = torch.arange(parallelism.dp_cp_size * layout.size).view(parallelism.dp, parallelism.cp, layout.size)
        self.dp_cp_group = self._group(ranks.flatten(0, 1).T.tolist())  # ranks with the same shard of the model
        self.cp_group = self._group(ranks.mT.flatten(0, 1).tolist())  # context parallelism: same shard and examples
        self.tp_group = self._group(ranks.view(-1, layout.tp).tolist())
        self.alone = self._group(ranks.view(-1, 1).tolist())
        self.ep_group, self.expert_copies = None, self.dp_cp_group  # the second: ranks with the same experts
        if expert_ranks > 1:
            sharing = ranks.view(-1, expert_ranks, layout.size)
            self.ep_group = self._group(sharing.mT.flatten(0, 1).tolist())
            self.expert_copies = self._group(sharing.flatten(1).T.tolist())
        self.mesh = self._mesh(part) if layout.size > 1 else Mesh()

    @property
    def reports_loss(self) -> bool:
        """Whether this process reports the loss of its data-parallel rank."""
        return self.mesh.is_output_rank and self.dp_cp_rank % self.parallelism.cp == 0

    def group_in_replica(self, parts: Sequence[int]) -> ProcessGroup | None:
        """Creates a group of those ranks within each replica. All ranks must make the same calls, members or not."""
        size = self.layout.size
        firsts = range(0, self.parallelism.dp_cp_size * size, size)
        return self._new_groups([[first + part for part in parts] for first in firsts])

    def _group(self, members: Iterable[list[int]]) -> ProcessGroup:
        ours = self._new_groups(members)
        assert ours
        return ours

    def _new_groups(self, members: Iterable[list[int]]) -> ProcessGroup | None:
        groups = [(self.rank in ranks, distributed.new_group(ranks, TIMEOUT)) for ranks in members]
        return next((group for ours, group in groups if ours), None)

    def _mesh(self, part: int) -> Mesh:
        layout, ours = self.layout, device.current()

        def link(group: ProcessGroup | None) -> Link:
            return HostStaged(Gloo(group), ours.torch_device) if ours.gpu else Gloo(group)

        tp_group: Group = SingleRank()
        if layout.tp > 1 and ours.gpu:
            tp_group = Nccl(Gloo(self.tp_group), ours.torch_device, self.tp_group) if ours.cuda else link(self.tp_group)
            collective.sum_over_ranks = tp_group.sum
        elif layout.tp > 1:
            (tp_group := Gloo(self.tp_group)).register_for_graphs()
        incoming: dict[Traffic, Link] = {}
        outgoing: dict[Traffic, Link] = {}
        for earlier in range(layout.size - layout.tp):
            forward, backward = (self.group_in_replica((earlier, earlier + layout.tp)) for _ in range(2))
            if part == earlier:
                outgoing["forward"], incoming["backward"] = link(forward), link(backward)
            elif forward:
                incoming["forward"], outgoing["backward"] = link(forward), link(backward)
        return Mesh(layout, part, tp_group, link(self.group_in_replica(range(layout.size))), incoming, outgoing)


def all_reduce_sum(tensor: Tensor, group: ProcessGroup | None = None) -> Tensor:
    """Sums `tensor` over the group, in place."""
    if distributed.get_world_size(group) > 1:
        distributed.all_reduce(tensor, group=group)
    return tensor


def in_buckets(tensors: Iterable[Tensor], change: Callable[[Tensor], object]) -> None:
    """Applies the in-place `change` to a few flattened buckets instead of to many small tensors."""
    buckets: list[list[Tensor]] = []
    for tensor in tensors:
        if not buckets or buckets[-1][0].device != tensor.device or sum(map(Tensor.numel, buckets[-1])) > BUCKET:
            buckets.append([])
        buckets[-1].append(tensor)
    for bucket in buckets:
        change(flat := torch.cat([tensor.flatten() for tensor in bucket]))
        for tensor, piece in zip(bucket, flat.split(list(map(Tensor.numel, bucket))), strict=True):
            tensor.copy_(piece.view_as(tensor))
