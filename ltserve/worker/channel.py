"""The worker's end of its socket, on which serving steps and the trainer take turns."""

import select
import socket
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec

from ltserve.spec.step import FRAME_HEADER, StepPlan, StepResult, frame
from ltserve.spec.training import Order

T = TypeVar("T")

FOLLOW_SECONDS = 0.002  # to wait for a step that the front process can plan only from the last one's result
_ASIDE_SECONDS = 0.005

_decoder = msgspec.msgpack.Decoder(StepPlan | Order)


class ServingFault(BaseException):
    """Passes by a job's handlers: what goes wrong in a step ends the worker, in a pause as at any other time."""


class Channel:
    def __init__(self, connection: socket.socket, run: Callable[[StepPlan], StepResult], train_share: float) -> None:
        self._connection, self._run = connection, run
        self._orders: deque[Order] = deque()
        self._owed_per_second = (1 - train_share) / train_share
        self._owed = 0.0  # seconds that serving has earned
        self._since = time.perf_counter()

    def next_order(self) -> Order:
        """Serves until there is one."""
        while not self._orders:
            self._take()
        self._since = time.perf_counter()
        return self._orders.popleft()

    def pause(self) -> None:
        self._owed += (time.perf_counter() - self._since) * self._owed_per_second
        patience = 0.0
        while self._owed > 0:
            began = time.perf_counter()
            if self._is_ready(patience):
                self._take()
                self._owed -= time.perf_counter() - began
                patience = FOLLOW_SECONDS
            else:
                self._owed = 0  # time that serving had no use for is not saved up
        self._since = time.perf_counter()

    def aside(self, work: Callable[[], T]) -> T:
        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(work)
            while not done.done():  # the supervisor's deadlines bound this
                if self._is_ready(_ASIDE_SECONDS):
                    self._take()
        self._since = time.perf_counter()
        return done.result()

    def _is_ready(self, seconds: float) -> bool:
        return bool(select.select([self._connection], [], [], seconds)[0])

    def _take(self) -> None:
        try:
            message = _decoder.decode(self._read(*FRAME_HEADER.unpack(self._read(FRAME_HEADER.size))))
            if isinstance(message, StepPlan):
                self._connection.sendall(frame(self._run(message)))
            else:
                self._orders.append(message)
        except ConnectionError:
            raise SystemExit from None
        except Exception as error:
            raise ServingFault from error

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:  # a stop and a continue can cut even MSG_WAITALL short
            if not (more := self._connection.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError
            data += more
        return data
