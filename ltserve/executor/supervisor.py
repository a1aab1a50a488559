"""Keeps the workers alive: starts them, notices when one is dead or stuck, and then restarts them all."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from ltserve.executor.frames import WorkerCrashed
from ltserve.executor.hosts import Rendezvous
from ltserve.executor.pool import WorkerPool
from ltserve.executor.worker import Answer
from ltserve.host.tasks import race
from ltserve.profiling import budget
from ltserve.spec.call import Call, CallResult
from ltserve.spec.errors import LtserveError, Unavailable
from ltserve.spec.hosts import Activity
from ltserve.spec.images import EncodedTile, EncodeTile
from ltserve.spec.memory import MeasureMemory, MemoryReading, MemoryReadings, OutOfMemory
from ltserve.spec.step import ANSWER_SECONDS, FatalError, Masks, Ready, StepPlan, StepResult, WorkerSpec, frame
from ltserve.spec.training import EndJob, TrainCommand, TrainResult

# A worker that owes us an answer is stalled when it neither uses the CPU nor waits for the disk. So a long step or a
# slow fsync is no stall, and only ANSWER_SECONDS limits it.
STALL_SECONDS = 3
KILL_SECONDS = 30
MEASURE_SECONDS = 0.5  # after this, the previous memory readings are returned
WAITING_CPU = 0.05  # of a core: the most that a frozen worker's peers use as they wait for it
CRASH_LOOP = 3  # give up after this many early crashes in a row, with no step finished
EARLY_CRASH_SECONDS = 60

log = logging.getLogger("ltserve")


class Supervisor:
    def __init__(self, spec: WorkerSpec, rendezvous: Rendezvous | None = None) -> None:
        self._spec, self._rendezvous = spec, rendezvous
        self._start()
        self.up = self._stalled = self._ended = False
        self._owed = 1  # answers that the workers owe; the first is Ready
        self._owing = asyncio.Event()
        self._answers = 0
        self._ready = asyncio.Event()
        self._train_results: deque[asyncio.Future[TrainResult]] = deque()
        self.encodings: deque[asyncio.Future[EncodedTile | None]] = deque()
        self._readings: list[MemoryReading] = []
        self._measuring: asyncio.Future[None] | None = None
        self._asked = 0.0
        self.oom_report: OutOfMemory | None = None  # set if the last pool ran out of memory

    async def ready(self) -> None:
        while not self.up:
            await self._ready.wait()

    def send(self, message: StepPlan | Masks | Call | EncodeTile | TrainCommand) -> None:
        self._pool.send(frame(message))
        self._owed += not isinstance(message, Masks)
        self._owing.set()

    async def execute(self, command: TrainCommand) -> TrainResult:
        """Runs a training command. If a worker crashes meanwhile, the result has `job_lost` set."""
        await self.ready()
        return await asyncio.shield(self._send_command(command))

    async def encode(self, message: EncodeTile) -> EncodedTile | None:
        """Runs the vision tower for a slice of time. Returns None if the workers have crashed, and lost the tile."""
        if not self.up and not message.tile:
            return None
        await self.ready()
        result: asyncio.Future[EncodedTile | None] = asyncio.get_running_loop().create_future()
        self.encodings.append(result)
        self.send(message)
        return await asyncio.shield(result)

    def end_training(self, then: Callable[[], None]) -> None:
        """Calls `then` once the job's memory is free."""
        if self.up:
            self._send_command(EndJob()).add_done_callback(lambda _: then())
        else:
            then()

    async def measure(self, *, kernels: bool = False) -> list[MemoryReading]:
        """Returns each rank's memory reading, or none while the workers are down. They answer between two steps."""
        if self.up and not self._measuring:
            self._measuring, self._asked = asyncio.get_running_loop().create_future(), time.monotonic()
            self._pool.send(frame(MeasureMemory(kernels)))
        # A kernel log that arrived late is returned before the next one can replace it.
        if self._measuring and not (kernels and any(reading.kernels for reading in self._readings)):
            await asyncio.wait([self._measuring], timeout=max(0, self._asked + MEASURE_SECONDS - time.monotonic()))
        readings = self._readings
        if kernels:  # each call is reported once
            self._readings = [replace(reading, kernels=None) for reading in readings]
        return readings

    def _on_readings(self, readings: list[MemoryReading]) -> None:
        if self._measuring:
            self._measuring.set_result(None)
        self._readings, self._measuring = readings, None

    def _send_command(self, command: TrainCommand) -> asyncio.Future[TrainResult]:
        self._train_results.append(result := asyncio.get_running_loop().create_future())
        self.send(command)
        return result

    @property
    def healthy(self) -> bool:
        return self.up and not self._stalled

    async def run(
        self,
        on_ready: Callable[[Ready], None],
        on_result: Callable[[Any], None],
        on_crash: Callable[[], bool],
        on_end: Callable[[str], None],
    ) -> None:
        """Runs until cancelled. Raises LtserveError if no worker can serve.

        `on_result` gets the answer to each step or call. `on_crash` returns whether the crash is explained by a
        request. `on_end` gets the reason to report to unfinished requests.
        """
        cause, failure = "the server is shutting down", None
        try:
            await self._run(partial(self._on_answer, on_ready, on_result), on_crash)
        except LtserveError as error:
            cause, failure = str(error), f"host 0 gave up: {error}"
            raise
        finally:
            self._ended = True
            on_end(cause)
            if self._rendezvous:
                self._rendezvous.shut_down(failure)

    def check_running(self) -> None:
        if self._ended:
            raise Unavailable("the engine has stopped")

    async def _run(self, on_answer: Callable[[Answer], None], on_crash: Callable[[], bool]) -> None:
        crashes = 0
        while True:
            self._owed, self._answers, self.oom_report = 1, 0, None
            status = await self._run_pool(on_answer)
            # A request or a job that crashes workers has its own limit of retries, and must not end the server.
            explained = on_crash() or bool(self._train_results or self.encodings)
            early = time.monotonic() - self._started <= EARLY_CRASH_SECONDS
            useful = self._answers > 1 or (self._answers and not self._owed and not early)
            job_error = self._pool.training_error()
            if self.oom_report and not self.oom_report.in_step:
                job_error = budget.out_of_memory(self.oom_report.reading.held)
            while self.encodings:
                self.encodings.popleft().set_result(None)
            while self._train_results:
                self._train_results.popleft().set_result(TrainResult(job_error, job_lost=not job_error))
            crashes = 0 if useful or explained else crashes + 1
            if crashes == CRASH_LOOP:
                raise LtserveError(
                    f"a worker died {crashes} times in a row, last with status {status}; "
                    "if it printed no error above, it may have been killed for lack of memory: see --memory"
                )
            log.warning("A worker ended with status %d; starting anew", status)
            self._start()

    def _start(self) -> None:
        self._spec = self._rendezvous.prepare(self._spec) if self._rendezvous else self._spec
        self._pool, self._started = WorkerPool(self._spec), time.monotonic()

    async def _run_pool(self, on_answer: Callable[[Answer], None]) -> int:
        try:
            if self._rendezvous:
                self._pool.members += await self._rendezvous.gather(self._spec)
            with contextlib.suppress(WorkerCrashed):
                await race(self._pool.listen(on_answer), self._watch())
        finally:
            self.up = self._stalled = False
            self._ready.clear()
            self._on_readings([])
            status = self._pool.close()
        return status

    def _on_answer(self, on_ready: Callable[[Ready], None], on_result: Callable[[Any], None], answer: Answer) -> None:
        if isinstance(answer, MemoryReadings):  # these are not counted as owed, and are no sign of progress
            self._on_readings(answer.ranks)
            return
        if isinstance(answer, OutOfMemory):
            self.oom_report = answer
            raise WorkerCrashed
        self._owed -= 1
        self._answers += 1
        self._stalled = False
        match answer:
            case StepResult() | CallResult():
                on_result(answer)
            case TrainResult():
                self._train_results.popleft().set_result(answer)
            case EncodedTile():
                self.encodings.popleft().set_result(answer)
            case Ready():
                self.up = True
                self._ready.set()
                on_ready(answer)
            case FatalError():
                raise LtserveError(answer.message)

    async def _watch(self) -> None:
        """Detects stalled workers. It counts ticks, not clock time, so a pause of the whole server is not a stall."""
        answers, activity, unanswered, stalled, frozen = -1, [Activity()], 0, 0, 0
        while True:
            if not self._owed:
                self._owing.clear()
                await self._owing.wait()  # an idle server has no timer running
            await asyncio.sleep(1)
            if not self._owed or self._answers != answers:
                answers, unanswered, stalled, frozen = self._answers, 0, 0, 0
                continue
            before, activity = activity, self._pool.activity()
            used = [now.cpu_seconds - then.cpu_seconds for now, then in zip(activity, before, strict=False)]
            idle, states = 0 in used and sum(used) < WAITING_CPU, {worker.state for worker in activity}
            # One rank's wait for the disk explains why its peers are idle, but not why one is stopped.
            stalled = stalled + 1 if idle and ("stopped" in states or "disk" not in states) else 0
            frozen = frozen + 1 if stalled and ("stopped" in states or "blocked" not in states) else 0
            unanswered, self._stalled = unanswered + 1, stalled >= STALL_SECONDS
            if frozen >= KILL_SECONDS or unanswered >= ANSWER_SECONDS:
                log.warning("A worker has not answered for %d s; ending it", unanswered)
                raise WorkerCrashed
