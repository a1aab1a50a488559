"""Keeping a worker alive: starting it, noticing that it is dead or stuck, and starting another."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

from ltserve.engine.worker import Worker, WorkerLost
from ltserve.spec.errors import LtserveError
from ltserve.spec.step import Ready, Refusal, StepPlan, StepResult, WorkerSpec
from ltserve.spec.training import End, Order, Outcome

# A worker that owes us an answer is stalled when it uses no CPU, so a long step on a large model is no stall.
STALL_SECONDS = 3
KILL_SECONDS = 30
ANSWER_SECONDS = 1800  # however busy it is: for its start, and for each step
CRASH_LOOP = 3  # workers in a row that die young, without finishing a step
YOUNG_SECONDS = 60

log = logging.getLogger("ltserve")


class Supervisor:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._worker = Worker(spec)
        self.up = self.stalled = False
        self._owed = 1  # answers; the first is Ready
        self._owing = asyncio.Event()
        self._answers = 0
        self._ready = asyncio.Event()
        self._outcomes: deque[asyncio.Future[Outcome]] = deque()

    async def ready(self) -> None:
        while not self.up:
            await self._ready.wait()

    def send(self, message: StepPlan | Order) -> None:
        self._worker.send(message)
        self._owed += 1
        self._owing.set()

    async def order(self, order: Order) -> Outcome:
        """For the trainer. A worker that dies meanwhile leaves its job orphaned."""
        await self.ready()
        return await asyncio.shield(self._post(order))

    def end_training(self) -> None:
        if self.up:
            self._post(End())

    def _post(self, order: Order) -> asyncio.Future[Outcome]:
        self._outcomes.append(outcome := asyncio.get_running_loop().create_future())
        self.send(order)
        return outcome

    async def run(
        self, on_ready: Callable[[Ready], None], on_result: Callable[[StepResult], None], on_lost: Callable[[], None]
    ) -> None:
        """Ends only by cancellation, or with an LtserveError if no worker can serve."""
        crashes = 0
        while True:
            self._owed, self._answers = 1, 0
            watchdog = asyncio.create_task(self._watch())
            try:
                await self._listen(on_ready, on_result)
            except WorkerLost:
                pass
            finally:
                watchdog.cancel()
                self.up = self.stalled = False
                self._ready.clear()
                status = self._worker.close()
            on_lost()
            # A job that kills workers is failed by its own count, and must not end the server.
            useful = self._answers > 1 or self._outcomes or (self._answers and not self._owed and self._is_old())
            while self._outcomes:
                self._outcomes.popleft().set_result(Outcome(orphaned=True))
            crashes = 0 if useful else crashes + 1
            if crashes == CRASH_LOOP:
                raise LtserveError(
                    f"the worker died {crashes} times in a row, last with status {status}; "
                    "if it printed no error above, it may have been killed for lack of memory: see --memory"
                )
            log.warning("The worker ended with status %d; starting another", status)
            self._worker = Worker(self._spec)

    async def _listen(self, on_ready: Callable[[Ready], None], on_result: Callable[[StepResult], None]) -> None:
        await self._worker.connect()
        while True:
            message = await self._worker.receive()
            self._owed -= 1
            self._answers += 1
            self.stalled = False
            match message:
                case StepResult():
                    on_result(message)
                case Outcome():
                    self._outcomes.popleft().set_result(message)
                case Ready():
                    self.up = True
                    self._ready.set()
                    on_ready(message)
                case Refusal():
                    raise LtserveError(message.message)

    async def _watch(self) -> None:
        """Counts its own ticks, not the clock, so that a pause of the whole server is not held against the worker."""
        answers, cpu, unanswered, frozen = -1, 0.0, 0, 0
        while True:
            if not self._owed:
                self._owing.clear()
                await self._owing.wait()  # an idle server has no timer running
            await asyncio.sleep(1)
            if not self._owed or self._answers != answers:
                answers, unanswered, frozen = self._answers, 0, 0
                continue
            before, cpu = cpu, self._worker.cpu_seconds()
            unanswered, frozen = unanswered + 1, frozen + 1 if cpu == before else 0
            self.stalled = frozen >= STALL_SECONDS
            if frozen >= KILL_SECONDS or unanswered >= ANSWER_SECONDS:
                log.warning("The worker has not answered for %d s; ending it", unanswered)
                self._worker.kill()

    def _is_old(self) -> bool:
        return time.monotonic() - self._worker.started > YOUNG_SECONDS
