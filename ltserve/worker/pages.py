"""A rank's KV blocks, and the host's pool that evicted ones move to."""

import math

import torch
from torch import Tensor

from ltserve.kernels import device
from ltserve.package.manifest import Rank
from ltserve.spec.step import Move, Paging
from ltserve.worker.memory import Region, region


class Pages:
    def __init__(self, rank: Rank, blocks: int, place: torch.device | None = None) -> None:
        dtypes = [getattr(torch, page.dtype) for page in rank.pages]
        self._sizes = [math.prod(page.shape) * dtype.itemsize for page, dtype in zip(rank.pages, dtypes, strict=True)]
        self._region = region([blocks * size for size in self._sizes], place or device.current().place)
        self._kept = blocks
        self._reach = 0  # no block from here on has been written
        self.tensors = [
            space.view(dtype).view(blocks, *page.shape)
            for space, dtype, page in zip(self._region.tensors, dtypes, rank.pages, strict=True)
        ]

    def use(self, block: int) -> None:
        self._reach = max(self._reach, block + 1)

    def resident(self) -> int:
        return self._region.resident([self._reach * size for size in self._sizes])

    def rearrange(self, paging: Paging, host: "Pages") -> None:
        for move in paging.moves:
            self._copy(move, host)
        if paging.blocks != self._kept and isinstance(self._region, Region):
            self._kept = paging.blocks
            self._region.keep([paging.blocks * size for size in self._sizes])

    def _copy(self, move: Move, host: "Pages") -> None:
        self.use(move.block)
        host.use(move.place)
        for ours, theirs in zip(self.tensors, host.tensors, strict=True):
            if move.to_host:
                theirs[move.place] = ours[move.block]
            else:
                ours[move.block] = theirs[move.place]


def shared_pages(rank: Rank, blocks: int) -> list[Tensor]:
    """For whole sequences in one step. Each layer then reads only what it has just written, so all can share."""
    shared = dict(zip(rank.pages, Pages(rank, blocks).tensors, strict=True))
    return [shared[page] for page in rank.pages]
