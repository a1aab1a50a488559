"""Dynamic batching for encoders and tensor models: what arrives while the worker is busy forms its next batch."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ltserve.executor.supervisor import Supervisor
from ltserve.monitoring.metrics import BatchMetrics
from ltserve.package.reader import AnyPackage, Package, handle
from ltserve.profiling import capacity
from ltserve.profiling.ledger import Ledger
from ltserve.spec.call import Array, Call, CallResult, Signature
from ltserve.spec.errors import GenerationFailed, InvalidRequest, LtserveError, Overloaded, TimedOut, Unavailable, mib
from ltserve.spec.options import MAX_NUM_SEQS, EngineOptions
from ltserve.spec.step import Ready, WorkerSpec

MAX_WAITING_BYTES = 1 << 30
MAX_CRASHES = 2  # an item fails once this many workers have crashed while running it alone

log = logging.getLogger("ltserve")


@dataclass(eq=False)
class _PendingCall:
    waiting: deque["_Item"]
    results: list[list[Array]]
    remaining: int
    done: asyncio.Future[None]


@dataclass(eq=False)
class _Item:
    request: _PendingCall
    index: int
    inputs: list[Array]
    size: int  # in tokens or rows
    suspect: bool = False  # it was in a batch that failed, and now runs alone
    crashes: int = 0


class Batcher:
    def __init__(self, package: AnyPackage, options: EngineOptions) -> None:
        self.package, self.signature = package, Signature([], [], [], batched=True)
        if isinstance(package, Package):
            self._batch_size = package.native().max_tokens
        else:
            self.signature = package.native()
            most = options.max_num_seqs or MAX_NUM_SEQS
            self._batch_size = min(most, self.signature.free[0].most) if self.signature.batched else 1
        self._threads, self._max_waiting = capacity.threads_per_rank(options.threads, 1), options.max_waiting
        self._supervisor = Supervisor(WorkerSpec(handle(package), self._threads))
        self.ready = self._supervisor.ready
        self._queue: deque[_PendingCall] = deque()  # requests with waiting items, in round-robin order
        self._running: list[_Item] = []
        self._requests: set[_PendingCall] = set()
        self._bytes, self._timeout = 0, options.request_timeout
        self.metrics = BatchMetrics(self._load)

    @property
    def healthy(self) -> bool:
        return self._supervisor.healthy

    async def ledgers(self, *, kernels: bool = False) -> list[Ledger]:
        return [Ledger.of("0", reading) for reading in await self._supervisor.measure()]

    async def run(self) -> None:
        """Drives the worker until cancelled. Raises LtserveError if no worker can serve."""
        await self._supervisor.run(self._on_ready, self._on_result, self._on_crash, self._on_end)

    async def call(self, items: Sequence[list[Array]]) -> list[list[Array]]:
        """Returns the outputs for each item's inputs, which the caller has checked. Cancelling drops waiting items."""
        size = sum(len(array.data) for item in items for array in item)
        self._supervisor.check_running()
        if len(self._queue) >= self._max_waiting or self._bytes + size > MAX_WAITING_BYTES:
            raise Overloaded(f"{len(self._queue)} requests of {mib(self._bytes)} are waiting; try again later")
        request = _PendingCall(deque(), [[] for _ in items], len(items), asyncio.get_running_loop().create_future())
        request.waiting += (
            _Item(request, i, item, item[0].shape[0] if self.signature.batched else 1) for i, item in enumerate(items)
        )
        self._requests.add(request)
        self._queue.append(request)
        self._bytes += size
        began, reason = time.monotonic(), "abort"
        try:
            self._dispatch()
            await asyncio.wait_for(request.done, self._timeout)  # with no timeout, the supervisor's deadlines apply
            reason = "stop"
            return request.results
        except TimeoutError:
            reason = "error"
            raise TimedOut(self._timeout or 0) from None
        except LtserveError:
            reason = "error"
            raise
        finally:
            self._withdraw(request)
            self._requests.remove(request)
            self._bytes -= size
            self.metrics.finished(reason, time.monotonic() - began)

    def _dispatch(self) -> None:
        """Sends the next batch. Requests take turns, one item each, so a large one does not hold up small ones."""
        if self._running or not self._supervisor.up:
            return
        room = self._batch_size
        while self._queue:
            item = self._queue[0].waiting[0]
            if self._running and (item.size > room or item.suspect or self._running[0].suspect):
                break
            request = self._queue.popleft()
            self._running.append(request.waiting.popleft())
            room -= item.size
            if request.waiting:
                self._queue.append(request)
        if self._running:
            self._supervisor.send(Call([item.inputs for item in self._running]))
            self.metrics.dispatched(self._batch_size - room)

    def _on_ready(self, ready: Ready) -> None:
        self.signature = ready.signature or self.signature
        log.info("Worker ready: %s kernels, %d threads", ready.variant, self._threads)
        self._dispatch()

    def _on_result(self, result: CallResult) -> None:
        items, self._running = self._running, []
        if result.error is None:
            for item, outputs in zip(items, result.items, strict=True):
                request = item.request
                request.results[item.index], request.remaining = outputs, request.remaining - 1
                if not request.remaining and not request.done.done():
                    request.done.set_result(None)
        elif len(items) == 1:
            self._fail(items[0].request, InvalidRequest(f"The model failed on this input: {result.error}"))
        else:
            self._retry_alone(items)
        self._dispatch()

    def _on_end(self, cause: str) -> None:
        for request in self._requests:
            self._fail(request, Unavailable(cause))

    def _on_crash(self) -> bool:
        items, self._running = self._running, []
        self.metrics.worker_crashed()
        if len(items) == 1:
            items[0].crashes += 1
            if items[0].crashes == MAX_CRASHES:
                error = GenerationFailed(f"{MAX_CRASHES} workers died while computing this request")
                self._fail(items[0].request, error)
        self._retry_alone(items)
        return len(items) == 1

    def _retry_alone(self, items: list[_Item]) -> None:
        for item in reversed(items):
            if not (request := item.request).done.done():
                if not request.waiting:
                    self._queue.appendleft(request)
                item.suspect = True
                request.waiting.appendleft(item)

    def _fail(self, request: _PendingCall, error: LtserveError) -> None:
        self._withdraw(request)
        if not request.done.done():
            request.done.set_exception(error)

    def _withdraw(self, request: _PendingCall) -> None:
        if request.waiting:
            request.waiting.clear()
            self._queue.remove(request)

    def _load(self) -> tuple[int, int]:
        running = {item.request for item in self._running} & self._requests
        return len(running), len(self._requests - running)
