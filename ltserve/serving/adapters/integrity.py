"""Finds damage in stored adapters, and repairs it from an intact copy.

An adapter is stored under the digest of its files, so any copy can be checked. Each is checked before its first use,
after its files change or a request that uses it fails, and once a day.
"""

import asyncio
import logging
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from ltserve.host import allocator
from ltserve.host.mounts import Mount
from ltserve.package.adapter import STORED_FILES, AdapterFiles
from ltserve.serving.storage.store import DataStore
from ltserve.spec.errors import LtserveError, Unavailable
from ltserve.spec.request import Adapter

CHECK_SECONDS = 60
SCRUB_SECONDS = 24 * 3600

Stamp = tuple[tuple[int, int, int] | None, ...]  # each file's inode, change time and size; None if it is missing

log = logging.getLogger("ltserve")


class AdapterDamaged(Unavailable):
    """A stored adapter is damaged, and there is no intact copy. Another replica may have one."""


class IntegrityChecker:
    def __init__(self, store: DataStore, names: Mount, versions: Path) -> None:
        """The name registry, on the mount `names`, keeps a second copy of each promoted adapter in `versions`."""
        self._store, self._names, self._versions = store, names, versions
        self.sources: dict[str, Mount] = {}  # the folders of --adapter, by digest
        self.damaged: set[str] = set()
        self._intact: dict[str, tuple[Stamp, dict[str, str]]] = {}
        self._checking = asyncio.Lock()  # one adapter at a time is in memory
        self._suspected = asyncio.Event()

    async def check(self, adapter: Adapter) -> dict[str, str]:
        """Verifies or repairs the adapter's files, and returns its chat templates."""
        if (templates := self._known(adapter)) is not None:
            return templates
        async with self._checking:
            if (templates := self._known(adapter)) is None:
                stamp = _stamp(adapter)
                files = await asyncio.to_thread(AdapterFiles.intact, adapter) or await self._repair(adapter)
                templates = {name: sys.intern(text) for name, text in files.templates.items()}  # most are the same
                self._intact[adapter.digest] = stamp, templates
                del files
                allocator.trim()
        self.damaged.discard(adapter.digest)
        return templates

    def mark_suspect(self, adapter: Adapter) -> None:
        """Schedules a new check after a worker's failure, since a disk can damage a file without changing its times."""
        self._intact.pop(adapter.digest, None)
        self._suspected.set()

    async def check_all(self, digests: Iterable[str], *, force: bool = False) -> None:
        """Adapters that cannot be repaired are left in `damaged`. `force` also rereads those that look unchanged."""
        for digest in list(digests):
            if force:
                self._intact.pop(digest, None)
            adapter = self._store.adapter(digest)  # from here on it cannot be swept away
            if any(_stamp(adapter)) or digest in self._store.adapter_digests():  # or else it has just been deleted
                with suppress(AdapterDamaged):
                    await self.check(adapter)
            await asyncio.sleep(0)

    async def run(self) -> None:
        scrubbed = time.monotonic()
        while True:
            self._suspected.clear()
            stored = self._store.adapter_digests() | self.sources.keys()
            self.damaged &= stored
            self._intact = {digest: found for digest, found in self._intact.items() if digest in stored}
            if force := time.monotonic() > scrubbed + SCRUB_SECONDS:
                scrubbed = time.monotonic()
            # Checkpoints can be many and are seldom used, so they wait for a request or for the daily scrub.
            named = (model.digests for model in list(self._store.models.values()) if not model.job)
            due = (stored - self._intact.keys()).union(self.damaged, self.sources, *named)
            await self.check_all(stored if force else due, force=force)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._suspected.wait(), CHECK_SECONDS)

    def _known(self, adapter: Adapter) -> dict[str, str] | None:
        found = self._intact.get(adapter.digest)
        return found[1] if found and found[0] == _stamp(adapter) else None

    async def _repair(self, adapter: Adapter) -> AdapterFiles:
        digest = adapter.digest
        copies = [(self._names, self._versions / digest)]
        copies += [(source, source.folder)] if (source := self.sources.get(digest)) else []
        for mount, folder in copies:
            with suppress(LtserveError, OSError):
                if files := await mount.run(partial(AdapterFiles.intact, Adapter(digest, str(folder)))):
                    await asyncio.to_thread(files.write, Path(adapter.folder))
                    log.warning("The adapter in %s was damaged, and has been repaired from %s", adapter.folder, folder)
                    return files
        if digest not in self.damaged:
            log.error("The adapter in %s is damaged, and there is no intact copy", adapter.folder)
        self.damaged.add(digest)
        raise AdapterDamaged(damage_report("This model"))


def damage_report(subject: str) -> str:
    return (
        f"{subject} is damaged on this server's disk, and there is no intact copy; "
        "load or promote it again, restore a backup, or delete it"
    )


def _stamp(adapter: Adapter) -> Stamp:
    def stamp(name: str) -> tuple[int, int, int] | None:
        with suppress(OSError):
            stat = Path(adapter.folder, name).stat()
            return stat.st_ino, stat.st_ctime_ns, stat.st_size
        return None

    return tuple(map(stamp, STORED_FILES))
