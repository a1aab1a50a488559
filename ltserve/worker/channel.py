"""The worker's end of its socket, on which serving steps and the trainer take turns."""

import select
import socket
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
import torch

from ltserve.kernels import device
from ltserve.parallel.mesh import Mesh
from ltserve.spec.memory import MeasureMemory
from ltserve.spec.step import FRAME_HEADER, Masks, StepPlan, frame
from ltserve.spec.training import TrainCommand

T = TypeVar("T")

FOLLOW_SECONDS = 0.002  # to wait for a step that the front process can plan only from the last one's result
PAUSES_AHEAD = 8  # of its GPU that a trainer may run: enough to keep it busy, and few for a step to wait behind

_decoder = msgspec.msgpack.Decoder(StepPlan | Masks | MeasureMemory | TrainCommand)


class ServingFault(BaseException):
    """Passes by a job's handlers: what goes wrong in a step ends the worker, in a pause as at any other time."""


class Channel:
    """Every rank gets the same messages in the same order. The first of a stage decides when its ranks take one."""

    def __init__(
        self,
        connection: socket.socket,
        run: Callable[[StepPlan | MeasureMemory], msgspec.Struct],
        train_share: float,
        mesh: Mesh,
    ) -> None:
        self._connection, self._run = connection, run
        self._stage, self._decides = mesh.stage, mesh.layout.share(mesh.rank) == 0
        self._orders: deque[TrainCommand] = deque()
        self._passed: deque[StepPlan | MeasureMemory | TrainCommand] = deque()
        self._owed_per_second = (1 - train_share) / train_share
        self._owed = 0.0  # seconds that serving has earned
        self._since = time.perf_counter()
        self._launched: deque[torch.Event | torch.cuda.Event] = deque()
        self._thread = ThreadPoolExecutor(1)
        self._rung, self._bell = socket.socketpair()

    def next_order(self) -> TrainCommand:
        """Serves until there is one."""
        while not self._orders:
            self._take()
        self._since = time.perf_counter()
        return self._orders.popleft()

    def pause(self) -> None:
        if device.current().cuda:
            self._launched.append(torch.cuda.current_stream().record_event())
            if len(self._launched) > PAUSES_AHEAD:
                self._launched.popleft().synchronize()
        began = time.perf_counter()
        self._owed += (began - self._since) * self._owed_per_second
        patience = 0.0
        while self._agree(self._decides and self._owed > 0 and bool(_ready([self._connection], patience))):
            self._take()
            now = time.perf_counter()
            self._owed, began, patience = self._owed - (now - began), now, FOLLOW_SECONDS
        self._owed = min(0, self._owed)  # time that serving had no use for is not saved up
        self._since = time.perf_counter()

    def aside(self, work: Callable[[], T]) -> T:
        """The supervisor's deadlines bound its waits."""
        done = self._thread.submit(work)
        done.add_done_callback(lambda _: self._bell.send(b"!"))
        while self._agree(self._decides and self._rung not in _ready([self._connection, self._rung], None)):
            self._take()
        self._rung.recv(1)
        self._since = time.perf_counter()
        return done.result()

    def masks(self) -> Masks:
        """In the middle of a step. What came before them is taken after it."""
        while not isinstance(message := _decoder.decode(read_frame(self._connection)), Masks):
            self._passed.append(message)
        return message

    def _agree(self, choice: bool) -> bool:
        return choice if self._stage.size == 1 else bool(self._stage.gather(torch.tensor([float(choice)]))[0])

    def _take(self) -> None:
        try:
            self._passed.append(_decoder.decode(read_frame(self._connection)))
            while self._passed:
                if isinstance(message := self._passed.popleft(), StepPlan | MeasureMemory):
                    self._connection.sendall(frame(self._run(message)))
                else:
                    self._orders.append(message)
        except ConnectionError:
            raise SystemExit from None
        except Exception as error:
            raise ServingFault from error


def read_frame(connection: socket.socket) -> bytes:
    return _read(connection, *FRAME_HEADER.unpack(_read(connection, FRAME_HEADER.size)))


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:  # a stop and a continue can cut even MSG_WAITALL short
        if not (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError
        data += more
    return data


def _ready(sockets: list[socket.socket], seconds: float | None) -> list[socket.socket]:
    return select.select(sockets, [], [], seconds)[0]
