"""A handle on one worker process. It knows no tokens."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

import msgspec
import psutil

from ltserve.engine import frames
from ltserve.host import accelerators, allocator, children
from ltserve.spec.call import Returned
from ltserve.spec.memory import OutOfMemory, Readings
from ltserve.spec.step import Ready, Refusal, StepResult, WorkerSpec
from ltserve.spec.training import Outcome

_ENVIRONMENT = {
    # The kernels bring their own threads.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    **children.BRIEF_SPINS,  # for a tensor model, which runs on torch's
    **allocator.ENVIRONMENT,
    **accelerators.ENVIRONMENT,
}
_REAP_SECONDS = 30

Answer = Ready | Refusal | StepResult | Outcome | Returned | Readings | OutOfMemory
_decoder = msgspec.msgpack.Decoder(Answer)


class Worker:
    """Starts at once, even before there is an event loop: its import of torch is most of a server's start."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._socket, theirs = socket.socketpair()
        store = [spec.place.store_fd] if spec.place.store_fd is not None and spec.place.rank == 0 else []
        fds = spec.package_fd, spec.place.shared_fd, spec.place.meeting_fd, *store
        with theirs:
            self._process = children.spawn("ltserve.worker", spec, stdout=theirs.fileno(), env=_ENVIRONMENT, fds=fds)
        self._writer: asyncio.StreamWriter | None = None

    async def listen(self, hear: Callable[[Answer], None]) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        while True:
            hear(await frames.read(reader, _decoder))

    def send(self, frame: bytes) -> None:
        if self._writer and not self._writer.is_closing():  # if it is, `listen` is about to say so
            self._writer.write(frame)

    def cpu_seconds(self) -> list[float]:
        with contextlib.suppress(psutil.Error):
            return [sum(psutil.Process(self._process.pid).cpu_times()[:2])]
        return [0]

    def fault(self) -> None:
        """Its own come as answers."""

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> int:
        """Returns its exit status."""
        self.kill()
        (self._writer or self._socket).close()
        with self._process:
            return self._process.wait(_REAP_SECONDS)
