"""Keeping this server in step with the folder of names.

What it serves under a name is copied into its own data folder. So it goes on serving that, across restarts too, while
the shared folder is away or holds something bad.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from msgspec.structs import replace

from ltserve.serving.data.records import Model
from ltserve.serving.data.store import Store
from ltserve.serving.names.history import History
from ltserve.serving.names.registry import LOCK_SECONDS, Registry, Stamp, key_of
from ltserve.serving.tuning.library import Library
from ltserve.spec.errors import InvalidRequest, LtserveError, StorageFailed
from ltserve.spec.options import ServerOptions
from ltserve.spec.request import Adapter

T = TypeVar("T")

POLL_SECONDS = 1  # network file systems tell nobody of a change
RETRY_SECONDS = 3
FOLDER_SECONDS = 2 * LOCK_SECONDS
_FOLDER = ""  # stands among the keys for the folder itself

log = logging.getLogger("ltserve")


class Replica:
    def __init__(self, store: Store, library: Library, options: ServerOptions) -> None:
        self._store, self._library, self._shared = store, library, options.adapter_dir
        parent = options.adapter_dir or (store.folder if store.chosen else None)
        self.registry = Registry(parent) if parent else None
        self.histories: dict[str, History] = {}  # this and the next two, by key
        self.faults: dict[str, str] = {}
        self._stamps: dict[str, Stamp] = {}
        self._retry_at = 0.0
        self._turn = asyncio.Lock()  # or an older reading could be applied after a newer
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="names")  # a mount that hangs takes only this one

    @property
    def unread(self) -> str | None:
        """Why `histories` may lack a name, if it may."""
        return next((fault for key, fault in self.faults.items() if key not in self.histories), None)

    async def start(self) -> None:
        """Before the first request."""
        if self._shared and self._store.chosen and (own := Registry(self._store.folder)).folder.exists():
            assert self.registry
            if own.folder.resolve() != self.registry.folder.resolve():
                try:
                    await asyncio.to_thread(self.registry.absorb, own)
                except OSError as error:
                    raise LtserveError(f"cannot move the data folder's names into --adapter-dir: {error}") from None
        if self.registry:
            await self.catch_up()

    async def run(self) -> None:
        """Until cancelled."""
        while self._shared:
            await asyncio.sleep(POLL_SECONDS)
            await self.catch_up()
        await asyncio.Event().wait()

    async def catch_up(self) -> None:
        try:
            stamps = await self.on_folder(Registry.stamps)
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
                    self._report(key, f"the history of {lost[0]!r} is missing from the folder" if lost else None)
                else:
                    self.histories[key] = history
                    self._report(key, await self._apply(history))
            except LtserveError as error:
                self._report(key, str(error))
            if history is None:  # an earlier reading may be out of date
                self.histories.pop(key, None)
            return history

    async def on_folder(self, work: Callable[[Registry], T]) -> T:
        if not (registry := self.registry):
            raise InvalidRequest("Names need --data-dir or --adapter-dir, or a restart would forget them")
        try:
            async with asyncio.timeout(FOLDER_SECONDS):
                return await asyncio.get_running_loop().run_in_executor(self._thread, work, registry)
        except TimeoutError:
            raise StorageFailed(f"{registry.folder} did not answer in {FOLDER_SECONDS} s; it may yet") from None
        except OSError as error:
            raise StorageFailed(f"the folder of names cannot be used: {error}") from None

    async def load(self, history: History, number: int) -> tuple[Model, Adapter]:
        """A version, checked and copied here."""
        assert self.registry
        version, now = history.version(number), self._library.promoted.get(history.name)
        model = Model(history.name, version.created_at, version.digest, version.base_digest, version.rank)
        try:
            self._library.check(model)
            if now and version.digest in now.digests:
                adapter = self._store.adapter(version.digest)
            else:
                folder = self.registry.weights(version.digest)
                adapter = (await self._library.take(history.name, folder, any_base=True, limited=False)).adapter
            if adapter.digest != version.digest:
                raise LtserveError("its files are not those that were promoted")
        except LtserveError as error:
            raise InvalidRequest(f"Version {number} of {history.name!r} cannot be served: {error}") from None
        return replace(model, version=number), adapter

    async def _apply(self, history: History) -> str | None:
        """Returns what kept it from doing so in full."""
        now, faults, held = self._library.promoted.get(history.name), [], []

        async def loaded(number: int) -> Model | None:
            try:
                model, adapter = await self.load(history, number)
            except InvalidRequest as error:
                faults.append(str(error))
                return None
            held.append(adapter)
            return model

        if history.live is None:
            if now:
                await self._library.retire(now)
            return None
        live = await loaded(history.live) or (now and replace(now, canary=None, share=0))
        for earlier in history.trail[-2::-1]:  # a new replica joins the others, which stayed on one of these
            live = live or await loaded(earlier)
        if live and history.canary and (canary := await loaded(history.canary)):
            live = replace(live, canary=canary, share=history.share)
        if live and await self._library.put(live):
            trial = f", and {live.share:.1%} of its requests go to version {history.canary}" if live.canary else ""
            log.info("%r is version %s%s", history.name, live.version, trial)
        return faults[0] if faults else None

    def _report(self, key: str, fault: str | None) -> None:
        if fault is None:
            self.faults.pop(key, None)
        elif self.faults.get(key) != fault:
            self.faults[key] = fault
            log.error("This server is not following a name, and goes on with what it had: %s", fault)
