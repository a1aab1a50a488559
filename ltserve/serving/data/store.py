"""The data folder: a SQLite database, and the files that its rows name.

A file is written under `drafts/` and moved into place before its row is committed; a row is deleted before its file.
So a kill leaves at worst a file without a row, which the next sweep removes. One thread makes every change, in order.
Rows of batches, files, jobs and models are also held in memory, where the event loop reads them.
"""

import asyncio
import contextlib
import re
import secrets
import shutil
import sqlite3
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec

from ltserve.host.files import cache_folder, own_folder, sync_folder
from ltserve.serving.data.records import BATCH_ENDED, ENDED, Batch, Event, File, Job, Model
from ltserve.spec.errors import LtserveError, StorageFailed
from ltserve.spec.request import Adapter

T = TypeVar("T")
Record = Batch | File | Job | Model

FORMAT = 1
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
CREATE TABLE responses (id TEXT PRIMARY KEY, created_at INTEGER NOT NULL, json BLOB NOT NULL);
CREATE INDEX responses_by_age ON responses (created_at);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_TABLES: dict[type[Record], str] = {Batch: "batches", File: "files", Job: "jobs", Model: "models"}
_FOLDERS = ("files", "adapters", "jobs", "drafts")
_OURS = re.compile(r"([a-z]+-)?[0-9a-f]{32}")  # a sweep leaves any other name alone


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(16)}"


class Store:
    def __init__(self, folder: Path | None) -> None:
        """Without a folder, one is made in the cache when something is first stored."""
        self.chosen = folder is not None
        self.files: dict[str, File] = {}
        self.batches: dict[str, Batch] = {}
        self.jobs: dict[str, Job] = {}
        self.models: dict[str, Model] = {}
        self.busy: str | None = None  # the job that may still be writing to its folder, even if cancelled
        self._held: WeakValueDictionary[str, Adapter] = WeakValueDictionary()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._database: sqlite3.Connection | None = None
        if folder:
            try:
                self._open(folder.absolute())
            except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
                raise LtserveError(f"cannot open --data-dir {folder}: {error}") from None

    async def run(self, work: Callable[[], T]) -> T:
        """On the store's thread, where rows cannot change between reading them and `commit`."""

        def opened() -> T:
            if not self._database:
                self._open(_spare_folder())
            return work()

        with _storing():
            return await asyncio.get_running_loop().run_in_executor(self._thread, opened)

    @contextlib.asynccontextmanager
    async def draft(self) -> AsyncIterator[Path]:
        """A path to write a file or a folder at. Whatever has not been moved away from it is removed."""
        path = await self.run(lambda: self.folder / "drafts" / new_id("draft"))
        try:
            with _storing():
                yield path
        finally:
            _remove(path)

    def adapter(self, digest: str) -> Adapter:
        """Its folder is kept for as long as the result is held."""
        return self._held.setdefault(digest, Adapter(digest, str(self.folder / "adapters" / digest)))

    def place(self, draft: Path, path: Path) -> None:
        """On the store's thread."""
        if draft.is_dir() and path.exists():  # the same adapter again; the new copy is the one known to be sound
            for file in draft.iterdir():
                file.replace(path / file.name)
        else:
            draft.rename(path)
        sync_folder(path.parent)

    def commit(
        self, put: Iterable[Record] = (), delete: Iterable[Record] = (), events: Iterable[tuple[str, Event]] = ()
    ) -> None:
        """On the store's thread. An event whose id is known replaces the earlier one."""
        assert self._database
        put, delete, encode = list(put), list(delete), msgspec.json.encode
        with self._database as database:
            for row in put:
                upsert = f"INSERT INTO {_TABLES[type(row)]} VALUES (?1, ?2) ON CONFLICT DO UPDATE SET json = ?2"
                database.execute(upsert, (row.id, encode(row)))
            for row in delete:
                database.execute(f"DELETE FROM {_TABLES[type(row)]} WHERE id = ?", (row.id,))
            for job, event in events:
                database.execute("INSERT OR REPLACE INTO events VALUES (?, ?, ?)", (job, event.id, encode(event)))
        for row in put:
            self._rows(type(row))[row.id] = row
        for row in delete:
            del self._rows(type(row))[row.id]

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        """On the store's thread, for the tables that are not held in memory. A change is committed at once."""
        assert self._database
        with self._database as database:
            return database.execute(statement, values)

    def presume(self, job: Job) -> None:
        """On the store's thread. Changes memory alone, for when the disk refuses."""
        self.jobs[job.id] = job

    def events(self, job: str, after: str | None, count: int) -> list[Event] | None:
        """On the store's thread. Newest first; None if the job has no event `after`."""
        assert self._database
        end = 2**63 - 1
        if after:
            found = self._database.execute("SELECT rowid FROM events WHERE job = ? AND id = ?", (job, after)).fetchone()
            if not found:
                return None
            (end,) = found
        query = "SELECT json FROM events WHERE job = ? AND rowid < ? ORDER BY rowid DESC LIMIT ?"
        return [msgspec.json.decode(row, type=Event) for (row,) in self._database.execute(query, (job, end, count))]

    def sweep(self) -> None:
        """On the store's thread."""
        for (batch,) in self.execute("SELECT DISTINCT batch FROM answers").fetchall():
            if self.batches[batch].status in BATCH_ENDED:
                self.execute("DELETE FROM answers WHERE batch = ?", batch)
        unfinished = [job for job in self.jobs.values() if job.status not in ENDED]
        live = {Path(file.path).parts[1] for file in self.files.values()} | {self.busy, *(job.id for job in unfinished)}
        live |= {model.digest for model in self.models.values()} | {job.start for job in unfinished if job.start}
        for path in (path for name in _FOLDERS[:-1] for path in (self.folder / name).iterdir()):
            if _OURS.fullmatch(path.name) and path.name not in live and path.name not in self._held:
                _remove(path)

    def _rows(self, kind: type[Record]) -> dict[str, Any]:
        rows: dict[str, Any] = getattr(self, _TABLES[kind])
        return rows

    def _open(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (lock := own_folder(folder)):
            raise LtserveError(f"another server is using the data folder {folder}; each needs its own")
        database = sqlite3.connect(folder / DATABASE, check_same_thread=False)
        database.execute("PRAGMA locking_mode = EXCLUSIVE")  # so that the log needs no shared memory
        database.execute("PRAGMA journal_mode = WAL")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if not version:
            if any(_OURS.fullmatch(path.name) for name in _FOLDERS[:-1] for path in folder.glob(f"{name}/*")):
                raise LtserveError(f"{folder} has files of ours but its {DATABASE} is gone; restore it from a backup")
            database.executescript(_SCHEMA)
        elif version != FORMAT:
            raise LtserveError(f"{folder} has data format {version}, and this release reads {FORMAT}; upgrade ltserve")
        for kind, table in _TABLES.items():
            for key, row in database.execute(f"SELECT id, json FROM {table} ORDER BY rowid"):
                self._rows(kind)[key] = msgspec.json.decode(row, type=kind)
        for name in _FOLDERS:
            (folder / name).mkdir(exist_ok=True)
        self.folder, self._database, self._lock = folder, database, lock
        for draft in filter(lambda path: _OURS.fullmatch(path.name), (folder / "drafts").iterdir()):
            _remove(draft)
        self.sweep()


def _spare_folder() -> Path:
    """Earlier ones go, unless they are in use or have had a job or a batch, whose work nobody has agreed to lose."""
    root = cache_folder("data")
    for old in root.glob(f"*/{DATABASE}"):
        with contextlib.suppress(OSError, sqlite3.Error):
            if lock := own_folder(old.parent):
                with lock, contextlib.closing(sqlite3.connect(old)) as database:
                    if not database.execute("SELECT 1 FROM jobs UNION SELECT 1 FROM batches").fetchone():
                        _remove(old.parent)
    return Path(tempfile.mkdtemp(dir=root))


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise StorageFailed(f"the data folder cannot be written: {error}") from None


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
