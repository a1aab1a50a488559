"""Removing things from the data folder, on request or with age, so that nothing of them is left in it."""

import asyncio
import logging
import time
from contextlib import nullcontext

import msgspec
from msgspec.structs import replace

from ltserve.serving.adapters.follower import NameFollower
from ltserve.serving.adapters.promotions import Promotions
from ltserve.serving.responses.store import ResponseStore
from ltserve.serving.storage.files import FileService
from ltserve.serving.storage.records import BATCH_ENDED, ENDED, AdapterRecord, EventRecord, FileRecord, JobRecord
from ltserve.serving.storage.store import DataStore, Record
from ltserve.spec.errors import InvalidRequest, StorageFailed
from ltserve.spec.options import ServerOptions

DAY = 24 * 3600
ROUND_SECONDS = 60
WITHHELD = "The details were removed with the file that they quoted"

log = logging.getLogger("ltserve")


class Housekeeping:
    def __init__(
        self,
        store: DataStore,
        files: FileService,
        archive: ResponseStore,
        replica: NameFollower,
        names: Promotions,
        options: ServerOptions,
    ) -> None:
        self._store, self._files, self._archive, self._replica = store, files, archive, replica
        self._names = names
        self._keep_files, self._keep_checkpoints = options.keep_files, options.keep_checkpoints
        days = filter(None, (options.keep_files, options.keep_checkpoints, options.keep_responses))
        self._round = max(1, min(ROUND_SECONDS, *(each * DAY / 10 for each in days)))

    async def run(self) -> None:
        """Until cancelled."""
        while True:
            try:
                await self._expire()
            except StorageFailed as error:
                log.warning("Housekeeping waits: %s", error)
            await asyncio.sleep(self._round)

    def expiry(self, file: FileRecord) -> int | None:
        return file.created_at + int(self._keep_files * DAY) if self._keep_files and not file.model else None

    async def delete_file(self, file_id: str, *, cascade: bool) -> None:
        """`cascade` takes what was made from it too: its batches' results, and the adapters trained on it."""
        async with self._names.copying if cascade else nullcontext():
            await self._delete_file(file_id, cascade)

    async def _delete_file(self, file_id: str, cascade: bool) -> None:
        if cascade:
            await self._replica.catch_up()
        promoted = self._promoted()
        if cascade and self._replica.unread:
            raise StorageFailed(f"A name may have a version that was trained on this file: {self._replica.unread}")

        def delete() -> None:
            file = self._files.get(file_id)
            if user := self._in_use().get(file_id):
                raise InvalidRequest(f"The {user} still needs this file; cancel it first", param="file_id")
            results, models = (self._results(file), self._trained_on(file, promoted)) if cascade else ([], [])
            self._erase([file, *results], models)

        await self._store.run(delete)

    async def _expire(self) -> None:
        store, now, promoted = self._store, time.time(), self._promoted()
        keep_checkpoints = None if self._replica.unread else self._keep_checkpoints  # a name may have any of them

        def expire() -> None:
            needed = self._in_use()
            files = [
                file for file in store.files.values() if now > (self.expiry(file) or now) and file.id not in needed
            ]
            oldest = now - (keep_checkpoints or now) * DAY
            ended = (job for job in store.jobs.values() if job.status in ENDED and (job.finished_at or now) < oldest)
            found = (store.models.get(checkpoint.model) for job in ended for checkpoint in job.checkpoints)
            models = [model for model in found if model and model.digest not in promoted]
            if self._archive.expire() or files or models:
                self._erase(files, models)
            else:
                store.sweep()  # for an adapter that requests were still using when it was deleted
            if store.limit:
                store.measure()

        await store.run(expire)

    def _promoted(self) -> dict[str, str]:
        """The name that has each digest in its history."""
        return {digest: history.name for history in self._replica.histories.values() for digest in history.digests}

    def _in_use(self) -> dict[str | None, str]:
        jobs = (job for job in self._store.jobs.values() if job.status not in ENDED)
        batches = (batch for batch in self._store.batches.values() if batch.status not in BATCH_ENDED)
        users = {file: f"job {job.id}" for job in jobs for file in (job.training_file, job.validation_file)}
        return users | {batch.input_file: f"batch {batch.id}" for batch in batches}

    def _results(self, file: FileRecord) -> list[FileRecord]:
        batches = (batch for batch in self._store.batches.values() if batch.input_file == file.id)
        ids = (each for batch in batches for each in (batch.output_file, batch.error_file))
        return [self._store.files[each] for each in ids if each and each in self._store.files]

    def _trained_on(self, file: FileRecord, promoted: dict[str, str]) -> list[AdapterRecord]:
        """Under any name, and by way of a job that went on from such an adapter too."""
        digests: set[str] = set()
        for job in self._store.jobs.values():  # oldest first, so each comes after the one that it started from
            if job.training_file == file.id or job.start in digests:
                if job.status not in ENDED:
                    raise InvalidRequest(f"The job {job.id} builds on this file; cancel it first", param="cascade")
                digests.update(job.digests)
        if names := sorted(promoted[digest] for digest in digests & promoted.keys()):
            raise InvalidRequest(
                f"A version of {names[0]!r} was trained on this file; replace and forget it first", param="cascade"
            )
        return [model for model in self._store.models.values() if model.digests & digests]

    def _erase(self, files: list[FileRecord], models: list[AdapterRecord]) -> None:
        """What quotes a file goes before its row does, so that a deletion that is cut short can be repeated."""
        store, ids = self._store, {file.id for file in files}
        jobs = [job for job in store.jobs.values() if {job.training_file, job.validation_file} & ids]
        batches = [batch for batch in store.batches.values() if batch.input_file in ids]
        for job in jobs:
            self._drop_warnings(job)
        for source in {batch.input_file for batch in batches}:
            self._archive.drop_made_from(source)
        changed: list[Record] = [
            *(
                replace(job, error=replace(job.error, message=WITHHELD))
                for job in jobs
                if job.error and job.error.param
            ),
            *(replace(each, faults=[replace(fault, message=WITHHELD) for fault in each.faults]) for each in batches),
        ]
        store.commit(changed, delete=[*files, *store.with_parts(models)])
        store.sweep()
        store.scrub()

    def _drop_warnings(self, job: JobRecord) -> None:
        """They and its errors may quote the file. Its other events have only numbers."""
        for key, row in self._store.execute("SELECT id, json FROM events WHERE job = ?", job.id).fetchall():
            if msgspec.json.decode(row, type=EventRecord).level != "info":
                self._store.execute("DELETE FROM events WHERE id = ?", key)
