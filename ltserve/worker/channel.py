"""The worker's end of its socket. It shares the main thread's time between serving steps and training."""

import math
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
import torch
from msgspec.structs import replace

from ltserve.kernels import device
from ltserve.parallel.mesh import Mesh
from ltserve.spec.images import EncodeTile
from ltserve.spec.memory import MeasureMemory
from ltserve.spec.step import FRAME_HEADER, Masks, StepPlan, StepResult, frame
from ltserve.spec.training import TrainCommand

T = TypeVar("T")

NEXT_STEP_SECONDS = 0.002  # how long to wait for a step that can be planned only from the previous one's result
PAUSES_AHEAD = 8  # how far training may run ahead of the GPU: enough to keep it busy, without delaying steps

ServingMessage = StepPlan | EncodeTile | MeasureMemory  # these are answered even in the middle of a training command

_decoder = msgspec.msgpack.Decoder(ServingMessage | Masks | TrainCommand)


class StepFailure(BaseException):
    """An error in a serving step. It bypasses a job's error handlers, so it ends the worker even during training."""


class Channel:
    """Every rank gets the same messages in the same order. A stage's first rank decides when its ranks read one."""

    def __init__(
        self,
        connection: socket.socket,
        run: Callable[[ServingMessage], msgspec.Struct],
        train_share: float,
        mesh: Mesh,
    ) -> None:
        self._connection, self._run = connection, run
        self._tp_group, self._decides = mesh.tp_group, mesh.layout.tp_rank(mesh.rank) == 0
        self._commands: deque[TrainCommand] = deque()
        self._backlog: deque[ServingMessage | TrainCommand] = deque()
        self._owed_per_second = (1 - train_share) / train_share
        self._owed = 0.0  # seconds that training owes to serving
        self._since = math.inf  # when training last got the thread back
        self._trained = 0.0  # seconds since the last step
        self._launched: deque[torch.Event | torch.cuda.Event] = deque()
        self._thread = ThreadPoolExecutor(1)
        self._wake_reader, self._wake_writer = socket.socketpair()

    def next_command(self) -> TrainCommand:
        """Runs serving steps until a training command arrives, and returns it."""
        self._trained += max(0, time.perf_counter() - self._since)
        while not self._commands:
            self._handle_next()
        self._since = time.perf_counter()
        return self._commands.popleft()

    def pause(self) -> None:
        """Called between pieces of training work. Runs waiting steps until serving has had its share of the time."""
        if device.current().cuda:
            self._launched.append(torch.cuda.current_stream().record_event())
            if len(self._launched) > PAUSES_AHEAD:
                self._launched.popleft().synchronize()
        began = time.perf_counter()
        self._trained += began - self._since
        self._owed += (began - self._since) * self._owed_per_second
        timeout = 0.0
        while self._broadcast(self._decides and self._owed > 0 and bool(_readable([self._connection], timeout))):
            self._handle_next()
            now = time.perf_counter()
            self._owed, began, timeout = self._owed - (now - began), now, NEXT_STEP_SECONDS
        self._owed = min(0, self._owed)  # unused serving time does not accumulate
        self._since = time.perf_counter()

    def run_while_serving(self, work: Callable[[], T]) -> T:
        """Runs `work` on another thread, and serves steps meanwhile. The supervisor's deadlines bound the wait."""
        self._trained += time.perf_counter() - self._since
        done = self._thread.submit(work)
        done.add_done_callback(lambda _: self._wake_writer.send(b"!"))
        sockets = [self._connection, self._wake_reader]
        while self._broadcast(self._decides and self._wake_reader not in _readable(sockets, None)):
            self._handle_next()
        self._wake_reader.recv(1)
        self._since = time.perf_counter()
        return done.result()

    def masks(self) -> Masks:
        """Waits, within a step, for its grammar masks. Messages that arrive first are handled after the step."""
        while not isinstance(message := _decoder.decode(read_frame(self._connection)), Masks):
            self._backlog.append(message)
        return message

    def _broadcast(self, choice: bool) -> bool:
        return choice if self._tp_group.size == 1 else bool(self._tp_group.gather(torch.tensor([float(choice)]))[0])

    def _handle_next(self) -> None:
        try:
            self._backlog.append(_decoder.decode(read_frame(self._connection)))
            while self._backlog:
                if isinstance(message := self._backlog.popleft(), ServingMessage):
                    if isinstance(result := self._run(message), StepResult) and self._trained:
                        result, self._trained = replace(result, training_seconds=self._trained), 0.0
                    self._connection.sendall(frame(result))
                else:
                    self._commands.append(message)
        except ConnectionError:
            raise SystemExit from None
        except Exception as error:
            raise StepFailure from error


def read_frame(connection: socket.socket) -> bytes:
    return _read(connection, *FRAME_HEADER.unpack(_read(connection, FRAME_HEADER.size)))


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:  # a stop and a continue can cut even MSG_WAITALL short
        if not (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError
        data += more
    return data


def _readable(sockets: list[socket.socket], seconds: float | None) -> list[socket.socket]:
    return select.select(sockets, [], [], seconds)[0]
