"""Keeps this server in step with the name registry.

The versions that it serves are copied into its own data folder. So it keeps serving them, across restarts too, while
the shared folder is unmounted or damaged.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from ltserve.package.adapter import AdapterFiles
from ltserve.serving.adapters.catalog import AdapterCatalog
from ltserve.serving.adapters.history import History
from ltserve.serving.adapters.registry import NameRegistry, Stamp, key_of
from ltserve.serving.adapters.seen import SeenFolders
from ltserve.serving.storage.records import AdapterRecord
from ltserve.serving.storage.store import DataStore
from ltserve.spec.errors import InvalidRequest, LtserveError, StorageFailed
from ltserve.spec.options import ServerOptions
from ltserve.spec.request import Adapter

T = TypeVar("T")

POLL_SECONDS = 1  # network file systems send no change notifications
RETRY_SECONDS = 3
_FOLDER = ""  # the key in `faults` for an error of the whole folder

log = logging.getLogger("ltserve")


class NameFollower:
    def __init__(self, store: DataStore, catalog: AdapterCatalog, options: ServerOptions) -> None:
        self._store, self._catalog, self._shared = store, catalog, options.adapter_dir
        self.mount = catalog.names_mount
        self.registry = NameRegistry(self.mount.folder)
        self._seen = SeenFolders(store.folder)
        self.histories: dict[str, History] = {}  # by `key_of(name)`, as are `faults` and `_stamps`
        self.faults: dict[str, str] = {}  # why each name cannot be followed; /v1/names shows them under this word
        self._stamps: dict[str, Stamp] = {}
        self._retry_at = 0.0
        self._lock = asyncio.Lock()  # keeps an older history from being applied after a newer one
        self._absorb: Callable[[NameRegistry], None] | None = None  # moves the data folder's names to the shared one

    @property
    def read_error(self) -> str | None:
        """The error that may have left a name out of `histories`, if there is one."""
        return next((error for key, error in self.faults.items() if key not in self.histories), None)

    async def start(self) -> None:
        """Loads the promoted versions and checks the served adapters. Call it before the first request."""
        own = NameRegistry(self._store.folder)

        def absorb(registry: NameRegistry) -> None:
            if own.folder.exists() and own.folder.resolve() != registry.folder.resolve():
                registry.absorb(own)

        self._absorb = absorb if self._shared else None
        await self.catch_up()
        named = (model for model in self._catalog.served() if not model.job)
        await self._catalog.integrity.check_all(digest for model in named for digest in model.digests)

    async def run(self) -> None:
        while self._shared:
            await asyncio.sleep(POLL_SECONDS)
            await self.catch_up()
        await asyncio.Event().wait()

    async def catch_up(self) -> None:
        """Follows each name whose file has changed, and now and then retries those that failed."""
        try:
            stamps = await self.run_on_registry(NameRegistry.stamps)
        except LtserveError as error:
            return self._report(_FOLDER, str(error))
        self._report(_FOLDER, None)
        served = {key_of(name) for name in self._catalog.promoted}
        keys = {key for key in stamps.keys() | self._stamps.keys() if stamps.get(key) != self._stamps.get(key)}
        keys |= served - stamps.keys() - self.faults.keys()
        failed = self.faults.keys() - keys
        for key in keys:
            await self.follow(key)
        self._stamps = stamps
        if (began := time.monotonic()) >= self._retry_at:
            for key in failed:
                await self.follow(key)
            # Retrying many names takes at most a tenth of the time, but one disk stall must not delay a few for long.
            delay = min(10 * (time.monotonic() - began), RETRY_SECONDS * len(failed))
            self._retry_at = time.monotonic() + max(RETRY_SECONDS, delay)
        return None

    async def follow(self, key: str) -> History | None:
        async with self._lock:
            history = None
            try:
                history = await self.run_on_registry(lambda registry: registry.read(key))
                if history is None:
                    orphans = [name for name in self._catalog.promoted if key_of(name) == key]
                    remedy = "restore it, or delete the name" if self._shared else "start with its --adapter-dir"
                    where = f"is missing from the folder {self.registry.folder}; {remedy}"
                    self._report(key, f"the history of {orphans[0]!r} {where}" if orphans else None)
                else:
                    self.histories[key] = history
                    self._report(key, await self._apply(history))
            except LtserveError as error:
                self._report(key, str(error))
            if history is None:  # the one that was read earlier may be out of date
                self.histories.pop(key, None)
            return history

    async def run_on_registry(self, work: Callable[[NameRegistry], T]) -> T:
        """Runs `work` on the registry. Raises while the shared folder is unmounted, where changes would not last."""

        def mounted() -> T:
            if self._shared and not self.registry.folder.exists() and self._shared in self._seen:
                raise StorageFailed(
                    f"the names are missing from the folder {self._shared}, which had some before; mount it, "
                    f"or to start with no names, create {self.registry.folder}"
                )
            if self._absorb:
                self._absorb(self.registry)
                self._absorb = None
            result = work(self.registry)
            if self._shared and self._shared not in self._seen and self.registry.folder.exists():
                self._seen.add(self._shared)
            return result

        return await self.mount.run(mounted)

    async def load(self, history: History, number: int) -> tuple[AdapterRecord, Adapter | None]:
        """Checks a version and copies it into the data folder."""
        version, current = history.version(number), self._catalog.promoted.get(history.name)
        model = AdapterRecord(history.name, version.created_at, version.digest, version.base_digest, version.rank)
        try:
            self._catalog.check(model)
            if not version.digest:
                adapter = None
            elif current and version.digest in current.digests:
                adapter = self._store.adapter(version.digest)
            else:
                files = await self.intact_copy(version.digest)
                adapter = (await self._catalog.import_files(history.name, files, any_base=True, limited=False)).adapter
        except LtserveError as error:
            raise InvalidRequest(f"Version {number} of {history.name!r} cannot be served: {error}") from None
        return replace(model, version=number), adapter

    async def intact_copy(self, digest: str) -> AdapterFiles:
        """A version's files. If the registry's copy is damaged, it is repaired from this server's."""
        shared = Adapter(digest, str(self.registry.weights(digest)))
        if files := await self.run_on_registry(lambda _: AdapterFiles.intact(shared)):
            return files
        if not (own := await asyncio.to_thread(AdapterFiles.intact, self._store.adapter(digest))):
            raise LtserveError(f"the files in {shared.folder} are missing, or are not those that were promoted")
        with suppress(LtserveError):  # the folder may be read-only
            await self.run_on_registry(lambda registry: registry.repair(digest, own))
            log.warning("The adapter in %s was damaged, and has been repaired from this server's copy", shared.folder)
        return own

    async def _apply(self, history: History) -> str | None:
        """Serves the history's live version and canary. Returns the first error, if that did not fully succeed."""
        current, errors, held = self._catalog.promoted.get(history.name), [], []

        async def loaded(number: int) -> AdapterRecord | None:
            try:
                model, adapter = await self.load(history, number)
            except InvalidRequest as error:
                errors.append(str(error))
                return None
            held.append(adapter)
            return model

        if current and history.changed_at < current.changed_at:  # as when a mount hides the folder that was written to
            return f"the history of {history.name!r} is older than one that this server followed; promote it again"
        if history.live is None:
            if current:
                await self._catalog.retire(current)
            return None
        live = await loaded(history.live) or (current and replace(current, canary=None, share=0))
        for earlier in history.trail[-2::-1]:  # a new replica falls back to the version that the others stayed on
            live = live or await loaded(earlier)
        if live and history.canary and (canary := await loaded(history.canary)):
            live = replace(live, canary=canary, share=history.share)
        followed = self._shared.as_uri() if self._shared else current.adapter_dir if current else None
        if live and await self._catalog.put(replace(live, changed_at=history.changed_at, adapter_dir=followed)):
            trial = f", and {live.share:.1%} of its requests go to version {history.canary}" if live.canary else ""
            log.info("%r is version %s%s", history.name, live.version, trial)
        return errors[0] if errors else None

    def _report(self, key: str, error: str | None) -> None:
        if error is None:
            self.faults.pop(key, None)
        elif self.faults.get(key) != error:
            self.faults[key] = error
            log.error("A name cannot be updated, so this server keeps serving the version that it had: %s", error)
