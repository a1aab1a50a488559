"""Batches as clients see them: creating one, and moving it between states."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from ltserve.serving.storage.files import BATCH_PURPOSE, check_upload
from ltserve.serving.storage.records import BATCH_ENDED, BatchRecord, BatchStatus
from ltserve.serving.storage.store import DataStore, new_id
from ltserve.spec.errors import InvalidRequest, NotFound, Overloaded

MAX_UNFINISHED = 100
WINDOW_SECONDS = 24 * 3600


def with_status(batch: BatchRecord, status: BatchStatus, **changes: Any) -> BatchRecord:
    return replace(batch, status=status, reached=batch.reached | {status: int(time.time())}, **changes)


class BatchService:
    def __init__(self, store: DataStore) -> None:
        self.store = store
        self.changed = asyncio.Condition()
        self.progress: dict[str, Counter[bool]] = {}  # each running batch's answers, counted by whether they succeeded

    def all(self) -> list[BatchRecord]:
        """The batches, oldest first."""
        return list(map(self.get, list(self.store.batches)))

    def get(self, batch_id: str) -> BatchRecord:
        if not (batch := self.store.batches.get(batch_id)):
            raise NotFound(f"There is no batch {batch_id!r:.200}", param="batch_id", code="batch_not_found")
        counts = self.progress.get(batch_id)
        return replace(batch, completed=counts[True], failed=counts[False]) if counts else batch

    async def create(self, input_file: str, endpoint: str, metadata: dict[str, str] | None) -> BatchRecord:
        batch, store = BatchRecord(new_id("batch"), int(time.time()), endpoint, input_file, metadata), self.store

        def commit() -> None:
            check_upload(store, input_file, BATCH_PURPOSE, "input_file_id")
            if sum(other.status not in BATCH_ENDED for other in store.batches.values()) >= MAX_UNFINISHED:
                raise Overloaded(f"{MAX_UNFINISHED} batches are unfinished; wait for one, or cancel one")
            store.reserve(0)
            store.commit([batch])

        await store.run_and_notify(commit, self.changed)
        return batch

    async def cancel(self, batch_id: str) -> BatchRecord:
        await self.move(self.get(batch_id).id, ("validating", "in_progress"), "cancelling")
        if (batch := self.get(batch_id)).status not in ("cancelling", "cancelled"):
            raise InvalidRequest(f"The batch is {batch.status}, so it cannot be cancelled")
        return batch

    async def move(self, batch_id: str, when: Collection[BatchStatus], status: BatchStatus, **changes: Any) -> None:
        def commit() -> None:
            if (batch := self.store.batches[batch_id]).status in when:
                self.store.commit([with_status(batch, status, **changes)])

        await self.store.run_and_notify(commit, self.changed)
