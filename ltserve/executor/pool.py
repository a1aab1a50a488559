"""One generation of ranks, as if they were one worker. All get every message, and their answers are merged."""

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
from ltserve.spec.memory import MemoryReadings, OutOfMemory
from ltserve.spec.step import FatalError, Ready, StepResult, WorkerSpec
from ltserve.spec.training import TrainResult


class PoolMember(Protocol):
    """A worker, or another host's pool."""

    async def listen(self, hear: Callable[[Answer], None]) -> None:
        """Ends only by raising `Lost`, or what `hear` raises."""

    def send(self, frame: bytes) -> None: ...

    def activity(self) -> list[Activity]: ...

    def fault(self) -> str | None: ...


class WorkerPool:
    """This host's workers start at once."""

    def __init__(self, spec: WorkerSpec) -> None:
        ranks = range(*spec.place.neighbours)
        self._shared, self._meeting = _nameless(), _nameless()
        fds = {"shared_fd": self._shared.fileno(), "rendezvous_fd": self._meeting.fileno()}
        places = (replace(spec.place, rank=rank, **fds) for rank in ranks)
        self._workers = [Worker(replace(spec, place=place)) for place in places]
        self.members: list[PoolMember] = [*self._workers]
        self._unmerged: dict[type, dict[int, deque[Any]]] = defaultdict(lambda: defaultdict(deque))

    async def listen(self, hear: Callable[[Answer], None]) -> None:
        await race(*(member.listen(partial(self._hear, i, hear)) for i, member in enumerate(self.members)))

    def send(self, frame: bytes) -> None:
        for member in self.members:
            member.send(frame)

    def activity(self) -> list[Activity]:
        return [worker for member in self.members for worker in member.activity()]

    def fault(self) -> str | None:
        """What some ranks have said of a training order that others never answered."""
        faults = [queue[0].fault for queue in self._unmerged[TrainResult].values() if queue]
        return next(filter(None, faults + [member.fault() for member in self.members]), None)

    def close(self) -> int:
        """Ends this host's workers. Returns the status of one that ended on its own, if one did."""
        with contextlib.suppress(OSError):
            os.pwrite(self._shared.fileno(), b"\1", 0)  # the abort flag
        for worker in self._workers:
            worker.kill()
        statuses = [worker.close() for worker in self._workers]
        self._shared.close()
        self._meeting.close()
        return next((status for status in statuses if status != -signal.SIGKILL), statuses[0])

    def _hear(self, member: int, hear: Callable[[Answer], None], answer: Answer) -> None:
        if len(self.members) == 1 or isinstance(answer, FatalError | OutOfMemory):
            return hear(answer)
        queues = self._unmerged[type(answer)]
        queues[member].append(answer)
        if all(queues[i] for i in range(len(self.members))):
            hear(_merge([queues[i].popleft() for i in range(len(self.members))]))
        return None


def _nameless() -> IO[bytes]:
    """It takes none of /dev/shm, and no kill can leave it behind."""
    return os.fdopen(os.memfd_create("ltserve"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _merge(parts: Sequence[Any]) -> Answer:
    match parts[0]:
        case StepResult(number=number):
            chunks: Any = next((part.chunks for part in parts if part.chunks), [])
            faults = {i: fault for part in parts for i, fault in part.faults.items()}
            return StepResult(number, chunks, max(part.kernel_seconds for part in parts), faults)
        case Ready(variant=variant):
            if other := next((part.variant for part in parts if part.variant != variant), None):
                return FatalError(
                    f"the ranks must round alike, and run {variant} and {other}; set LT_CPU_ISA on each host"
                )
            return Ready(variant, runtime=max(part.runtime for part in parts))
        case MemoryReadings():
            return MemoryReadings([reading for part in parts for reading in part.ranks])
        case _:
            return TrainResult(
                fault=next((part.fault for part in parts if part.fault), None),
                orphaned=any(part.orphaned for part in parts),
                loss=sum(part.loss for part in parts),
                right=sum(part.right for part in parts),
                gradient_norm=parts[0].gradient_norm,
                note=parts[0].note,
                needs=max(part.needs for part in parts),
                drift=max(part.drift for part in parts),
            )
