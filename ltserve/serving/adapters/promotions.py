"""Changing what a name points to. A change is checked here, written to the folder, and then followed like anyone's."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from ltserve.serving.adapters.catalog import AdapterCatalog, ImportedAdapter
from ltserve.serving.adapters.follower import NameFollower
from ltserve.serving.adapters.history import Attribution, History, Origin, Version
from ltserve.serving.adapters.integrity import AdapterDamaged
from ltserve.serving.adapters.registry import key_of
from ltserve.serving.storage.records import AdapterRecord
from ltserve.serving.storage.store import DataStore
from ltserve.spec.errors import InvalidRequest, NotFound, StorageFailed
from ltserve.spec.request import Adapter


class Promotions:
    def __init__(self, store: DataStore, library: AdapterCatalog, replica: NameFollower) -> None:
        self._store, self._library, self._replica = store, library, replica
        self.copying = asyncio.Lock()  # held while an adapter gets a new name, which a cascading delete must not miss

    async def all(self) -> list[History]:
        await self._replica.catch_up()
        served = self._library.promoted.values()
        await self._library.integrity.check_all(digest for model in served for digest in model.digests)
        return sorted((each for each in self._replica.histories.values() if each.trail), key=lambda each: each.name)

    async def get(self, name: str) -> History:
        if not (history := await self._latest(name)) and (fault := self._replica.faults.get(key_of(name))):
            raise StorageFailed(fault)
        if served := self._library.promoted.get(name):
            await self._library.integrity.check_all(served.digests)
        return _existing(name, history)

    async def promote(
        self, name: str, source: str | None, share: float | None, signature: Attribution, *, any_base: bool = False
    ) -> History:
        """Without a source, the canary gets a new share, or all."""
        if source is None:
            history = await self.get(name)
            if history.canary is None:
                raise InvalidRequest(f"{name!r} has no canary; say which `model` to promote", param="model")
            return await self._decide(history, history.promoted(history.version(history.canary), share, signature))

        async with self.copying:
            return await self._promote_new(name, source, share, signature, any_base)

    async def _promote_new(
        self, name: str, source: str, share: float | None, signature: Attribution, any_base: bool
    ) -> History:
        await self._latest(name)
        self._library.check_name(name, "name")
        taken = await self._library.fetch(name, source, "model", any_base=any_base)
        version, first = self._version(taken, source, signature), await self._predecessor(name)

        def edit(history: History | None) -> History:
            history = history or History(name)
            if first and not history.trail and first.model.digest != version.digest:
                unsigned = Attribution("", "What the name meant before its first promotion")
                history = history.promoted(self._version(first, None, unsigned), None, unsigned)
            return history.promoted(version, share, signature)

        return await self._change(name, edit, [each.adapter for each in (taken, first) if each])

    async def roll_back(self, name: str, number: int | None, signature: Attribution) -> History:
        history = await self.get(name)
        return await self._decide(history, history.rolled_back(number, signature))

    async def forget(self, name: str, number: int, signature: Attribution) -> History:
        await self.get(name)
        return await self._change(name, lambda history: _existing(name, history).without(number, signature))

    async def delete(self, name: str) -> None:
        if (served := self._library.promoted.get(name)) and self._library.history_elsewhere(served):
            raise InvalidRequest(
                f"{name!r} would come back with {served.adapter_dir}, which has its history; start with that "
                "--adapter-dir to delete it, or with another to let go of it",
                param="name",
            )
        if served and not await self._replica.on_folder(lambda registry: registry.read(key_of(name))):
            await self._library.retire(served)  # its history is lost, and not merely unreadable
            await self._latest(name)  # which ends the fault
        else:
            await self.get(name)
            await self._change(name, lambda history: _existing(name, history).deleted())

    async def load(self, name: str, source: str, *, any_base: bool) -> AdapterRecord:
        """`load_lora_adapter`. It concerns this server alone, unless the name has a history: then it is a promotion."""
        if not ((history := await self._latest(name)) and history.trail) and name not in self._library.promoted:
            async with self.copying:
                return await self._library.load(name, source, any_base=any_base)
        await self.promote(name, source, None, Attribution("", "By load_lora_adapter"), any_base=any_base)
        return self._library.get(name)

    async def _latest(self, name: str) -> History | None:
        return await self._replica.follow(key_of(name))

    async def _predecessor(self, name: str) -> ImportedAdapter | None:
        """What `--adapter` or a load gave the name, so that even the first promotion can be rolled back."""
        history = self._replica.histories.get(key_of(name))
        if (history and history.trail) or not self._library.serves(name):
            return None
        with suppress(AdapterDamaged):  # there is then nothing to roll back to
            files = await self._library.stored(self._library.get(name).digest)
            return await self._library.take(name, files, any_base=True, limited=False)
        return None

    async def _decide(self, before: History, after: History) -> History:
        """For a change whose meaning depends on the state that its caller saw. What it turns to must load."""
        _held = await self._replica.load(after, after.canary or after.trail[-1])

        def edit(history: History | None) -> History:
            if history != before:
                raise InvalidRequest(f"{before.name!r} has just been changed by another call; look at it again")
            return after

        return await self._change(before.name, edit)

    async def _change(
        self, name: str, edit: Callable[[History | None], History], adapters: Iterable[Adapter] = ()
    ) -> History:
        async def change() -> History:
            await self._replica.on_folder(lambda registry: registry.change(name, edit, adapters))
            return await self._replica.follow(key_of(name)) or History(name)

        return await asyncio.shield(change())  # a client who hangs up must not leave it written and not followed

    def _version(self, taken: ImportedAdapter, source: str | None, signature: Attribution) -> Version:
        model, record = taken.model, taken.record
        job = self._store.jobs.get(model.job or "")
        trained = (record.data_sha256, record.validation_sha256, record.steps, record.settings) if record else ()
        origin = Origin(source, model.job, job.training_file if job else None, *trained)
        return Version(model.digest, model.base_digest, model.rank, origin, signature, int(time.time()))


def _existing(name: str, history: History | None) -> History:
    if history and history.trail:
        return history
    raise NotFound(f"Nothing has been promoted to the name {name!r:.200}", param="name", code="name_not_found")
