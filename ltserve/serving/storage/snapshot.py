"""Finds a model in a data folder from outside its server, which may be running."""

import contextlib
import shutil
import sqlite3
import tempfile
from pathlib import Path

import msgspec

from ltserve.serving.storage.folders import default_folders
from ltserve.serving.storage.records import AdapterRecord
from ltserve.serving.storage.store import DATABASE, FORMAT
from ltserve.spec.errors import LtserveError
from ltserve.spec.request import Adapter

_ATTEMPTS = 10
_LOG_HEADER_BYTES = 32  # they change whenever SQLite starts its write-ahead log afresh


def find_adapter(name: str, data_dir: Path | None) -> Adapter:
    """Returns the model `name` from `data_dir`, or else from any of the folders that servers use by default."""
    if data_dir and not (data_dir / DATABASE).is_file():
        raise LtserveError(f"{data_dir} is not a server's data folder: it has no {DATABASE}")
    for folder in [data_dir] if data_dir else default_folders():
        try:
            record = _read_record(folder, name)
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise LtserveError(f"cannot read the data folder {folder}: {error}") from None
        if record and not record.digest:
            raise LtserveError(f"{name!r} points to the base model, so it has no adapter")
        if record:
            return Adapter(record.digest, str(folder.absolute() / "adapters" / record.digest))
    place = data_dir or "the default data folders; give the server's --data-dir"
    raise LtserveError(f"there is no model {name!r} in {place}")


def _read_record(folder: Path, name: str) -> AdapterRecord | None:
    """Queries a copy of the database, since a running server holds an exclusive lock on it."""
    with tempfile.TemporaryDirectory() as scratch:
        _copy_database(folder, Path(scratch))
        with contextlib.closing(sqlite3.connect(Path(scratch) / DATABASE)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise LtserveError(
                    f"{folder} has data format {version}, and this release reads {FORMAT}; upgrade ltserve"
                )
            row = version and database.execute("SELECT json FROM models WHERE id = ?", (name,)).fetchone()
    return msgspec.json.decode(row[0], type=AdapterRecord) if row else None


def _copy_database(folder: Path, into: Path) -> None:
    """Copies the database and its log. Commits only append to the log, so just a checkpoint can spoil the copy."""
    database, log = folder / DATABASE, folder / f"{DATABASE}-wal"

    def state() -> tuple[int, bytes]:
        with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
            return database.stat().st_mtime_ns, file.read(_LOG_HEADER_BYTES)
        return database.stat().st_mtime_ns, b""

    for _ in range(_ATTEMPTS):
        before = state()
        shutil.copyfile(database, into / database.name)
        (into / log.name).unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(log, into / log.name)
        if state() == before:
            return
    raise LtserveError(f"{database} kept changing while it was read; try again, or download the job's result files")
