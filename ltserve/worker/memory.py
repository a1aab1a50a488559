import contextlib
import itertools
import mmap
from typing import TYPE_CHECKING

import torch

from ltserve.host import usage

if TYPE_CHECKING:
    from ltserve.worker.gpu_pool import GpuPool

_ALIGNMENT = 64


def region(sizes: list[int], torch_device: torch.device) -> "Region | GpuRegion":
    return Region(sizes) if torch_device.type == "cpu" else GpuRegion(sizes, torch_device)


def lendable_region(sizes: list[int], pinned: int, torch_device: torch.device) -> "Region | GpuPool":
    if torch_device.type == "cpu":
        return Region(sizes)
    from ltserve.worker import gpu_pool  # only a CUDA build of torch has what it imports

    return gpu_pool.GpuPool(sizes, pinned, torch_device)


class GpuRegion:
    """Byte tensors on a GPU, allocated at once and never freed."""

    def __init__(self, sizes: list[int], torch_device: torch.device) -> None:
        self.tensors = [torch.empty(size, dtype=torch.uint8, device=torch_device) for size in sizes]

    def resident(self, used: list[int] | None = None) -> int:
        return sum(map(len, self.tensors))

    def use(self, sizes: list[int]) -> None:
        """Does nothing, and nor does `keep`."""

    keep = use


class Region:
    """Byte tensors, one after another in one mapping that takes memory only as it is touched.

    It asks for huge pages: a decode step reads all of it once, and would otherwise miss the TLB every 4 KiB.
    """

    def __init__(self, sizes: list[int]) -> None:
        *self._offsets, total = itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0)
        self._map = mmap.mmap(-1, max(1, total), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._whole = torch.frombuffer(self._map, dtype=torch.uint8)
        self._advise("MADV_HUGEPAGE", 0, len(self._map))
        self.tensors = [self._whole[offset : offset + size] for offset, size in zip(self._offsets, sizes, strict=True)]

    def resident(self, used: list[int] | None = None) -> int:
        """Returns the resident bytes. `used` has each tensor's high-water mark, which saves scanning the rest."""
        page, base, total, done = usage.page_size(), self._whole.data_ptr(), 0, 0
        for offset, size in zip(self._offsets, used or map(len, self.tensors), strict=True):
            first = max(done, (base + offset) // page * page - base)
            done = min(len(self._map), -(-(base + offset + size) // page) * page - base)
            total += usage.resident(base + first, done - first) if first < done else 0
        return total

    def use(self, sizes: list[int]) -> None:
        """Does nothing, since touching a page is enough."""

    def keep(self, sizes: list[int]) -> None:
        """Frees each tensor beyond its first `sizes` bytes, and disables huge pages there, which would refill it."""
        self._advise("MADV_HUGEPAGE", 0, len(self._map))
        for offset, size, tensor in zip(self._offsets, sizes, self.tensors, strict=True):
            first, end = -(-(offset + size) // mmap.PAGESIZE), (offset + len(tensor)) // mmap.PAGESIZE
            if first < end:
                self._advise("MADV_NOHUGEPAGE", first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE)
                self._map.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (end - first) * mmap.PAGESIZE)

    def _advise(self, advice: str, start: int, length: int) -> None:
        with contextlib.suppress(AttributeError, OSError):  # the system may have no huge pages
            self._map.madvise(getattr(mmap, advice), start, length)
