"""A handle on one worker process. It passes on every message except `DiskWait`."""

import asyncio
import contextlib
import logging
import signal
import socket
import subprocess
from collections.abc import Callable

import msgspec
import psutil

from ltserve.executor import frames
from ltserve.host import accelerators, allocator, children, usage
from ltserve.spec.call import CallResult
from ltserve.spec.hosts import Activity, DiskWait
from ltserve.spec.images import EncodedTile
from ltserve.spec.memory import MemoryReadings, OutOfMemory
from ltserve.spec.step import FatalError, Ready, StepResult, WorkerSpec
from ltserve.spec.training import TrainResult

_ENVIRONMENT = {
    # The kernels bring their own threads.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    **children.SHORT_SPIN_ENV,  # for a tensor model, which uses torch's threads
    **allocator.ENVIRONMENT,
    **accelerators.ENVIRONMENT,
}
_REAP_SECONDS = 30

Answer = Ready | FatalError | StepResult | TrainResult | CallResult | EncodedTile | MemoryReadings | OutOfMemory
_decoder = msgspec.msgpack.Decoder(Answer | DiskWait)

log = logging.getLogger("ltserve")


class Worker:
    """Spawns the process at once, even before there is an event loop: importing torch is most of a server's start."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._socket, child = socket.socketpair()
        store = [spec.place.store_fd] if spec.place.store_fd is not None and spec.place.rank == 0 else []
        draft = [spec.draft.fd] if spec.draft and spec.place.rank == 0 else []
        fds = spec.package.fd, *draft, spec.place.shared_fd, spec.place.rendezvous_fd, *store
        with child:
            self._process = children.spawn("ltserve.worker", spec, stdout=child.fileno(), env=_ENVIRONMENT, fds=fds)
        self._writer: asyncio.StreamWriter | None = None
        self._waits_for_disk = True  # it begins by reading torch and the package

    async def listen(self, on_answer: Callable[[Answer], None]) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        while True:
            message = await frames.read(reader, _decoder)
            if isinstance(message, DiskWait):
                self._waits_for_disk = message.waiting
            else:
                on_answer(message)

    def send(self, frame: bytes) -> None:
        if self._writer and not self._writer.is_closing():  # if it is, `listen` is about to say so
            self._writer.write(frame)

    def activity(self) -> list[Activity]:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            seconds = sum(process.cpu_times()[:2])
            if process.status() == psutil.STATUS_STOPPED:
                return [Activity(seconds, "stopped")]
            if self._waits_for_disk:
                return [Activity(seconds, "disk")]
            return [Activity(seconds, "blocked" if usage.in_disk_sleep(process.pid) else "running")]
        return [Activity()]

    def training_error(self) -> None:
        """A single worker has no unmerged answers: its errors arrive in its `TrainResult`."""

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> int:
        """Kills the process, and returns its exit status."""
        self.kill()
        (self._writer or self._socket).close()
        assert self._process.stdin
        self._process.stdin.close()
        try:
            return self._process.wait(_REAP_SECONDS)
        except subprocess.TimeoutExpired:  # not even SIGKILL interrupts a wait for the disk
            log.warning("Worker process %d was killed, but is still blocked in the kernel", self._process.pid)
            return -signal.SIGKILL
