"""Tells the supervisor when a worker may be waiting for the disk, so that it is not mistaken for a frozen one."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from ltserve.spec.hosts import DiskWait
from ltserve.spec.step import frame


class DiskWaits:
    """Announces work that reads or writes files. Only the main thread may use it, as that one owns the socket."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._depth = 0  # a step may load an adapter while a job is being saved

    def loaded(self) -> None:
        """End the wait that every worker starts in."""
        self._announce()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._depth += 1
        self._announce()
        try:
            yield
        finally:
            self._depth -= 1
            self._announce()

    def _announce(self) -> None:
        self._connection.sendall(frame(DiskWait(self._depth > 0)))
