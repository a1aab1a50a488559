"""The tensors that hold a rank's cache blocks, on the device or in the host's offload pool."""

import torch
from torch import Tensor

from ltserve.kernels import device
from ltserve.spec.state import CacheLayout, StateSpec
from ltserve.spec.step import PagingPlan
from ltserve.worker.memory import lendable_region, region


class Pages:
    def __init__(
        self, layout: CacheLayout, blocks: int, torch_device: torch.device | None = None, *, lends: bool = False
    ) -> None:
        """If it `lends` blocks to a job, a GPU must be able to free them. Its last block, for padding, always stays."""
        stride, torch_device = layout.stride, torch_device or device.current().torch_device
        self._sizes = [stride] * (layout.block_bytes // stride)
        sizes = [blocks * size for size in self._sizes]
        self._region = lendable_region(sizes, stride, torch_device) if lends else region(sizes, torch_device)
        self._kept = self._backed = blocks  # blocks from `_backed` on may have been freed
        self._high_water = 0  # no block from here on has been written
        self._distinct = [space.view(blocks, stride) for space in self._region.tensors]
        self.tensors = []  # one for each layer
        for state, offset in zip(layout.states, layout.offsets, strict=True):
            index, start = divmod(offset, stride)
            self.tensors.append(view_pages(self._distinct[index][:, start:], state))

    def mark_used(self, block: int) -> None:
        self._high_water = max(self._high_water, block + 1)
        if block >= self._backed:
            self._backed = block + 1
            self._region.use([self._backed * size for size in self._sizes])

    def resident(self) -> int:
        return self._region.resident([self._high_water * size for size in self._sizes])

    def apply_paging(self, paging: PagingPlan, host: "Pages") -> None:
        for copy in paging.copies:
            self.mark_used(copy.block)
            host.mark_used(copy.host_block)
            for on_device, on_host in zip(self._distinct, host._distinct, strict=True):
                if copy.to_host:
                    on_host[copy.host_block] = on_device[copy.block]
                else:
                    on_device[copy.block] = on_host[copy.host_block]
        if paging.blocks != self._kept:
            self._kept, self._backed = paging.blocks, min(self._backed, paging.blocks)
            self._region.keep([paging.blocks * size for size in self._sizes])


def view_pages(rows: Tensor, state: StateSpec) -> Tensor:
    """Views the start of each row of bytes as a page, or for a recurrent layer as all the pages that fit."""
    count = rows.shape[1] // state.page_bytes if state.slot_pages else 1
    shape = (count, *state.shape) if state.slot_pages else state.shape
    # Slicing needs a real device, and a GPU graph may be exported without one.
    values = rows.narrow(1, 0, count * state.page_bytes).view(getattr(torch, state.dtype))
    # `view` would give a single block another stride than the graph was compiled for.
    return values.as_strided((len(rows), *shape), (values.stride(0), *torch.empty(shape, device="meta").stride()))


def shared_pages(layout: CacheLayout, blocks: int) -> list[Tensor]:
    """Pages shared by all layers, for whole sequences in one step: a layer then reads only what it has just written."""
    shared = dict(zip(layout.states, Pages(layout, blocks).tensors, strict=True))
    return [shared[state] for state in layout.states]
