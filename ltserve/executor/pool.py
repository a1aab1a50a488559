"""Presents all ranks as one worker: each gets every message, and their answers are merged.

The ranks start and end together: after a crash, the supervisor replaces the whole pool.
"""

import contextlib
import os
import signal
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Any, Protocol

from msgspec.structs import replace

from ltserve.executor.worker import Answer, Worker
from ltserve.host.tasks import race
from ltserve.spec.hosts import Activity
from ltserve.spec.images import EncodedTile
from ltserve.spec.memory import MemoryReadings, OutOfMemory
from ltserve.spec.step import FatalError, Ready, StepResult, WorkerSpec
from ltserve.spec.training import TrainResult


class PoolMember(Protocol):
    """A worker, or another host's pool."""

    async def listen(self, on_answer: Callable[[Answer], None]) -> None:
        """Passes on each answer. It ends only by raising `WorkerCrashed`, or what `on_answer` raises."""

    def send(self, frame: bytes) -> None: ...

    def activity(self) -> list[Activity]: ...

    def training_error(self) -> str | None: ...


class WorkerPool:
    def __init__(self, spec: WorkerSpec) -> None:
        """Starts this host's workers at once."""
        ranks = range(*spec.place.local_ranks)
        self._shared, self._rendezvous = _memory_file(), _memory_file()
        fds = {"shared_fd": self._shared.fileno(), "rendezvous_fd": self._rendezvous.fileno()}
        places = (replace(spec.place, rank=rank, **fds) for rank in ranks)
        self._workers = [Worker(replace(spec, place=place)) for place in places]
        self.members: list[PoolMember] = [*self._workers]
        self._unmerged: dict[type, dict[int, deque[Any]]] = defaultdict(lambda: defaultdict(deque))

    async def listen(self, on_answer: Callable[[Answer], None]) -> None:
        await race(*(member.listen(partial(self._collect, i, on_answer)) for i, member in enumerate(self.members)))

    def send(self, frame: bytes) -> None:
        for member in self.members:
            member.send(frame)

    def activity(self) -> list[Activity]:
        return [worker for member in self.members for worker in member.activity()]

    def training_error(self) -> str | None:
        """The error that some ranks reported for a training command that the others never answered."""
        errors = [queue[0].error for queue in self._unmerged[TrainResult].values() if queue]
        return next(filter(None, errors + [member.training_error() for member in self.members]), None)

    def close(self) -> int:
        """Ends this host's workers. Returns the status of one that ended on its own, if one did."""
        with contextlib.suppress(OSError):
            os.pwrite(self._shared.fileno(), b"\1", 0)  # the abort flag
        for worker in self._workers:
            worker.kill()
        statuses = [worker.close() for worker in self._workers]
        self._shared.close()
        self._rendezvous.close()
        return next((status for status in statuses if status != -signal.SIGKILL), statuses[0])

    def _collect(self, member: int, on_answer: Callable[[Answer], None], answer: Answer) -> None:
        if len(self.members) == 1 or isinstance(answer, FatalError | OutOfMemory):
            return on_answer(answer)
        queues = self._unmerged[type(answer)]
        queues[member].append(answer)
        if all(queues[i] for i in range(len(self.members))):
            on_answer(_merge([queues[i].popleft() for i in range(len(self.members))]))
        return None


def _memory_file() -> IO[bytes]:
    """An unnamed in-memory file. It does not count against /dev/shm, and cannot be left behind by a kill."""
    return os.fdopen(os.memfd_create("ltserve"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _merge(parts: Sequence[Any]) -> Answer:
    match parts[0]:
        case StepResult(number=number):
            chunks: Any = next((part.chunks for part in parts if part.chunks), [])
            errors = {i: error for part in parts for i, error in part.errors.items()}
            kernel_seconds, seconds = max(part.kernel_seconds for part in parts), max(part.seconds for part in parts)
            return StepResult(number, chunks, kernel_seconds, errors, seconds, parts[0].drafts)
        case Ready(variant=variant):
            if other := next((part.variant for part in parts if part.variant != variant), None):
                cause = f"the ranks use different kernels ({variant} and {other}), so their results would differ"
                return FatalError(f"{cause}; set LT_CPU_ISA on each host")
            return Ready(variant, runtime=max(part.runtime for part in parts))
        case EncodedTile() as encoded:  # only rank 0 has the tower
            return encoded
        case MemoryReadings():
            return MemoryReadings([reading for part in parts for reading in part.ranks])
        case _:
            return TrainResult.merge(parts)
