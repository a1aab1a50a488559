"""The cache folder, locks, and atomic writes of files that other processes may be reading."""

import fcntl
import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ltserve.spec.errors import LtserveError

LOCK_SECONDS = 24 * 3600  # longer than any compile: calibrating a large model on a CPU takes hours

_temporaries: set[Path] = set()


def cache_folder(purpose: str) -> Path:
    """Returns a writable cache folder from which native code can be loaded."""
    if chosen := os.environ.get("LT_CACHE_DIR"):
        roots = [Path(chosen)]
    else:
        home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 - never raises
        roots = [home / "ltserve", Path(os.environ.get("TMPDIR") or "/tmp") / f"ltserve-{os.getuid()}"]
    errors = []
    for root in roots:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not chosen and root.lstat().st_uid != os.getuid():
                raise OSError(0, "it belongs to another user")
            if os.statvfs(root).f_flag & getattr(os, "ST_NOEXEC", 0):
                raise OSError(0, "it is mounted noexec")
            folder = root.absolute() / purpose
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            errors.append(f"{root}: {error.strerror}")
        else:
            return folder
    raise LtserveError(
        f"found no folder for native code ({'; '.join(errors)}); "
        "set LT_CACHE_DIR to a writable folder that is not mounted noexec"
    )


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` on success. On failure `path` stays as it was."""
    with _temporary(path) as temporary:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        sync_folder(path.parent)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary folder that becomes `path` on success. The rename fails if `path` holds anything."""
    with _temporary(path) as temporary:
        temporary.mkdir()
        yield temporary
        temporary.rename(path)
        sync_folder(path.parent)


def write_file(path: Path, data: bytes) -> None:
    with atomic_write(path) as file:
        file.write(data)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes each atomically, in order. A name may include a subfolder."""
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_file(folder / name, data)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    with _temporary(parent / "scratch") as folder:
        folder.mkdir()
        yield folder


def remove_temporaries() -> None:
    """Removes all temporary files, for a process that is about to exit without unwinding its stack."""
    for temporary in list(_temporaries):
        remove(temporary)


@contextmanager
def _temporary(beside: Path) -> Iterator[Path]:
    _temporaries.add(temporary := beside.with_name(f".{beside.name}.{secrets.token_hex(4)}.tmp"))
    try:
        yield temporary
    finally:
        remove(temporary)
        _temporaries.remove(temporary)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Fsyncs a folder, so that a rename in it survives a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def files_under(folder: Path) -> Iterator[Path]:
    """Lists the files under `folder`. Unlike `Path.rglob`, it passes over a subfolder that is deleted meanwhile."""
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def size_on_disk(folder: Path) -> int:
    """The total size of the files under `folder`, which may come and go meanwhile."""
    total = 0
    for path in files_under(folder):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def lock_folder(folder: Path) -> BinaryIO | None:
    """Locks a folder until the result is closed or this process ends. Returns None if another process has it."""
    lock = (folder / ".lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


@contextmanager
def locked(path: Path, seconds: int = LOCK_SECONDS) -> Iterator[None]:
    """Holds a file lock, so that only one process at a time creates `path`."""
    import filelock  # serving a package takes no lock, and need not pay for this import

    try:
        with filelock.FileLock(f"{path}.lock", timeout=seconds):
            yield
    except filelock.Timeout:
        raise LtserveError(f"another process has been writing {path} for over {seconds} s") from None


def digest(*parts: bytes | str) -> str:
    """A cache key. Each part is hashed alone, so moving bytes from one to the next changes it."""
    hashes = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:32]
