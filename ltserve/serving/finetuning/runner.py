"""Runs the job queue. One job trains at a time, while the files of later ones are validated."""

import asyncio
import io
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import PurePath

from msgspec.structs import replace

from ltserve.engine.engine import Engine
from ltserve.finetuning.driver import JobDriver
from ltserve.finetuning.plan import BaseModelInfo, DataError, JobData, JobPlan, JobRequest
from ltserve.host.tasks import race
from ltserve.serving.adapters.catalog import AdapterCatalog
from ltserve.serving.finetuning.jobs import ACTIVE, JobService, event
from ltserve.serving.finetuning.reports import Reporter
from ltserve.serving.storage.files import RESULT_PURPOSE, FileService
from ltserve.serving.storage.records import FileRecord, JobError, JobRecord, Status
from ltserve.serving.storage.store import DataStore
from ltserve.spec.errors import LtserveError, StorageFailed
from ltserve.spec.training import DataSource
from ltserve.text.model import TextModel
from ltserve.text.tokenizer import tokenizer_for_export

RETRY_SECONDS = 2  # while the disk is too full even to record a failure

log = logging.getLogger("ltserve")


class JobRunner:
    def __init__(
        self,
        store: DataStore,
        engine: Engine,
        text: TextModel,
        files: FileService,
        catalog: AdapterCatalog,
        jobs: JobService,
    ) -> None:
        self._store, self._engine, self._text = store, engine, text
        self._files, self._catalog, self._jobs = files, catalog, jobs
        self._checked: dict[str, JobPlan] = {}  # the last validated job's plan, to reuse if that job runs next
        self._draining = False
        self._training = asyncio.Lock()

    async def run(self) -> None:
        for job in self._jobs.all():
            if job.status in ACTIVE and job.base_digest != self._engine.manifest.weights_digest:
                message = "Paused, since the server now has another base model. Restart with the original to resume"
                await self._jobs.update(job.id, ACTIVE, [event(message, "warn")], status="paused")
        await race(self._consume(("validating_files",), self._check), self._consume(("running", "queued"), self._train))

    async def drain(self) -> None:
        """Stops the running job, and waits for it to save a resume point."""
        self._draining = True
        async with self._jobs.changed:
            self._jobs.changed.notify_all()
        async with self._training:
            pass

    async def _consume(self, statuses: tuple[Status, ...], work: Callable[[JobRecord], Awaitable[None]]) -> None:
        def waiting() -> JobRecord | None:
            found = (job for status in statuses for job in self._jobs.all() if job.status == status)
            return None if self._draining else next(found, None)

        while True:
            async with self._jobs.changed:
                job = await self._jobs.changed.wait_for(waiting)
            assert job
            try:
                await work(job)
            except Exception as error:
                await self._fail(job, statuses, error)

    async def _check(self, job: JobRecord) -> None:
        if plan := await self._plan(job, "validating_files"):
            self._engine.training_memory.grant(plan.job)  # a job that can never fit fails now, not after queueing
            # A queued job may be cancelled, and its plan would then keep its starting adapter on disk.
            self._checked = {} if self._training.locked() else {job.id: plan}
            notes = [event(note, "warn" if warning else "info") for warning, note in plan.data.notes()]
            await self._jobs.update(job.id, ["validating_files"], notes, status="queued", recipe=plan.recipe)

    async def _train(self, job: JobRecord) -> None:
        async with self._training:
            if not await self._jobs.update(job.id, ["queued", "running"], [event("Running")], status="running"):
                return
            try:
                run = await self._open(job)
            except LtserveError as error:  # it was valid once, so a restart with wrong options must not discard it
                message = f"Paused, since it cannot run now: {error}. Fix that or restart as before, then resume it"
                await self._jobs.update(job.id, ["running"], [event(message, "warn")], status="paused")
                return
            if run:
                await self._drive(job, run)
            await self._store.run(self._store.sweep)

    async def _open(self, job: JobRecord) -> JobDriver | None:
        if not (plan := self._checked.pop(job.id, None) or await self._plan(job, "running")):
            return None
        if not self._engine.capacity.adapter_slots:
            raise LtserveError("this server has no adapter slots; see --max-adapters")
        self._engine.training_memory.grant(plan.job)
        folder = self._store.folder / "jobs" / job.id
        folder.mkdir(exist_ok=True)
        return await asyncio.to_thread(JobDriver, self._engine.trainers, plan, folder)

    async def _drive(self, job: JobRecord, run: JobDriver) -> None:
        reporter = Reporter(job, run, self._jobs, self._catalog)
        self._store.active_job = job.id
        try:
            await race(run.train(reporter), self._stop_on_status_change(job, "running", run.stop))
        finally:
            self._store.active_job = None
            self._jobs.estimates.pop(job.id, None)
        if run.finished and self._jobs.get(job.id).status == "running":
            table = await asyncio.to_thread(run.progress.table)
            pinned: set[str] = set()

            def place_tokenizer() -> list[FileRecord]:
                parts = tokenizer_for_export(self._engine.files).items()
                files = [self._files.place_shared(data, name, job.name) for name, data in parts]
                pinned.update(PurePath(file.path).name for file in files)
                return files

            metrics = await self._files.add("step_metrics.csv", RESULT_PURPOSE, io.BytesIO(table))
            with self._store.pinned(pinned):
                await reporter.succeed(metrics, partial(self._store.run, place_tokenizer))

    async def _plan(self, job: JobRecord, status: Status) -> JobPlan | None:
        """Reads the job's files and plans it. Returns None if the job was paused or cancelled meanwhile."""
        engine, stop = self._engine, threading.Event()
        start = self._store.adapter(job.start) if job.start else None
        templates = await self._catalog.integrity.check(start) if start else {}

        def source(file_id: str) -> DataSource:
            return DataSource(str(self._files.checked_path(file_id)), self._files.get(file_id).filename)

        def plan() -> JobPlan:
            training, validation = (
                source(job.training_file),
                source(job.validation_file) if job.validation_file else None,
            )
            began = datetime.fromtimestamp(job.created_at)
            job_request = JobRequest(
                training, validation, job.method, job.settings, job.seed, began, start, templates=templates
            )
            data = JobData.read(job_request, self._text, engine.manifest.context_length, stop, job.recipe)
            return JobPlan(job_request, data, BaseModelInfo.of(engine), engine.capacity.highest_rank, job.recipe)

        watcher = asyncio.create_task(self._stop_on_status_change(job, status, stop.set))
        try:
            return await asyncio.to_thread(plan)
        except LtserveError:
            if stop.is_set():
                return None
            raise
        finally:
            stop.set()
            watcher.cancel()

    async def _stop_on_status_change(self, job: JobRecord, status: Status, stop: Callable[[], None]) -> None:
        async with self._jobs.changed:
            await self._jobs.changed.wait_for(lambda: self._draining or self._jobs.get(job.id).status != status)
        stop()
        await asyncio.Event().wait()  # never returns, so that `race` lets the work finish cleanly

    async def _fail(self, job: JobRecord, statuses: tuple[Status, ...], error: Exception) -> None:
        match error:
            case DataError():
                failure = JobError(f"invalid_{error.param}", str(error), error.param)
            case LtserveError():
                failure = JobError("training_failed", str(error))
            case OSError():
                failure = JobError("training_failed", f"the job's files cannot be read or written: {error}")
            case _:
                log.error("The job %s failed unexpectedly", job.id, exc_info=error)
                failure = JobError("server_error", "Internal error; the server's log has the details")
        events = [event(failure.message, "error")]
        try:
            await self._jobs.update(job.id, statuses, events, status="failed", error=failure)
        except StorageFailed:
            # Clients see the failure at once. The sweep frees the job's files, and the row is written once it can be.
            await self._store.run(
                lambda: self._store.set_in_memory(replace(self._jobs.get(job.id), status="failed", error=failure))
            )
            await self._store.run(self._store.sweep)
            while True:
                with suppress(StorageFailed):
                    await self._jobs.update(job.id, ["failed"], events, status="failed")
                    break
                await asyncio.sleep(RETRY_SECONDS)
        await self._store.run(self._store.sweep)
