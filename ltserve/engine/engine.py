"""The door to generation: requests in, outputs out. Everything here runs on one event loop."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import Self

from ltserve.engine import capacity
from ltserve.engine.hosts import Rendezvous
from ltserve.engine.scheduler import Scheduler
from ltserve.engine.sequence import Sequence
from ltserve.engine.supervisor import Supervisor
from ltserve.package.reader import Package
from ltserve.profiling.metrics import Load, Metrics, Timeline
from ltserve.spec.errors import GenerationFailed, LtserveError, Overloaded, Unavailable
from ltserve.spec.options import EngineOptions
from ltserve.spec.request import Adapter, Output, Request
from ltserve.spec.step import Place, Ready, StepResult, WorkerSpec

log = logging.getLogger("ltserve")


class Generation:
    """The outputs of requests submitted together. Closing it aborts those that have not finished."""

    def __init__(self, sequences: list[Sequence], end: Callable[[Sequence, str], None]) -> None:
        self._open = {sequence.index: sequence for sequence in sequences}
        self._end = end
        self._events: deque[Output | LtserveError] = deque()
        self._arrived = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while self._open:
            if not self._events:
                self._arrived.clear()
                await self._arrived.wait()  # the supervisor's deadlines bound this
            elif isinstance(event := self._events.popleft(), LtserveError):
                self.close()
                raise event
            elif event.index in self._open:
                if event.finish_reason:
                    del self._open[event.index]
                return event
        raise StopAsyncIteration

    @property
    def has_more(self) -> bool:
        """Whether the next output is here already."""
        return any(isinstance(event, Output) and event.index in self._open for event in self._events)

    def stop(self, index: int) -> None:
        """Ends one request, whose text has reached a stop string."""
        if sequence := self._open.pop(index, None):
            self._end(sequence, "stop")

    def close(self) -> None:
        while self._open:
            self._end(self._open.popitem()[1], "abort")
        self._arrived.set()

    def put(self, event: Output | LtserveError) -> None:
        self._events.append(event)
        self._arrived.set()


class Engine:
    def __init__(self, package: Package, options: EngineOptions) -> None:
        manifest, native = package.manifest, package.native()
        sizes = capacity.plan(options, native, manifest)
        self.files = package.text_files()
        self._supervisor = Supervisor(
            WorkerSpec(
                package.fd,
                package.name,
                package.digest,
                sizes.threads,
                sizes.blocks,
                sizes.adapter_slots,
                sizes.slot_floats,
                sizes.train_bytes,
                options.train_share,
                Place((0, capacity.ranks_each(manifest, options.cluster))),
            ),
            Rendezvous(options.cluster, package.model_digest) if options.cluster else None,
        )
        self.ready = self._supervisor.ready
        self.train, self.end_training = self._supervisor.order, self._supervisor.end_training
        self.manifest, self.native, self.capacity, self.digest = manifest, native, sizes, package.digest
        self.package = package
        self.vocab_size = manifest.vocab_size
        self.max_model_len, self.max_waiting = sizes.max_model_len, options.max_waiting
        self._max_sequences = min(options.max_num_seqs, native.max_tokens)
        self._scheduler = Scheduler(
            blocks=sizes.blocks,
            block_size=native.block_size,
            max_tokens=native.max_tokens,
            max_sequences=self._max_sequences,
            max_adapters=sizes.adapter_slots,
            stages=manifest.layout.pp,
            speculate=options.speculate is not None,
        )
        self._pool_tokens = sizes.blocks * native.block_size
        self.metrics = Metrics(self._load, block_size=native.block_size, blocks=sizes.blocks)
        self._live: dict[Sequence, tuple[Generation, Timeline]] = {}
        self._closed = False

    @property
    def healthy(self) -> bool:
        return self._supervisor.healthy

    def requests_using(self, adapter: Adapter) -> list[Sequence]:
        return [sequence for sequence in self._live if sequence.request.adapter == adapter]

    async def run(self) -> None:
        """Drives the worker until cancelled. Raises LtserveError if no worker can serve."""
        cause = "the server is shutting down"
        try:
            await self._supervisor.run(self._on_ready, self._on_result, self._on_lost)
        except LtserveError as error:
            cause = str(error)
            raise
        finally:
            self._closed = True
            for generation, _ in self._live.values():
                generation.put(Unavailable(cause))

    def submit(self, requests: Iterable[Request]) -> Generation:
        """Admits all or none. The caller has checked that each fits the vocabulary and `max_model_len`."""
        if self._closed:
            raise Unavailable("the engine has stopped")
        sequences = [Sequence(request, index) for index, request in enumerate(requests)]
        if (waiting := len(self._scheduler.waiting)) + len(sequences) > self.max_waiting:
            raise Overloaded(f"{waiting} requests are waiting, and the queue holds {self.max_waiting}; try again later")
        generation = Generation(sequences, self._end)
        for sequence in sequences:
            self._live[sequence] = generation, Timeline()
        self._scheduler.waiting += sequences
        self._dispatch()
        return generation

    def _dispatch(self) -> None:
        while self._supervisor.up and (plan := self._scheduler.plan()):
            self._supervisor.send(plan)
            for sequence in self._scheduler.in_flight[-1][1]:
                self.metrics.scheduled(self._live[sequence][1])

    def _end(self, sequence: Sequence, reason: str) -> None:
        if sequence in self._live:
            self._scheduler.finish(sequence)
            self._record_end(sequence, reason)
            if not self._scheduler.in_flight:  # or the next result will do it
                asyncio.get_running_loop().call_soon(self._dispatch)

    def _record_end(self, sequence: Sequence, reason: str) -> None:
        self.metrics.finished(self._live.pop(sequence)[1], sequence.request, reason)

    def _on_ready(self, ready: Ready) -> None:
        log.info(
            "Workers ready: tp %d, pp %d, %s kernels, %d threads each, KV for %d tokens",
            self.manifest.layout.tp,
            self.manifest.layout.pp,
            ready.variant,
            self.capacity.threads,
            self._pool_tokens,
        )
        self._dispatch()

    def _on_result(self, step: StepResult) -> None:
        self.metrics.stepped(self._scheduler.in_flight[0][0], step)
        for sequence, event in self._scheduler.apply(step):
            generation, timeline = self._live[sequence]
            generation.put(event)
            if not isinstance(event, Output):
                self._record_end(sequence, "error")
                continue
            self.metrics.produced(timeline, sequence.request, event)
            if event.finish_reason:
                self._record_end(sequence, event.finish_reason)
        self._dispatch()

    def _on_lost(self) -> bool:
        charged = len(self._scheduler.present) == 1
        self.metrics.worker_lost()
        for sequence in self._scheduler.forget_worker():
            self._live[sequence][0].put(
                GenerationFailed(f"{sequence.losses} workers died while computing this request")
            )
            self._record_end(sequence, "error")
        return charged

    def _load(self) -> Load:
        scheduler = self._scheduler
        usage = 1 - scheduler.pool.free / scheduler.pool.size
        return Load(len(scheduler.running), len(scheduler.waiting), usage, scheduler.preemptions)
