"""The data folder: a SQLite database, and the files that its rows refer to.

A file is written under `drafts/` and moved into place before its row is committed; a row is deleted before its file.
So a crash leaves at worst a file without a row, which the next sweep removes. One thread makes every change, in order.
Rows of batches, files, jobs and models are also held in memory, where the event loop reads them.
"""

import asyncio
import contextlib
import math
import re
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec

from ltserve.host.files import lock_folder, remove, size_on_disk, sync_folder
from ltserve.package.adapter import STORED_FILES
from ltserve.serving.storage.records import (
    BATCH_ENDED,
    ENDED,
    AdapterRecord,
    BatchRecord,
    EventRecord,
    FileRecord,
    JobRecord,
)
from ltserve.spec.errors import LtserveError, StorageFailed, mib
from ltserve.spec.request import Adapter

T = TypeVar("T")
Record = BatchRecord | FileRecord | JobRecord | AdapterRecord

FORMAT = 2  # adds adapters' chat templates, and a few row fields that all have defaults
DATABASE = "ltserve.db"
_SCHEMA = f"""
BEGIN;
CREATE TABLE files (id TEXT PRIMARY KEY, json BLOB NOT NULL);
CREATE TABLE jobs (id TEXT PRIMARY KEY, json BLOB NOT NULL);
CREATE TABLE models (id TEXT PRIMARY KEY, json BLOB NOT NULL);
CREATE TABLE events (job TEXT NOT NULL, id TEXT NOT NULL UNIQUE, json BLOB NOT NULL);
CREATE INDEX events_by_job ON events (job);
CREATE TABLE batches (id TEXT PRIMARY KEY, json BLOB NOT NULL);
CREATE TABLE answers (batch TEXT, line INTEGER, ok INTEGER NOT NULL, json BLOB NOT NULL, PRIMARY KEY (batch, line));
CREATE TABLE responses (id TEXT PRIMARY KEY, created_at INTEGER NOT NULL, sources TEXT NOT NULL, json BLOB NOT NULL);
CREATE INDEX responses_by_age ON responses (created_at);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_PAGE_BYTES = 1024
_MEASURE_SECONDS = 5
_TABLES: dict[type[Record], str] = {
    BatchRecord: "batches",
    FileRecord: "files",
    JobRecord: "jobs",
    AdapterRecord: "models",
}
_FOLDERS = ("files", "adapters", "jobs", "drafts")
_STORED_NAME = re.compile(r"([a-z]+-)?[0-9a-f]{32}")  # a sweep leaves any other name alone


def pad_for_erasure(json: bytes) -> bytes:
    """Pads a value that may hold a user's text, so that deleting its row leaves no copy.

    SQLite zeroes deleted content, but leaves stale copies of a row's first page when it moves rows. Overflow pages
    never move, so the first page gets only white space.
    """
    return b" " * _PAGE_BYTES + json


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(16)}"


class FolderInUse(LtserveError):
    """Another server owns the data folder."""


class DataStore:
    """Synchronous methods must be called through `run`, except `adapter`, `adapter_digests`, `paths` and `pinned`."""

    def __init__(self, folder: Path, limit: int | None = None) -> None:
        self.folder, self.limit = folder.absolute(), limit
        self.used = 0  # bytes, as last measured; it is measured only if there is a limit
        self._in_folders, self._measured = 0, -math.inf
        self._pinned: dict[int, set[str]] = {}
        self.files: dict[str, FileRecord] = {}
        self.batches: dict[str, BatchRecord] = {}
        self.jobs: dict[str, JobRecord] = {}
        self.models: dict[str, AdapterRecord] = {}
        self.active_job: str | None = None  # the job that may still be writing to its folder, even if cancelled
        self._held: WeakValueDictionary[str, Adapter] = WeakValueDictionary()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        try:
            self._open()
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            raise LtserveError(f"cannot open the data folder {folder}: {error}; see --data-dir") from None

    async def run(self, work: Callable[[], T]) -> T:
        """Runs `work` on the store's thread, where rows cannot change between reading them and `commit`."""
        with _storage_errors():
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def run_and_notify(self, work: Callable[[], T], changed: asyncio.Condition) -> T:
        """Runs `work` and then wakes the waiters on `changed`, even if the calling client disconnects meanwhile."""

        async def notifying() -> T:
            result = await self.run(work)
            async with changed:
                changed.notify_all()
            return result

        return await asyncio.shield(notifying())

    @contextlib.asynccontextmanager
    async def temporary_path(self) -> AsyncIterator[Path]:
        """A path for a temporary file or folder. Whatever is still there on exit is removed."""
        path = self.folder / "drafts" / new_id("draft")
        try:
            with _storage_errors():
                yield path
        finally:
            remove(path)

    def adapter(self, digest: str) -> Adapter:
        """A handle to a stored adapter, whose folder is not swept while the handle is referenced."""
        return self._held.setdefault(digest, Adapter(digest, str(self.folder / "adapters" / digest)))

    @contextlib.contextmanager
    def pinned(self, names: set[str]) -> Iterator[None]:
        """Protects `names` from sweeps, and sweeps on exit. The set may be extended on the store's thread."""
        self._pinned[id(names)] = names
        try:
            yield
        finally:
            del self._pinned[id(names)]
            self._thread.submit(self.sweep)

    def paths(self, name: str) -> list[Path]:
        """The files stored under a file's id or an adapter's digest."""
        if name.startswith("file-"):
            return [self.folder / "files" / name]
        return [path for part in STORED_FILES if (path := self.folder / "adapters" / name / part).exists()]

    def place(self, temporary: Path, path: Path) -> None:
        if temporary.is_dir() and path.exists():  # the same adapter again; only the new copy is known to be intact
            for file in filter(Path.is_file, list(temporary.rglob("*"))):
                (target := path / file.relative_to(temporary)).parent.mkdir(exist_ok=True)
                file.replace(target)
        else:
            temporary.rename(path)
        sync_folder(path.parent)

    def commit(
        self, put: Iterable[Record] = (), delete: Iterable[Record] = (), events: Iterable[tuple[str, EventRecord]] = ()
    ) -> None:
        """Writes the changes in one transaction. An event with a known id replaces the earlier one."""
        put, delete, encode = list(put), list(delete), msgspec.json.encode
        with self._database as database:
            for row in put:
                upsert = f"INSERT INTO {_TABLES[type(row)]} VALUES (?1, ?2) ON CONFLICT DO UPDATE SET json = ?2"
                database.execute(upsert, (row.id, pad_for_erasure(encode(row))))
            for row in delete:
                database.execute(f"DELETE FROM {_TABLES[type(row)]} WHERE id = ?", (row.id,))
            for job, event in events:
                json = encode(event) if event.level == "info" else pad_for_erasure(encode(event))
                database.execute("INSERT OR REPLACE INTO events VALUES (?, ?, ?)", (job, event.id, json))
        for row in put:
            self._rows(type(row))[row.id] = row
        for row in delete:
            del self._rows(type(row))[row.id]

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        """Runs a statement and commits it at once. It is for the tables that are not held in memory."""
        with self._database as database:
            return database.execute(statement, values)

    def with_files(self, models: Iterable[AdapterRecord]) -> list[Record]:
        """The records of `models`, and those of their downloadable files."""
        names = {model.id: model for model in models}
        return [*names.values(), *(file for file in self.files.values() if file.model in names)]

    def reserve(self, size: int, *, in_database: bool = False) -> None:
        """Counts `size` more bytes against --max-disk, or raises if they do not fit."""
        if self.limit is not None:
            if self.measure() + size > self.limit:
                raise StorageFailed(
                    f"The data folder holds {mib(self.used)}, and {size} more bytes would exceed --max-disk, "
                    f"{mib(self.limit)}; delete files or models"
                )
            self._in_folders += 0 if in_database else size  # until it is next measured

    def measure(self) -> int:
        if time.monotonic() > self._measured + _MEASURE_SECONDS:
            kept = (path for path in self.folder.iterdir() if path.is_dir() and path.name != "drafts")
            self._in_folders, self._measured = sum(map(size_on_disk, kept)), time.monotonic()
        pages, free = (self.execute(f"PRAGMA {count}").fetchone()[0] for count in ("page_count", "freelist_count"))
        self.used = self._in_folders + int(pages - free) * _PAGE_BYTES
        return self.used

    def truncate_wal(self) -> None:
        """Empties the write-ahead log, which still holds deleted rows."""
        self.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def copy_database(self, path: Path) -> None:
        with contextlib.closing(sqlite3.connect(path)) as copy:
            self._database.backup(copy)

    def set_in_memory(self, job: JobRecord) -> None:
        """Updates a job in memory alone, for when the disk cannot be written."""
        self.jobs[job.id] = job

    def events(self, job: str, after: str | None, count: int) -> list[EventRecord] | None:
        """A page of the job's events, newest first, or None if it has no event `after`."""
        end = 2**63 - 1
        if after:
            found = self._database.execute("SELECT rowid FROM events WHERE job = ? AND id = ?", (job, after)).fetchone()
            if not found:
                return None
            (end,) = found
        query = "SELECT json FROM events WHERE job = ? AND rowid < ? ORDER BY rowid DESC LIMIT ?"
        rows = self._database.execute(query, (job, end, count))
        return [msgspec.json.decode(row, type=EventRecord) for (row,) in rows]

    def sweep(self) -> None:
        """Removes the answers of ended batches, and the files and folders that nothing refers to."""
        for (batch,) in self.execute("SELECT DISTINCT batch FROM answers").fetchall():
            if self.batches[batch].status in BATCH_ENDED:
                self.execute("DELETE FROM answers WHERE batch = ?", batch)
        live = self.referenced() | {self.active_job, *(job.id for job in self.jobs.values() if job.status not in ENDED)}
        live = live.union(*self._pinned.values())
        for path in (path for name in _FOLDERS[:-1] for path in (self.folder / name).iterdir()):
            if _STORED_NAME.fullmatch(path.name) and path.name not in live and path.name not in self._held:
                remove(path)
                self._measured = -math.inf

    def referenced(self) -> set[str]:
        """The ids of the files, and the digests of the adapters, that rows refer to."""
        return {file.path.split("/")[1] for file in self.files.values()} | self.adapter_digests()

    def adapter_digests(self) -> set[str]:
        """The digests of the adapters that models and unfinished jobs need."""
        starts = {job.start for job in list(self.jobs.values()) if job.start and job.status not in ENDED}
        return starts.union(*(model.digests for model in list(self.models.values())))

    def _rows(self, kind: type[Record]) -> dict[str, Any]:
        rows: dict[str, Any] = getattr(self, _TABLES[kind])
        return rows

    def _open(self) -> None:
        (folder := self.folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (lock := lock_folder(folder)):
            raise FolderInUse(f"another server is using the data folder {folder}; each needs its own")
        database = sqlite3.connect(folder / DATABASE, check_same_thread=False)
        database.execute("PRAGMA locking_mode = EXCLUSIVE")  # so that the log needs no shared memory
        database.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
        database.execute("PRAGMA secure_delete = ON")
        database.execute("PRAGMA journal_mode = WAL")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if not version:
            if any(_STORED_NAME.fullmatch(path.name) for name in _FOLDERS[:-1] for path in folder.glob(f"{name}/*")):
                raise LtserveError(f"{folder} has stored files but no {DATABASE}; restore it from a backup")
            database.executescript(_SCHEMA)
        elif version > FORMAT:
            raise LtserveError(f"{folder} has data format {version}, and this release reads {FORMAT}; upgrade ltserve")
        elif version < FORMAT:
            database.execute(f"PRAGMA user_version = {FORMAT}")
        for kind, table in _TABLES.items():
            for key, row in database.execute(f"SELECT id, json FROM {table} ORDER BY rowid"):
                self._rows(kind)[key] = msgspec.json.decode(row, type=kind)
        for name in _FOLDERS:
            (folder / name).mkdir(exist_ok=True)
        self._database: sqlite3.Connection = database
        self._lock = lock
        for temporary in filter(lambda path: _STORED_NAME.fullmatch(path.name), (folder / "drafts").iterdir()):
            remove(temporary)
        self.sweep()
        with contextlib.suppress(sqlite3.OperationalError):  # a full disk must not keep a server from starting
            self.truncate_wal()


@contextlib.contextmanager
def _storage_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise StorageFailed(f"the data folder cannot be written: {error}") from None
