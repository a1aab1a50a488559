"""Keeping this server in step with the folder of names.

What it serves under a name is copied into its own data folder. So it goes on serving that, across restarts too, while
the shared folder is away or holds something bad.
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

POLL_SECONDS = 1  # network file systems tell nobody of a change
RETRY_SECONDS = 3
_FOLDER = ""  # stands among the keys for the folder itself

log = logging.getLogger("ltserve")


class NameFollower:
    def __init__(self, store: DataStore, library: AdapterCatalog, options: ServerOptions) -> None:
        self._store, self._library, self._shared = store, library, options.adapter_dir
        self.mount = library.names_mount
        self.registry = NameRegistry(self.mount.folder)
        self._seen = SeenFolders(store.folder)
        self.histories: dict[str, History] = {}  # this and the next two, by key
        self.faults: dict[str, str] = {}
        self._stamps: dict[str, Stamp] = {}
        self._retry_at = 0.0
        self._turn = asyncio.Lock()  # or an older reading could be applied after a newer
        self._absorb: Callable[[NameRegistry], None] | None = None  # moves the data folder's names to the shared one

    @property
    def unread(self) -> str | None:
        """Why `histories` may lack a name, if it may."""
        return next((fault for key, fault in self.faults.items() if key not in self.histories), None)

    async def start(self) -> None:
        """Before the first request."""
        own = NameRegistry(self._store.folder)

        def absorb(registry: NameRegistry) -> None:
            if own.folder.exists() and own.folder.resolve() != registry.folder.resolve():
                registry.absorb(own)

        self._absorb = absorb if self._shared else None
        await self.catch_up()
        named = (model for model in self._library.served() if not model.job)
        await self._library.integrity.check_all(digest for model in named for digest in model.digests)

    async def run(self) -> None:
        """Until cancelled."""
        while self._shared:
            await asyncio.sleep(POLL_SECONDS)
            await self.catch_up()
        await asyncio.Event().wait()

    async def catch_up(self) -> None:
        try:
            stamps = await self.on_folder(NameRegistry.stamps)
        except LtserveError as error:
            return self._report(_FOLDER, str(error))
        self._report(_FOLDER, None)
        served = {key_of(name) for name in self._library.promoted}
        keys = {key for key in stamps.keys() | self._stamps.keys() if stamps.get(key) != self._stamps.get(key)}
        keys |= served - stamps.keys() - self.faults.keys()
        bad = self.faults.keys() - keys
        for key in keys:
            await self.follow(key)
        self._stamps = stamps
        if (began := time.monotonic()) >= self._retry_at:
            for key in bad:
                await self.follow(key)
            # Many bad names get a tenth of the time. One stall of the disk must not put off a few for long.
            rest = min(10 * (time.monotonic() - began), RETRY_SECONDS * len(bad))
            self._retry_at = time.monotonic() + max(RETRY_SECONDS, rest)
        return None

    async def follow(self, key: str) -> History | None:
        async with self._turn:
            history = None
            try:
                history = await self.on_folder(lambda registry: registry.read(key))
                if history is None:
                    lost = [name for name in self._library.promoted if key_of(name) == key]
                    remedy = "restore it, or delete the name" if self._shared else "start with its --adapter-dir"
                    where = f"is missing from the folder {self.registry.folder}; {remedy}"
                    self._report(key, f"the history of {lost[0]!r} {where}" if lost else None)
                else:
                    self.histories[key] = history
                    self._report(key, await self._apply(history))
            except LtserveError as error:
                self._report(key, str(error))
            if history is None:  # an earlier reading may be out of date
                self.histories.pop(key, None)
            return history

    async def on_folder(self, work: Callable[[NameRegistry], T]) -> T:
        """Refuses while the shared folder is away, since what is read there or written there would not last."""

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

    async def load(self, history: History, number: int) -> tuple[AdapterRecord, Adapter]:
        """A version, checked and copied here."""
        version, now = history.version(number), self._library.promoted.get(history.name)
        model = AdapterRecord(history.name, version.created_at, version.digest, version.base_digest, version.rank)
        try:
            self._library.check(model)
            if now and version.digest in now.digests:
                adapter = self._store.adapter(version.digest)
            else:
                files = await self.intact_copy(version.digest)
                adapter = (await self._library.take(history.name, files, any_base=True, limited=False)).adapter
        except LtserveError as error:
            raise InvalidRequest(f"Version {number} of {history.name!r} cannot be served: {error}") from None
        return replace(model, version=number), adapter

    async def intact_copy(self, digest: str) -> AdapterFiles:
        """A version's files. If those in the folder of names are damaged, this server's own copy repairs them."""
        shared = Adapter(digest, str(self.registry.weights(digest)))
        if files := await self.on_folder(lambda _: AdapterFiles.intact(shared)):
            return files
        if not (own := await asyncio.to_thread(AdapterFiles.intact, self._store.adapter(digest))):
            raise LtserveError(f"the files in {shared.folder} are missing, or are not those that were promoted")
        with suppress(LtserveError):  # the folder may be read-only
            await self.on_folder(lambda registry: registry.repair(digest, own))
            log.warning("The adapter in %s was damaged, and has been repaired from this server's copy", shared.folder)
        return own

    async def _apply(self, history: History) -> str | None:
        """Returns what kept it from doing so in full."""
        now, faults, held = self._library.promoted.get(history.name), [], []

        async def loaded(number: int) -> AdapterRecord | None:
            try:
                model, adapter = await self.load(history, number)
            except InvalidRequest as error:
                faults.append(str(error))
                return None
            held.append(adapter)
            return model

        if now and history.changed_at < now.changed_at:  # as when a mount hides the folder that was written to
            return f"the history of {history.name!r} is older than one that this server followed; promote it again"
        if history.live is None:
            if now:
                await self._library.retire(now)
            return None
        live = await loaded(history.live) or (now and replace(now, canary=None, share=0))
        for earlier in history.trail[-2::-1]:  # a new replica joins the others, which stayed on one of these
            live = live or await loaded(earlier)
        if live and history.canary and (canary := await loaded(history.canary)):
            live = replace(live, canary=canary, share=history.share)
        followed = self._shared.as_uri() if self._shared else now.adapter_dir if now else None
        if live and await self._library.put(replace(live, changed_at=history.changed_at, adapter_dir=followed)):
            trial = f", and {live.share:.1%} of its requests go to version {history.canary}" if live.canary else ""
            log.info("%r is version %s%s", history.name, live.version, trial)
        return faults[0] if faults else None

    def _report(self, key: str, fault: str | None) -> None:
        if fault is None:
            self.faults.pop(key, None)
        elif self.faults.get(key) != fault:
            self.faults[key] = fault
            log.error("This server is not following a name, and goes on with what it had: %s", fault)
