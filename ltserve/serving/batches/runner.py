"""Runs batches. A line is answered when its row in `answers` is committed, which the primary key allows only once.

After a crash, the lines without a row run again. The result files are built from the rows, and appear in one commit.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from ltserve.host.tasks import race
from ltserve.monitoring.request_context import REQUEST_CONTEXT, RequestContext
from ltserve.serving.batches import lines
from ltserve.serving.batches.lines import BatchLine
from ltserve.serving.batches.service import WINDOW_SECONDS, BatchService, with_status
from ltserve.serving.storage.files import BATCH_RESULT_PURPOSE, FileService
from ltserve.serving.storage.records import BATCH_ENDED, BatchRecord, BatchStatus, LineError
from ltserve.serving.storage.store import pad_for_erasure
from ltserve.spec.errors import StorageFailed

Handler = Callable[[str, bytes], Awaitable[tuple[int, bytes]]]
"""Takes a route and a request body, and returns an HTTP status and a response body."""

MAX_CONCURRENCY = 32
RETRY_SECONDS = 1
_TRANSIENT = (429, 503, 507)  # statuses that are not the request's fault, so it is retried
_PAGE = 100  # answers read at a time, so that the store is not blocked while a whole file is written

log = logging.getLogger("ltserve")


class BatchRunner:
    def __init__(self, batches: BatchService, files: FileService, answer: Handler, max_sequences: int) -> None:
        self._batches, self._store, self._files, self._answer = batches, batches.store, files, answer
        self._slots = asyncio.Semaphore(max(1, min(MAX_CONCURRENCY, max_sequences * 3 // 4)))  # shared by all batches

    async def run(self) -> None:
        taken: set[str] = set()

        def new() -> list[BatchRecord]:
            return [each for each in self._batches.all() if each.status not in BATCH_ENDED and each.id not in taken]

        async with asyncio.TaskGroup() as running:
            while True:
                async with self._batches.changed:
                    found = await self._batches.changed.wait_for(new)
                for batch in found:
                    taken.add(batch.id)
                    running.create_task(self._run_batch(batch.id))

    async def _run_batch(self, batch_id: str) -> None:
        failure = None
        while (batch := self._batches.get(batch_id)).status not in BATCH_ENDED:
            try:
                if failure:
                    await self._batches.move(batch_id, [batch.status], "failed", faults=[failure])
                else:
                    await self._advance(batch)
            except StorageFailed as error:
                log.warning("The batch %s is waiting for storage: %s", batch_id, error)
                await asyncio.sleep(10 * RETRY_SECONDS)
            except Exception as error:
                log.error("The batch %s failed unexpectedly", batch_id, exc_info=error)
                failure = LineError("server_error", "Internal error; the server's log has the details")
        self._batches.progress.pop(batch_id, None)
        with contextlib.suppress(StorageFailed):
            await self._store.run(self._store.sweep)

    async def _advance(self, batch: BatchRecord) -> None:
        """Moves the batch on to its next state."""
        if batch.status == "validating":
            total, errors = await asyncio.to_thread(self._validate, batch)
            status: BatchStatus = "failed" if errors else "in_progress"
            await self._batches.move(batch.id, ["validating"], status, total=0 if errors else total, faults=errors)
        elif batch.status == "in_progress":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(batch.created_at + WINDOW_SECONDS - time.time()):
                    await race(self._answer_remaining(batch), self._until_status_changes(batch))
            await self._batches.move(batch.id, ["in_progress"], "finalizing")
        else:
            await self._finish(batch)

    def _validate(self, batch: BatchRecord) -> tuple[int, list[LineError]]:
        try:
            return lines.check(self._files.checked_path(batch.input_file), batch.endpoint)
        except StorageFailed as error:
            return 0, [LineError("damaged_file", str(error))]

    async def _until_status_changes(self, batch: BatchRecord) -> None:
        async with self._batches.changed:
            await self._batches.changed.wait_for(lambda: self._batches.get(batch.id).status != batch.status)

    async def _answered(self, batch: BatchRecord) -> dict[int, bool]:
        rows = await self._sql("SELECT line, ok FROM answers WHERE batch = ?", batch.id)
        return {line: bool(ok) for line, ok in rows}

    async def _answer_remaining(self, batch: BatchRecord) -> None:
        done = await self._answered(batch)
        self._batches.progress[batch.id] = Counter(done.values())
        rest = (each for each in lines.read(self._files.path(batch.input_file)) if each[0] not in done)
        async with asyncio.TaskGroup() as running:
            while found := await asyncio.to_thread(next, rest, None):
                number, line = found
                assert isinstance(line, BatchLine)
                await self._slots.acquire()
                task = running.create_task(self._answer_line(batch, number, line))
                task.add_done_callback(lambda _: self._slots.release())

    async def _answer_line(self, batch: BatchRecord, number: int, line: BatchLine) -> None:
        REQUEST_CONTEXT.set(caller := RequestContext(f"req_{secrets.token_hex(16)}", file=batch.input_file))
        while (answer := await self._answer(line.url, bytes(line.body)))[0] in _TRANSIENT:  # noqa: ASYNC110
            await asyncio.sleep(RETRY_SECONDS)
        status, body = answer
        row = pad_for_erasure(_row(line, {"status_code": status, "request_id": caller.id, "body": Raw(body)}, None))

        def commit() -> None:
            self._store.reserve(len(row), in_database=True)
            self._store.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", batch.id, number, status == 200, row)

        while True:
            with contextlib.suppress(StorageFailed):
                await self._store.run(commit)
                break
            await asyncio.sleep(RETRY_SECONDS)
        self._batches.progress[batch.id][status == 200] += 1

    async def _finish(self, batch: BatchRecord) -> None:
        done, cancelled = await self._answered(batch), batch.status == "cancelling"
        status: BatchStatus = "cancelled" if cancelled else "completed" if len(done) == batch.total else "expired"
        good = sum(done.values())

        def unanswered() -> bytes:
            error = {"code": f"batch_{status}", "message": f"The batch was {status} before this request was answered"}
            rest = (line for number, line in lines.read(self._files.path(batch.input_file)) if number not in done)
            return b"".join(_row(line, None, error) for line in rest if isinstance(line, BatchLine))

        def commit() -> None:
            parts = ("output", output, good), ("error", errors, batch.total - good)
            files = {
                name: self._files.place(temporary, f"{batch.id}_{name}.jsonl", BATCH_RESULT_PURPOSE)
                for name, temporary, count in parts
                if count
            }
            ids = {f"{name}_file": file.id for name, file in files.items()}
            ended = with_status(batch, status, completed=good, failed=batch.total - good, **ids)
            self._store.commit([*files.values(), ended])

        async with self._store.temporary_path() as output, self._store.temporary_path() as errors:
            await self._write(output, batch, True, b"")
            ending = await asyncio.to_thread(unanswered) if len(done) < batch.total else b""
            await self._write(errors, batch, False, ending)
            self._batches.progress.pop(batch.id, None)
            await self._store.run(commit)

    async def _write(self, path: Path, batch: BatchRecord, good: bool, ending: bytes) -> None:
        """Writes the successful or the failed answers in the order of their lines, and then `ending`."""
        query, after = "SELECT line, json FROM answers WHERE batch = ? AND ok = ? AND line > ? ORDER BY line LIMIT ?", 0
        with await asyncio.to_thread(path.open, "xb") as file:
            while rows := await self._sql(query, batch.id, good, after, _PAGE):
                await asyncio.to_thread(file.writelines, [row.lstrip() for _, row in rows])
                after = rows[-1][0]
            await asyncio.to_thread(file.write, ending)
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())

    async def _sql(self, statement: str, *values: object) -> list[Any]:
        return await self._store.run(lambda: self._store.execute(statement, *values).fetchall())


def _row(line: BatchLine, response: dict[str, Any] | None, error: dict[str, str] | None) -> bytes:
    row_id = f"batch_req_{secrets.token_hex(16)}"
    fields = {"id": row_id, "custom_id": line.custom_id, "response": response, "error": error}
    return msgspec.json.encode(fields) + b"\n"
