"""The front process's handle on one worker process. It knows no tokens."""

import asyncio
import contextlib
import socket
import time

import msgspec
import psutil

from ltserve.host import allocator, children
from ltserve.spec.step import FRAME_HEADER, Ready, Refusal, StepPlan, StepResult, WorkerSpec, frame
from ltserve.spec.training import Order, Outcome

_ENVIRONMENT = {
    # The kernels bring their own threads.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    **allocator.ENVIRONMENT,
}
_REAP_SECONDS = 30

Answer = Ready | Refusal | StepResult | Outcome
_decoder = msgspec.msgpack.Decoder(Answer)


class WorkerLost(Exception):
    pass


class Worker:
    """Starts at once, even before there is an event loop: its import of torch is most of a server's start."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = children.spawn(
                "ltserve.worker", spec, stdout=theirs.fileno(), env=_ENVIRONMENT, fds=[spec.package_fd]
            )
        self.started = time.monotonic()
        self._writer: asyncio.StreamWriter | None = None

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)

    def send(self, message: StepPlan | Order) -> None:
        if self._writer and not self._writer.is_closing():  # if it is, `receive` is about to say so
            self._writer.write(frame(message))

    async def receive(self) -> Answer:
        try:
            (size,) = FRAME_HEADER.unpack(await self._reader.readexactly(FRAME_HEADER.size))
            message: Answer = _decoder.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError, msgspec.DecodeError) as error:
            raise WorkerLost from error
        return message

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return float(sum(psutil.Process(self._process.pid).cpu_times()[:2]))
        return 0

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> int:
        """Returns its exit status."""
        self.kill()
        (self._writer or self._socket).close()
        with self._process:
            return self._process.wait(_REAP_SECONDS)
