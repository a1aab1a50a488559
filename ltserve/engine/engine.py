"""The entry point for text generation: requests go in, and tokens come out. Everything runs on one event loop.

`submit` queues sequences in the scheduler, and `_dispatch` sends its plans through the supervisor to the workers.
`_on_result` applies each step's result, hands the new tokens to the caller's `Generation`, and dispatches again.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterable

from ltserve.engine.generation import Generation
from ltserve.engine.images import ImageEncoder
from ltserve.engine.scheduler import Scheduler
from ltserve.engine.sequence import Sequence
from ltserve.engine.speculation import Speculator
from ltserve.engine.trainers import WorkerTrainers
from ltserve.engine.training_memory import TrainingMemory
from ltserve.executor.hosts import Rendezvous
from ltserve.executor.supervisor import Supervisor
from ltserve.host import accelerators
from ltserve.host.tasks import race
from ltserve.images.processors import processor_for
from ltserve.monitoring.metrics import Load, Metrics, Timeline
from ltserve.package.reader import Package, handle
from ltserve.profiling import capacity, overheads
from ltserve.profiling.ledger import Ledger, PoolUsage, breakdown
from ltserve.profiling.shape import ModelShape
from ltserve.spec.errors import GenerationFailed, LtserveError, Overloaded, Unavailable, mib
from ltserve.spec.memory import MemoryReading
from ltserve.spec.options import EngineOptions
from ltserve.spec.request import Adapter, Output, Request
from ltserve.spec.step import RankPlacement, Ready, StepResult, WorkerSpec
from ltserve.text.compatibility import check_draft_model

log = logging.getLogger("ltserve")


class Engine:
    def __init__(
        self, package: Package, options: EngineOptions, replica: int = 0, draft: Package | None = None
    ) -> None:
        """Each `replica` of a data-parallel job takes the next GPUs. `draft` is a draft model for speculation."""
        manifest, native = package.manifest, package.native()
        self.package, self.manifest, self.native, self.digest = package, manifest, native, package.digest
        self.files, self.vocab_size = package.text_files(), manifest.vocab_size
        self._draft = draft  # kept open, for the workers that replace crashed ones
        if draft:
            check_draft_model(draft.text_files(), self.files)
        draft_shape = ModelShape.of(draft.manifest, draft.native()) if draft else None
        self._shape, gpu = ModelShape.of(manifest, native, draft_shape), bool(manifest.target.arch)
        if (options.memory or 0) > (device_memory := capacity.device_memory(self._shape)):
            holder = "the GPU" if gpu else "this container"
            raise LtserveError(f"--memory is {mib(options.memory or 0)}, and {holder} has {mib(device_memory)}")
        gpus = len(accelerators.usable(manifest.target)) if gpu else None
        self.capacity = sizes = capacity.plan(options, self._shape, gpus=gpus)
        local_ranks = capacity.ranks_per_host(manifest.layout, options.cluster)
        sequences = min(sizes.max_sequences, manifest.target.step_tokens)
        self._enforce_memory = bool(options.memory) and not gpu  # on a GPU, torch's allocator enforces it
        for warning in sizes.warnings:
            log.warning(warning)
        self._threads = capacity.threads_per_rank(options.threads, local_ranks)
        self._supervisor = Supervisor(
            WorkerSpec(
                handle(package),
                self._threads,
                blocks=sizes.blocks,
                adapter_slots=sizes.adapter_slots,
                slot_floats=sizes.slot_floats,
                host_blocks=sizes.host_blocks,
                host_slots=sizes.host_slots,
                arena_bytes=sizes.spare + overheads.step(self._shape),
                step_bytes=overheads.step(self._shape) if self._enforce_memory else None,
                train_share=options.train_share,
                max_sequences=sequences,
                table_width=self._shape.table_width(sizes.max_model_len),
                gpu_bytes=options.memory and options.memory // sizes.ranks - overheads.CUDA_RUNTIME,
                lends_blocks=sizes.train_bytes is None,
                precision=manifest.target.precision(options.train_precision),
                place=RankPlacement((0, local_ranks), first_gpu=replica * local_ranks),
                draft=handle(draft) if draft else None,
            ),
            Rendezvous(options.cluster, package.model_digest) if options.cluster else None,
        )
        self.ready = self._supervisor.ready
        self.max_model_len, self.max_waiting, self.max_sequences = sizes.max_model_len, options.max_waiting, sequences
        self.images, tower = None, self._shape.tower
        if tower and (processor := processor_for(self.files)):
            self.images = ImageEncoder(self._supervisor, processor, tower)
        image_tokens = tower.whole_tokens if tower else 0
        speculator = Speculator(
            manifest.target.speculative_tokens,
            measures=options.speculate == "auto",
            draft_context=draft_shape.draft_context if draft_shape else 0,
        )
        self._scheduler = Scheduler(
            blocks=sizes.blocks,
            block_size=native.block_size,
            max_tokens=native.max_tokens - image_tokens,
            max_sequences=sequences,
            windows=native.windows,
            slot_blocks=native.slot_blocks,
            host_blocks=sizes.host_blocks,
            max_adapters=sizes.adapter_slots,
            stages=manifest.layout.pp,
            speculator=None if options.speculate == "off" else speculator,
            image_tokens=image_tokens,
        )
        self.training_memory = TrainingMemory(self._scheduler, sizes, self._shape, self._dispatch)
        self.metrics = Metrics(self.load, block_size=native.block_size, blocks=sizes.blocks)
        self.trainers = WorkerTrainers(self._supervisor, self.training_memory, self.metrics, self.images)
        self._unfinished: dict[Sequence, tuple[Generation, Timeline]] = {}
        self._started, self._calls, self._timeout = False, itertools.count(), options.request_timeout

    @property
    def healthy(self) -> bool:
        return self._supervisor.healthy

    def requests_using(self, adapter: Adapter) -> list[Sequence]:
        return [sequence for sequence in self._unfinished if sequence.request.adapter == adapter]

    def load(self) -> Load:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_tokens=self._shape.tokens_in(pool.limit, self.max_model_len),
            kv_usage=1 - pool.free / pool.limit,
            step_tokens=scheduler.max_tokens,
            borrowed_bytes=self.training_memory.blocks * self.capacity.block_bytes,
            preemptions=scheduler.preemptions,
            restored_tokens=scheduler.cache.restored_tokens,
            state_bytes=len(scheduler.running) * self.native.slot_blocks * self.capacity.block_bytes,
            snapshots=scheduler.cache.snapshots_taken,
            reclaims=self.training_memory.reclaims,
            images=(self.images.queries, self.images.hits, self.images.tiles_encoded) if self.images else None,
        )

    async def ledgers(self, *, kernels: bool = False) -> list[Ledger]:
        if readings := await self._supervisor.measure(kernels=kernels):
            self.metrics.adapter_loads = readings[0].adapter_loads
            self.metrics.expert_load = {layer: n for rank in readings for layer, n in rank.expert_load.items()}
        return [self._ledger(rank, reading) for rank, reading in enumerate(readings)]

    async def run(self) -> None:
        """Drives the worker until cancelled. Raises LtserveError if no worker can serve."""
        workers = self._supervisor.run(self._on_ready, self._on_result, self._on_crash, self._on_end)
        await (race(workers, self.images.run(self._dispatch, self._fail)) if self.images else workers)

    def submit(self, requests: Iterable[Request]) -> Generation:
        """Queues all the requests or none. The caller has checked each against the vocabulary and `max_model_len`."""
        self._supervisor.check_running()
        call = next(self._calls)
        short_limit, bidirectional = (
            self.native.long_rope_after,
            bool(self._shape.tower and self._shape.tower.bidirectional),
        )
        sequences = [
            Sequence(request, index, call, short_limit, bidirectional_images=bidirectional)
            for index, request in enumerate(requests)
        ]
        background = sequences[0].request.background
        if not background:  # background work limits its own queue
            self._check_queue(sequences[0].request.client, len(sequences))
        if self.images and any(sequence.request.images for sequence in sequences):
            self.images.add(sequences)
        generation = Generation(sequences, self._end, None if background else self._timeout)
        for sequence, timeline in zip(sequences, generation.timelines, strict=True):
            self._unfinished[sequence] = generation, timeline
        self._scheduler.waiting += sequences
        self._dispatch()
        return generation

    def _check_queue(self, client: str, count: int) -> None:
        """Refuses if the queue is full. Light users may overfill it by a quarter, so no client can lock others out."""
        if len(self._scheduler.waiting) + count <= self.max_waiting:
            return
        clients = [seq.request.client for seq in self._scheduler.waiting if not seq.request.background]
        light_user = clients.count(client) + count <= self.max_waiting // 16
        if len(clients) + count > self.max_waiting + light_user * self.max_waiting // 4:
            queued = f"{len(clients)} requests are waiting, and the queue holds {self.max_waiting}"
            raise Overloaded(f"{queued}; try again later")

    def _dispatch(self) -> None:
        while self._supervisor.up and (plan := self._scheduler.plan()):
            self._supervisor.send(plan)
            for sequence in self._scheduler.in_flight[-1][1]:
                self.metrics.scheduled(self._unfinished[sequence][1])
        if self._supervisor.up:
            self.training_memory.check_reclaim()

    def _end(self, sequence: Sequence, reason: str) -> None:
        if sequence in self._unfinished:
            self._scheduler.finish(sequence)
            self._record_end(sequence, reason)
            if not self._scheduler.in_flight:  # otherwise the next result dispatches
                asyncio.get_running_loop().call_soon(self._dispatch)

    def _fail(self, sequence: Sequence, error: LtserveError) -> None:
        self._unfinished[sequence][0].put(error)
        self._end(sequence, "error")

    def _record_end(self, sequence: Sequence, reason: str) -> None:
        if self.images:
            self.images.remove(sequence)
        _, timeline = self._unfinished.pop(sequence)
        timeline.preemptions = sequence.preemptions
        self.metrics.finished(timeline, sequence.request, reason)

    def _on_ready(self, ready: Ready) -> None:
        excess = ready.runtime - overheads.WORKER_RUNTIME - overheads.MARGIN // 4
        if self._enforce_memory and excess > 0 and not self._started:
            self.training_memory.shrink_pool(excess)
        self._started = True
        layout, kv_tokens = self.manifest.layout, self.load().kv_tokens
        message = "Workers ready: tp %d, pp %d, %s kernels, %d threads each, KV for %d tokens"
        log.info(message, layout.tp, layout.pp, ready.variant, self._threads, kv_tokens)
        self._dispatch()

    def _on_result(self, step: StepResult) -> None:
        self.metrics.stepped(self._scheduler.in_flight[0][0], step)
        if step.training_seconds:
            began = time.monotonic() - step.seconds
            for _, timeline in self._unfinished.values():  # some arrived while the job was already running
                timeline.training += min(step.training_seconds, max(0, began - timeline.arrived))
        events = self._scheduler.apply(step)
        if masks := self._scheduler.masks():
            self._supervisor.send(masks)
        for sequence, event in events:
            generation, timeline = self._unfinished[sequence]
            generation.put(event)
            if not isinstance(event, Output):
                self._record_end(sequence, "error")
                continue
            self.metrics.produced(timeline, sequence.request, event)
            if event.finish_reason:
                self._record_end(sequence, event.finish_reason)
        self._dispatch()

    def _on_end(self, cause: str) -> None:
        for generation, _ in self._unfinished.values():
            generation.put(Unavailable(cause))

    def _on_crash(self) -> bool:
        """Requeues what the crashed workers were running. Returns whether one request or the step size is to blame."""
        ran_alone, halved, cause = len(self._scheduler.sequences_in_flight) == 1, False, "died"
        self.metrics.worker_crashed()
        if report := self._supervisor.oom_report:
            halved, cause = report.in_step and self._scheduler.halve_step_size(), "ran out of memory"
            self.metrics.worker_out_of_memory()
            held = breakdown(self._ledger(report.rank, report.reading).held)
            message = "Rank %d ran out of memory, holding %s. Steps now have %d tokens at most"
            log.error(message, report.rank, held, self._scheduler.max_tokens)
        for sequence in self._scheduler.reset_after_crash(blame=not halved and not self._supervisor.encodings):
            error = GenerationFailed(f"{sequence.crashes} workers {cause} while computing this request")
            self._unfinished[sequence][0].put(error)
            self._record_end(sequence, "error")
        return ran_alone or halved

    def _ledger(self, rank: int, reading: MemoryReading) -> Ledger:
        pool, size = self._scheduler.pool, self._shape.ranks[rank].block_bytes
        slots = len(self._scheduler.running) * self.native.slot_blocks
        most_slots = self._scheduler.most_running * self.native.slot_blocks
        now = PoolUsage((pool.used - slots) * size, pool.cached * size, slots * size)
        most = PoolUsage(max(0, pool.most_used - most_slots) * size, pool.most_cached * size, most_slots * size)
        return Ledger.of(str(rank), reading, now, most)
