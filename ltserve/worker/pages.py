"""A rank's KV blocks, and the host's pool that evicted ones move to."""

import torch
from torch import Tensor

from ltserve.kernels import device
from ltserve.package.manifest import Rank
from ltserve.spec.step import BlockCopy, PagingPlan
from ltserve.worker.memory import Region, region


class Pages:
    def __init__(self, rank: Rank, blocks: int, place: torch.device | None = None) -> None:
        specs = rank.cache.tensors
        self._sizes = [spec.page_bytes for spec in specs]
        self._region = region([blocks * size for size in self._sizes], place or device.current().place)
        self._kept = blocks
        self._reach = 0  # no block from here on has been written
        self._distinct = [
            space.view(getattr(torch, spec.dtype)).view(blocks, *spec.shape)
            for space, spec in zip(self._region.tensors, specs, strict=True)
        ]
        self.tensors = [self._distinct[i] for i in rank.cache.tensor_of_layer]  # one for each layer

    def use(self, block: int) -> None:
        self._reach = max(self._reach, block + 1)

    def resident(self) -> int:
        return self._region.resident([self._reach * size for size in self._sizes])

    def rearrange(self, paging: PagingPlan, host: "Pages") -> None:
        for move in paging.moves:
            self._copy(move, host)
        if paging.blocks != self._kept and isinstance(self._region, Region):
            self._kept = paging.blocks
            self._region.keep([paging.blocks * size for size in self._sizes])

    def _copy(self, move: BlockCopy, host: "Pages") -> None:
        self.use(move.block)
        host.use(move.place)
        for ours, theirs in zip(self._distinct, host._distinct, strict=True):
            if move.to_host:
                theirs[move.place] = ours[move.block]
            else:
                ours[move.block] = theirs[move.place]


def shared_pages(rank: Rank, blocks: int) -> list[Tensor]:
    """For whole sequences in one step. Each layer then reads only what it has just written, so all can share."""
    shared = dict(zip(rank.cache.states, Pages(rank, blocks).tensors, strict=True))
    return [shared[state] for state in rank.cache.states]
