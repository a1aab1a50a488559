"""The allocator for a CPU worker's activations and training state. See kernels/cpu/arena.h."""

from collections.abc import Callable
from typing import TypeVar

import torch

from ltserve.host import allocator
from ltserve.profiling.ledger import MemoryTracker
from ltserve.profiling.overheads import MARGIN
from ltserve.spec.memory import Bytes
from ltserve.worker.memory import Region

_ops = torch.ops.ltserve

M = TypeVar("M")
R = TypeVar("R")


class Arena:
    def __init__(self, size: int, step_bytes: int | None, tracker: MemoryTracker) -> None:
        self._region, self._step_bytes, self._tracker = Region([size]), step_bytes, tracker
        self._job: Bytes = {}
        self._refused, self._high_water = False, 0
        _ops.open_arena(self._region.tensors[0])
        allocator.lower_thresholds()
        self.grant(0)

    @property
    def job_bytes(self) -> int:
        return sum(self._job.values())

    def grant(self, size: int) -> None:
        """Gives a job `size` bytes. It cannot use the memory kept for steps, so only the job fails if it takes more."""
        self._granted = size
        self._limit(stepping=not size)
        self.trim()

    def step(self, run: Callable[[M], R], plan: M) -> R:
        if not self._granted:
            return run(plan)
        self._limit(stepping=True)
        _ops.mark_serving_step(True)
        result = run(plan)
        _ops.mark_serving_step(False)
        self._limit(stepping=False)
        return result

    def trim(self) -> None:
        self.held()
        _ops.trim_arena()
        allocator.trim()

    def label(self, job: Bytes) -> None:
        """Records how much of the arena is a job's state, so that it is not reported as activations."""
        self._tally(max(self.job_bytes, sum(job.values())))
        self._job = job
        self._tracker.note(job)

    def held(self) -> Bytes:
        live = min(self._tally(self.job_bytes), resident := self._region.resident([self._high_water]))
        self._tracker.note({"slack": resident - live})
        return self._job | {"activations": max(0, live - self.job_bytes), "slack": resident - live}

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether `error` came from a failed allocation. A graph raises its own errors in place of the allocator's."""
        self._tally(self.job_bytes)
        refused, self._refused = self._refused, False
        return refused or isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError)

    def _limit(self, *, stepping: bool) -> None:
        if self._step_bytes is not None:
            _ops.limit_arena(MARGIN // 2 + self._granted + stepping * self._step_bytes)

    def _tally(self, job_bytes: int) -> int:
        live, peak, refused, self._high_water = _ops.arena_counts()
        self._tracker.note({"activations": max(0, peak - job_bytes)})
        self._refused |= bool(refused)
        return int(live)
