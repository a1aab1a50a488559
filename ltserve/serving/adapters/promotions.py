"""Changes what a name points to. A change is checked, written to the registry, and then followed like any other."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from ltserve.package.adapter import AdapterFiles
from ltserve.serving.adapters.catalog import AdapterCatalog, ImportedAdapter
from ltserve.serving.adapters.follower import NameFollower
from ltserve.serving.adapters.history import Attribution, History, Origin, Version
from ltserve.serving.adapters.integrity import AdapterDamaged
from ltserve.serving.adapters.registry import key_of
from ltserve.serving.storage.records import AdapterRecord
from ltserve.serving.storage.store import DataStore
from ltserve.spec.errors import InvalidRequest, LtserveError, NotFound, StorageFailed
from ltserve.spec.request import Adapter


class Promotions:
    def __init__(self, store: DataStore, catalog: AdapterCatalog, follower: NameFollower) -> None:
        self._store, self._catalog, self._follower = store, catalog, follower
        self.copying = asyncio.Lock()  # held while an adapter gets a new name, which a cascading delete must not miss

    async def all(self) -> list[History]:
        await self._follower.catch_up()
        served = self._catalog.promoted.values()
        await self._catalog.integrity.check_all(digest for model in served for digest in model.digests)
        return sorted((each for each in self._follower.histories.values() if each.trail), key=lambda each: each.name)

    async def get(self, name: str) -> History:
        if not (history := await self._latest(name)) and (error := self._follower.faults.get(key_of(name))):
            raise StorageFailed(error)
        if served := self._catalog.promoted.get(name):
            await self._catalog.integrity.check_all(served.digests)
        return _existing(name, history)

    async def promote(
        self, name: str, source: str | None, share: float | None, attribution: Attribution, *, any_base: bool = False
    ) -> History:
        """Without a `source`, this gives the canary a new `share`, or makes it live if that is None too."""
        if source is None:
            history = await self.get(name)
            if history.canary is None:
                raise InvalidRequest(f"{name!r} has no canary; say which `model` to promote", param="model")
            after = history.promoted(history.version(history.canary), share, attribution)
            return await self._compare_and_set(history, after)

        async with self.copying:
            await self._latest(name)
            self._catalog.check_name(name, "name")
            source = self._model_of(source)
            imported = await self._catalog.import_version(name, source, any_base=any_base)
            version, first = self._version(imported, source, attribution), await self._predecessor(name)

            def edit(history: History | None) -> History:
                history = history or History(name)
                if first and not history.trail and first.model.digest != version.digest:
                    unsigned = Attribution("", "What the name meant before its first promotion")
                    history = history.promoted(self._version(first, None, unsigned), None, unsigned)
                return history.promoted(version, share, attribution)

            return await self._change(name, edit, [each.adapter for each in (imported, first) if each and each.adapter])

    async def roll_back(self, name: str, number: int | None, attribution: Attribution) -> History:
        history = await self.get(name)
        return await self._compare_and_set(history, history.rolled_back(number, attribution))

    async def forget(self, name: str, number: int, attribution: Attribution) -> History:
        await self.get(name)
        return await self._change(name, lambda history: _existing(name, history).without(number, attribution))

    async def delete(self, name: str) -> None:
        if (served := self._catalog.promoted.get(name)) and self._catalog.history_elsewhere(served):
            raise InvalidRequest(
                f"{name!r} would come back with {served.adapter_dir}, which has its history; start with that "
                "--adapter-dir to delete it, or with another to drop it from this server",
                param="name",
            )
        if served and not await self._follower.run_on_registry(lambda registry: registry.read(key_of(name))):
            await self._catalog.retire(served)  # its history is missing, and not merely unreadable
            await self._latest(name)  # clears the name's error
        else:
            await self.get(name)
            await self._change(name, lambda history: _existing(name, history).deleted())

    async def load(self, name: str, source: str, *, any_base: bool) -> AdapterRecord:
        """Implements `load_lora_adapter`: a load on this server alone, or a promotion if the name has a history."""
        if not ((history := await self._latest(name)) and history.trail) and name not in self._catalog.promoted:
            async with self.copying:
                return await self._catalog.load(name, source, any_base=any_base)
        await self.promote(name, source, None, Attribution("", "By load_lora_adapter"), any_base=any_base)
        return self._catalog.get(name)

    async def files(self, digest: str) -> AdapterFiles:
        """The files of any name's version."""
        await self._follower.catch_up()
        if not any(digest in history.digests for history in self._follower.histories.values()):
            raise NotFound(f"No name has a version with the digest {digest!r:.200}", param="digest")
        try:
            return await self._follower.intact_copy(digest)
        except LtserveError as error:
            raise StorageFailed(f"This version cannot be read: {error}") from None

    def _model_of(self, source: str) -> str:
        """The fine-tuned model of the job, if `source` is a job's id."""
        if not (job := self._store.jobs.get(source)):
            return source
        if job.status != "succeeded":
            raise InvalidRequest(f"The job {job.id} has no model, since its status is {job.status!r}", param="model")
        return job.name

    async def _latest(self, name: str) -> History | None:
        return await self._follower.follow(key_of(name))

    async def _predecessor(self, name: str) -> ImportedAdapter | None:
        """The adapter that --adapter or a load gave the name, so that even the first promotion can be rolled back."""
        history = self._follower.histories.get(key_of(name))
        if (history and history.trail) or not self._catalog.serves(name) or not self._catalog.get(name).digest:
            return None
        with suppress(AdapterDamaged):  # there is then nothing to roll back to
            files = await self._catalog.read_files(self._catalog.get(name).digest)
            return await self._catalog.import_files(name, files, any_base=True, limited=False)
        return None

    async def _compare_and_set(self, before: History, after: History) -> History:
        """Stores `after` if the history is still `before`, and if the version that it switches to loads."""
        _held = await self._follower.load(after, after.canary or after.trail[-1])

        def edit(history: History | None) -> History:
            if history != before:
                raise InvalidRequest(f"Another request has just changed {before.name!r}; check it and try again")
            return after

        return await self._change(before.name, edit)

    async def _change(
        self, name: str, edit: Callable[[History | None], History], adapters: Iterable[Adapter] = ()
    ) -> History:
        async def change() -> History:
            await self._follower.run_on_registry(lambda registry: registry.change(name, edit, adapters))
            return await self._follower.follow(key_of(name)) or History(name)

        return await asyncio.shield(change())  # a client's disconnect must not leave it written but not applied

    def _version(self, imported: ImportedAdapter, source: str | None, attribution: Attribution) -> Version:
        model, record = imported.model, imported.record
        job = self._store.jobs.get(model.job or "")
        trained = (record.data_sha256, record.validation_sha256, record.steps, record.settings) if record else ()
        origin = Origin(source, model.job, job.training_file if job else None, *trained)
        return Version(model.digest, model.base_digest, model.rank, origin, attribution, int(time.time()))


def _existing(name: str, history: History | None) -> History:
    if history and history.trail:
        return history
    raise NotFound(f"Nothing has been promoted to the name {name!r:.200}", param="name", code="name_not_found")
