"""Measures a training rank's memory: its state, and the peak of its activations."""

import functools

import torch

from ltserve.host import allocator, limits
from ltserve.kernels import device
from ltserve.profiling.ledger import MemoryTracker
from ltserve.spec.memory import Bytes, MemoryReading
from ltserve.worker.memory import Region


@functools.cache
def _arena() -> Region:
    """The allocator's arena. It stays mapped for good, since its tensors outlive any meter."""
    region = Region([limits.memory()])
    torch.ops.ltserve.open_arena(region.tensors[0])
    return region


class RankProfiler:
    """On a CPU, creating a meter makes torch allocate from the arena, which counts the bytes."""

    def __init__(self) -> None:
        self._tracker, self._device = MemoryTracker(), device.current().torch_device
        self._state: Bytes = {}
        self._peak = 0
        if self._device.type == "cpu":
            self._region = _arena()

    def begin(self, state: Bytes) -> None:
        """Starts measuring, and forgets the peak of loading."""
        if self._device.type == "cpu":
            torch.ops.ltserve.trim_arena()
        allocator.trim()
        self._state, self._peak = state, 0
        self._recent_peak()

    def read(self) -> MemoryReading:
        self._peak = max(self._peak, self._recent_peak())
        here = sum(self._state.values())
        held: Bytes = {**self._state, "activations": max(0, self._peak - here)}
        if self._device.type == "cpu":
            held["slack"] = max(0, self._region.resident() - max(here, self._peak))
            return self._tracker.read(held)
        reserved = torch.cuda.max_memory_reserved(self._device)
        held["slack"] = reserved - self._peak
        return MemoryReading(held, held, reserved, reserved, device="cuda")

    def _recent_peak(self) -> int:
        """The peak of allocated bytes since the last call."""
        if self._device.type == "cpu":
            return int(torch.ops.ltserve.arena_counts()[1])
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak
