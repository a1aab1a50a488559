"""Fine-tuning jobs as clients see them: creating one, and moving it between states."""

import asyncio
import re
import secrets
import time
from collections.abc import Collection, Iterable
from typing import Any, Literal

from msgspec.structs import replace

from ltserve.engine.engine import Engine
from ltserve.finetuning import recipes
from ltserve.host.files import digest
from ltserve.serving.adapters.catalog import AdapterCatalog
from ltserve.serving.storage.files import UPLOAD_PURPOSE, check_upload
from ltserve.serving.storage.records import ENDED, EventRecord, JobRecord, Status
from ltserve.serving.storage.store import DataStore, Record, new_id
from ltserve.spec.errors import InvalidRequest, LtserveError, NotFound, Overloaded
from ltserve.spec.training import JOB_PREFIX, Method, Settings

MAX_UNFINISHED = 100
ACTIVE: tuple[Status, ...] = ("validating_files", "queued", "running")


def event(
    message: str, level: Literal["info", "warn", "error"] = "info", data: dict[str, Any] | None = None, key: str = ""
) -> EventRecord:
    """An event that a resumed job may repeat has a `key`, so that it replaces the earlier copy."""
    return EventRecord(f"ftevent-{digest(key)}" if key else new_id("ftevent"), int(time.time()), level, message, data)


class JobService:
    def __init__(self, store: DataStore, engine: Engine, catalog: AdapterCatalog, base_name: str) -> None:
        self._store, self._engine, self._catalog, self._base_name = store, engine, catalog, base_name
        self.changed = asyncio.Condition()
        self.estimates: dict[str, int] = {}  # when each running job is expected to finish

    def all(self) -> list[JobRecord]:
        """The jobs, oldest first."""
        return list(self._store.jobs.values())

    def get(self, job_id: str) -> JobRecord:
        if job := self._store.jobs.get(job_id):
            return job
        raise NotFound(f"There is no fine-tuning job {job_id!r:.200}", param="job_id", code="fine_tune_not_found")

    def without_deleted(self, job: JobRecord) -> JobRecord:
        """The job without the checkpoints and result files that have been deleted."""
        checkpoints = [each for each in job.checkpoints if each.model in self._store.models]
        files = [each for each in job.result_files if each in self._store.files]
        return replace(job, checkpoints=checkpoints, result_files=files)

    async def events(self, job_id: str, after: str | None, count: int) -> list[EventRecord]:
        job = self.get(job_id)
        if (events := await self._store.run(lambda: self._store.events(job.id, after, count))) is None:
            raise InvalidRequest(f"This job has no event {after!r:.200}", param="after")
        return events

    async def create(
        self,
        *,
        model: str,
        training_file: str,
        validation_file: str | None,
        method: Method,
        settings: Settings,
        seed: int | None,
        suffix: str,
        metadata: dict[str, str] | None,
    ) -> JobRecord:
        start, store, job_id = self._catalog.resolve(model), self._store, new_id("ftjob")
        self._check(settings, suffix, fresh=not start, validated=bool(validation_file))
        job = JobRecord(
            id=job_id,
            created_at=int(time.time()),
            model=model,
            base_digest=self._engine.manifest.weights_digest,
            start=start.digest if start else None,
            training_file=training_file,
            validation_file=validation_file,
            method=method,
            settings=settings,
            seed=secrets.randbits(31) if seed is None else seed,
            name=f"{JOB_PREFIX}{self._base_name}:ltserve:{suffix}:{job_id[-12:]}",
            metadata=metadata,
        )

        def commit() -> None:
            for param, file_id in ("training_file", training_file), ("validation_file", validation_file):
                if file_id is not None:
                    check_upload(store, file_id, UPLOAD_PURPOSE, param)
            if sum(other.status not in ENDED for other in store.jobs.values()) >= MAX_UNFINISHED:
                raise Overloaded(f"{MAX_UNFINISHED} jobs are unfinished; wait for one, or cancel one")
            store.reserve(0)
            self._catalog.resolve(model)  # raises if the adapter has been deleted meanwhile
            store.commit([job], events=[(job_id, event("Created the job"))])

        await store.run_and_notify(commit, self.changed)
        return job

    async def cancel(self, job_id: str) -> JobRecord:
        return await self._request(job_id, (*ACTIVE, "paused"), "cancelled", "Cancelled")

    async def pause(self, job_id: str) -> JobRecord:
        return await self._request(job_id, ACTIVE, "paused", "Paused")

    async def resume(self, job_id: str) -> JobRecord:
        job, base = self.get(job_id), self._engine.manifest.weights_digest
        if job.base_digest != base:
            raise InvalidRequest(f"This job belongs to another base model, whose digest is {job.base_digest}")
        return await self._request(job_id, ["paused"], "queued" if job.recipe else "validating_files", "Resumed")

    async def update(
        self,
        job_id: str,
        when: Collection[Status],
        events: Iterable[EventRecord],
        rows: Iterable[Record] = (),
        **changes: Any,
    ) -> bool:
        """Commits the changes, events and rows together if the job's status is in `when`. Returns whether it was."""

        def commit() -> bool:
            if (job := self._store.jobs[job_id]).status not in when:
                return False
            ending = {"finished_at": int(time.time())} if changes.get("status") in ENDED else {}
            jobs = [replace(job, **changes, **ending)] if changes else []
            self._store.commit([*jobs, *rows], events=[(job_id, each) for each in events])
            return True

        return await self._store.run_and_notify(commit, self.changed)

    async def _request(self, job_id: str, when: Collection[Status], status: Status, message: str) -> JobRecord:
        job = self.get(job_id)
        if job.status != status and not await self.update(job_id, when, [event(message)], status=status):
            raise InvalidRequest(f"The job is {self.get(job_id).status}, so it cannot be {message.lower()}")
        return self.get(job_id)

    def _check(self, settings: Settings, suffix: str, *, fresh: bool, validated: bool) -> None:
        """Rejects the settings that can be judged without reading a file."""
        capacity = self._engine.capacity
        if not re.fullmatch(r"[\w .-]{0,64}", suffix) or ".." in suffix:
            raise InvalidRequest("`suffix` may have up to 64 letters, digits, spaces, dots and dashes", param="suffix")
        try:
            if not capacity.adapter_slots:
                raise LtserveError("this server has no adapter slots; see --max-adapters")
            recipes.check_validation(settings, has_file=validated)
            recipes.max_length(settings, self._engine.manifest.context_length)
            if fresh:
                recipes.lora_config(settings, self._engine.native.projections, None, capacity.highest_rank)
        except LtserveError as error:
            raise InvalidRequest(f"The job cannot run: {error}", param="hyperparameters") from None
