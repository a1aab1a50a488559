"""A GPU's KV pool, which can give part of its memory to a job while its addresses stay as CUDA graphs captured them.

It reserves addresses for each tensor and maps physical chunks into them, with the driver's virtual memory API.
"""

from bisect import bisect_left
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver  # a CUDA build of torch depends on it

from ltserve.profiling.overheads import POOL_CHUNKS
from ltserve.spec.errors import LtserveError


class GpuPool:
    """Byte tensors, all mapped at first so that a shortage shows at start-up. Each one's last `pinned` bytes stay."""

    def __init__(self, sizes: list[int], pinned: int, torch_device: torch.device) -> None:
        self._ranges = [_AddressRange(size, pinned, torch_device) for size in sizes]
        self.use(sizes)
        self.tensors = [each.as_tensor() for each in self._ranges]

    def resident(self, used: list[int] | None = None) -> int:
        return sum(each.resident for each in self._ranges)

    def use(self, sizes: list[int]) -> None:
        """Makes sure that each tensor has memory for its first `sizes` bytes."""
        for each, size in zip(self._ranges, sizes, strict=True):
            try:
                each.grow(size)
            except torch.OutOfMemoryError:  # torch's cache may have spread into what the pool had lent
                torch.cuda.empty_cache()
                each.grow(size)

    def keep(self, sizes: list[int]) -> None:
        """Frees each tensor beyond its first `sizes` bytes. It gets memory again only through `use`."""
        torch.cuda.synchronize()  # a running kernel or copy may still read them
        torch.cuda.empty_cache()  # what a job has left there is the pool's again
        for each, size in zip(self._ranges, sizes, strict=True):
            each.shrink(size)


class _AddressRange:
    def __init__(self, size: int, pinned: int, torch_device: torch.device) -> None:
        self._size, self._device = size, torch_device
        self._properties, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in self._properties.location, self._access.location:
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, torch_device.index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page: int = _checked(driver.cuMemGetAllocationGranularity(self._properties, least))
        self._end: int = -(-size // page) * page
        tail = (size - pinned) // page * page
        self._bounds: list[int] = [*range(0, tail, max(1, tail // POOL_CHUNKS // page) * page), tail]
        self._address, self._mapped = int(_checked(driver.cuMemAddressReserve(self._end, 0, 0, 0))), 0
        self._map(tail, self._end)

    @property
    def resident(self) -> int:
        return self._bounds[self._mapped] + self._end - self._bounds[-1]

    def as_tensor(self) -> torch.Tensor:
        interface = {"shape": (self._size,), "typestr": "|u1", "data": (self._address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self._device)

    def grow(self, size: int) -> None:
        for first, end in pairwise(self._bounds[self._mapped : self._chunks(size) + 1]):
            self._map(first, end)
            self._mapped += 1

    def shrink(self, size: int) -> None:
        for first, end in pairwise(self._bounds[self._chunks(size) : self._mapped + 1]):
            _checked(driver.cuMemUnmap(self._address + first, end - first))
            self._mapped -= 1

    def _chunks(self, size: int) -> int:
        return min(bisect_left(self._bounds, size), len(self._bounds) - 1)

    def _map(self, first: int, end: int) -> None:
        address, size = self._address + first, end - first
        handle = _checked(driver.cuMemCreate(size, self._properties, 0))
        _checked(driver.cuMemMap(address, size, 0, handle, 0))
        _checked(driver.cuMemRelease(handle))  # the mapping now owns the memory, and unmapping frees it
        _checked(driver.cuMemSetAccess(address, size, [self._access], 1))


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("The KV pool could not be mapped.")
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise LtserveError(f"the driver cannot map the KV pool ({result[0].name}); --train-memory does without that")
    return result[-1]
