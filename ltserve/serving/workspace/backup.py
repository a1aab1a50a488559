"""Backs up a live data folder and its names as one zip file, and restores it. Both directions verify checksums."""

import asyncio
import io
import re
import shutil
import sqlite3
import zipfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from ltserve.host.files import atomic_write, scratch_folder, sync_folder
from ltserve.package.adapter import STORED_FILES, AdapterFiles
from ltserve.serving.adapters.registry import FOLDER, NameRegistry
from ltserve.serving.storage.files import is_intact
from ltserve.serving.storage.records import FileRecord
from ltserve.serving.storage.store import DATABASE, DataStore
from ltserve.serving.workspace.workspace import Workspace
from ltserve.spec.errors import LtserveError, StorageFailed, format_names, mib
from ltserve.spec.request import Adapter

FORMAT = 2  # adds adapters' chat templates
_LABEL = "backup.json"
_ADAPTER = rf"[0-9a-f]{{32}}/({'|'.join(map(re.escape, STORED_FILES))})"
_MEMBER = re.compile(
    rf"{re.escape(DATABASE)}|files/file-[0-9a-f]{{32}}|adapters/{_ADAPTER}|{FOLDER}/(\w+\.json|versions/{_ADAPTER})"
)
_CHUNK = 1 << 20


class _Label(Struct):
    format: int


class _Pipe(io.RawIOBase):
    """An in-memory stream that cannot seek, so that zipfile writes each member in one pass."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._parts.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        data, self._parts = b"".join(self._parts), []
        return data


async def verify(workspace: Workspace) -> None:
    """Checks everything that a backup would hold, repairs what it can, and raises if anything is still damaged."""
    store, follower, integrity = workspace.store, workspace.follower, workspace.integrity
    await follower.catch_up()
    if follower.read_error:
        raise StorageFailed(f"A backup would be incomplete, since a name cannot be read: {follower.read_error}")
    await integrity.check_all(store.adapter_digests(), force=True)
    damaged = [f"the model {model.id!r}" for model in list(store.models.values()) if model.digests & integrity.damaged]
    for history in list(follower.histories.values()):
        for version in filter(lambda each: each.digest and not each.forgotten, history.versions):
            try:
                await follower.intact_copy(version.digest)
            except LtserveError:
                damaged.append(f"version {version.number} of {history.name!r}")
    for file in workspace.files.all():
        if not await asyncio.to_thread(is_intact, file, store.folder) and file.id in store.files:
            damaged.append(f"the file {file.id}")
    if await store.run(lambda: store.execute("PRAGMA quick_check").fetchall()) != [("ok",)]:
        damaged.append("the database")
    if damaged:
        raise StorageFailed(
            f"A backup would hold damaged data, of which there is no intact copy: {format_names(damaged, 20)}; "
            "replace, delete or forget each, or restore an earlier backup"
        )


@asynccontextmanager
async def snapshot(store: DataStore, registry: NameRegistry) -> AsyncIterator[Iterator[bytes]]:
    """Streams the zip of the database at one moment. Stored files never change, so they are only pinned until read.

    A job's working files are left out: after a restore it starts again, and makes the same adapter.
    """
    pinned: set[str] = set()

    def freeze() -> None:
        store.copy_database(database)
        pinned.update(store.referenced())

    def chunks() -> Iterator[bytes]:
        with zipfile.ZipFile(pipe := _Pipe(), "w") as archive:

            def add(path: Path, name: str) -> Iterator[bytes]:
                with path.open("rb") as file, archive.open(name, "w", force_zip64=True) as member:
                    while data := file.read(_CHUNK):
                        member.write(data)
                        yield pipe.take()

            archive.writestr(_LABEL, msgspec.json.encode(_Label(FORMAT)))
            yield from add(database, DATABASE)
            for name in sorted(pinned):
                for path in store.paths(name):
                    yield from add(path, str(path.relative_to(store.folder)))
            for path in registry.contents():
                with suppress(FileNotFoundError):  # a version that has just been forgotten
                    if _MEMBER.fullmatch(name := str(path.relative_to(registry.folder.parent))):
                        yield from add(path, name)
        yield pipe.take()

    with store.pinned(pinned):
        async with store.temporary_path() as database:
            await store.run(freeze)
            yield chunks()


def check(path: Path, title: str) -> None:
    with _opened(path, title) as archive:
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")


def restore(path: Path, folder: Path) -> None:
    """Unpacks a backup. The database comes last, and a server refuses a folder without it, so a partial one is safe.

    If something was damaged before the backup was taken, the rest is restored, and then it raises.
    """
    with _opened(path, str(path)) as archive:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if found := [each.name for each in folder.iterdir() if each.name != "lost+found"]:
            raise LtserveError(f"{folder} is not empty: it has {min(found)}; restore into a new folder")
        if (size := sum(each.file_size for each in archive.infolist())) > (free := shutil.disk_usage(folder).free):
            raise LtserveError(f"{path} holds {mib(size)}, and {folder} has room for {mib(free)}")
        with scratch_folder(folder) as scratch:
            for name in filter(_MEMBER.fullmatch, archive.namelist()):
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(name) as member, atomic_write(scratch / name) as file:
                    shutil.copyfileobj(member, file)
            damaged = _repair(scratch)
            for part in sorted(scratch.iterdir(), key=lambda part: part.name == DATABASE):
                part.rename(folder / part.name)
        sync_folder(folder)
    if damaged:
        raise LtserveError(
            f"{path} holds damaged data: {format_names(damaged, 20)}; all the rest is restored in {folder}"
        )


def _repair(folder: Path) -> list[str]:
    """Repairs each restored adapter from its other copy, if it has one. Returns what is still damaged."""
    damaged = []
    copies = [*folder.glob("adapters/*"), *NameRegistry(folder).versions.glob("*")]
    for copy in copies:
        if not AdapterFiles.intact(Adapter(copy.name, str(copy))):
            others = (
                AdapterFiles.intact(Adapter(copy.name, str(other))) for other in copies if other.name == copy.name
            )
            if files := next(filter(None, others), None):
                files.write(copy)
            else:
                damaged.append(str(copy.relative_to(folder)))
    try:
        with closing(sqlite3.connect(f"{(folder / DATABASE).absolute().as_uri()}?immutable=1", uri=True)) as database:
            damaged += [DATABASE] * (database.execute("PRAGMA quick_check").fetchall() != [("ok",)])
            rows = [msgspec.json.decode(row, type=FileRecord) for (row,) in database.execute("SELECT json FROM files")]
    except (sqlite3.Error, msgspec.DecodeError):
        return [*damaged, DATABASE]
    return damaged + [file.path for file in rows if not is_intact(file, folder)]


@contextmanager
def _opened(path: Path, title: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            if (found := msgspec.json.decode(archive.read(_LABEL), type=_Label).format) > FORMAT:
                raise LtserveError(f"{title} has format {found}, and this release reads {FORMAT}; upgrade ltserve")
            archive.getinfo(DATABASE)
            if unknown := [name for name in archive.namelist() if name != _LABEL and not _MEMBER.fullmatch(name)]:
                raise LtserveError(f"{title} has {unknown[0]!r:.200}, which does not belong in a data folder")
            yield archive
    except (zipfile.BadZipFile, KeyError, EOFError, RuntimeError, msgspec.DecodeError) as error:
        raise LtserveError(f"{title} is not a complete backup: {error}") from None
