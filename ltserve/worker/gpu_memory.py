"""A GPU worker's memory, as torch's allocator and the driver count it."""

from collections.abc import Callable
from typing import TypeVar

import torch

from ltserve.profiling import gpus
from ltserve.profiling.ledger import MemoryTracker
from ltserve.spec.memory import Bytes, MemoryReading

M = TypeVar("M")
R = TypeVar("R")


class GpuMemoryTracker(MemoryTracker):
    """Counts the CUDA context and cuBLAS as runtime. What kernels, CUDA graphs and NCCL take later is unaccounted."""

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__()
        card = torch.cuda.get_device_properties(torch_device)
        self._device, self._uuid, self._peak = torch_device, f"GPU-{card.uuid}", 0
        torch.cuda.current_blas_handle()
        self.runtime = self._system() - torch.cuda.memory_reserved(torch_device)

    def read(self, held: Bytes) -> MemoryReading:
        held = held | {"runtime": self.runtime, "offloaded": 0}  # offloaded data is on the host
        self.note(held)
        self._peak = max(self._peak, system := self._system())
        return MemoryReading(held, dict(self._peaks), system, self._peak, device=str(self._device))

    def _system(self) -> int:
        """This process's GPU memory. If the driver does not report it, other processes' memory is counted too."""
        free, total = torch.cuda.mem_get_info(self._device)
        return gpus.used_by_process(self._uuid) or total - free


class GpuArena:
    """The GPU's counterpart of `Arena`. All that torch allocates beyond `fixed` bytes belongs to a step or a job."""

    def __init__(self, fixed: int, limit: int | None, pool: int, tracker: MemoryTracker) -> None:
        """`pool` is the size of a KV pool that lends its memory. `limit` covers it, but torch does not count it."""
        self._fixed, self._limit, self._pool, self._tracker = fixed, limit, pool, tracker
        self._job: Bytes = {}
        self.grant(0)

    @property
    def job_bytes(self) -> int:
        return sum(self._job.values())

    def grant(self, size: int) -> None:
        if self._limit:
            allowed = self._limit - max(0, self._pool - size)
            torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / torch.cuda.mem_get_info()[1]))
        self.trim()

    def step(self, run: Callable[[M], R], plan: M) -> R:
        return run(plan)

    def trim(self) -> None:
        self.held()
        torch.cuda.empty_cache()

    def label(self, job: Bytes) -> None:
        self._job = job if sum(job.values()) > self.job_bytes else self._job
        self.held()
        self._job = job

    def held(self) -> Bytes:
        live, known = torch.cuda.memory_allocated(), self._fixed + self.job_bytes
        self._tracker.note({"activations": max(0, torch.cuda.max_memory_allocated() - known)})
        torch.cuda.reset_peak_memory_stats()
        return self._job | {"activations": max(0, live - known), "slack": torch.cuda.memory_reserved() - live}

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether an allocation has failed. A graph hides the allocator's error, so this reads its counter."""
        refused: bool = torch.cuda.memory_stats()["num_ooms"] > 0
        torch.cuda.reset_accumulated_memory_stats()
        return refused or any(isinstance(each, torch.OutOfMemoryError) for each in (error, error.__cause__))
