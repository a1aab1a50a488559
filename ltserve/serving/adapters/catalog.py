"""Adapters by name. Each is copied into the data folder as it is loaded, so a request keeps the version that it began
with, through a replacement, a preemption or a lost worker, whatever happens to the folder that it came from.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ltserve.engine.engine import Engine
from ltserve.host import allocator
from ltserve.host.mounts import Mount
from ltserve.package.adapter import FILE_LIMITS, AdapterFiles, TrainingRecord, other_base
from ltserve.serving.adapters.integrity import IntegrityChecker, damage_report
from ltserve.serving.adapters.registry import NameRegistry
from ltserve.serving.storage.records import AdapterRecord
from ltserve.serving.storage.store import DataStore
from ltserve.spec.errors import InvalidRequest, LtserveError, NotFound, StorageFailed
from ltserve.spec.options import ServerOptions
from ltserve.spec.request import Adapter
from ltserve.text.compatibility import check_adapter
from ltserve.text.template import check_templates

JOB_PREFIX = "ft:"
MAX_NAME, MAX_MODELS = 256, 100_000
UNLOAD_SECONDS = 300

log = logging.getLogger("ltserve")


class ImportedAdapter(NamedTuple):
    model: AdapterRecord
    adapter: Adapter  # the copy lasts while this is held, or a row names it
    record: TrainingRecord | None


class Selection(NamedTuple):
    """What answers a request. For the base model, all of it is empty."""

    model: AdapterRecord | None
    adapter: Adapter | None
    templates: Mapping[str, str]  # the adapter's own


BASE = Selection(None, None, {})


class AdapterCatalog:
    def __init__(self, store: DataStore, engine: Engine, base_name: str, options: ServerOptions) -> None:
        self._store, self._engine, self._base_name, self._options = store, engine, base_name, options
        self._base_digest = engine.manifest.weights_digest
        self._flagged: dict[str, ImportedAdapter] = {}  # by --adapter; these are not stored
        self._reading = asyncio.Lock()  # one adapter at a time is in memory
        self.promoted = {name: model for name, model in store.models.items() if model.version}
        self.names_mount = Mount(options.adapter_dir or store.folder)
        self.integrity = IntegrityChecker(store, self.names_mount, NameRegistry(self.names_mount.folder).versions)

    async def add_flagged(self) -> None:
        """Loads each --adapter, and lets go of the names that were followed in another --adapter-dir."""
        for model in self.promoted.values():
            if self._options.adapter_dir and self.history_elsewhere(model):
                await self.retire(model)
        for name, folder in self._options.adapters.items():
            try:
                self.check_name(name, "lora_name")
                files = await (mount := Mount(folder)).run(partial(AdapterFiles.read, folder))
                taken = self._flagged[name] = await self.take(name, files, limited=False)
            except LtserveError as error:
                raise LtserveError(f"--adapter {name}: {error}") from None
            self.integrity.sources[taken.model.digest] = mount
            unchanged = taken.model.digest, files.digest_without_templates  # format 1 has the latter
            # A name whose history is out of reach gives way to a new --adapter, but not to the one that it replaced.
            if name in self.promoted and not self.history_elsewhere(self.promoted[name]):
                log.warning("--adapter %s is not served: that name has a history, which decides", name)
            elif (stored := self._store.models.get(name)) and stored.replaces not in unchanged:
                await self._store.run(partial(self._store.commit, delete=[stored]))
                self._note(name)

    def history_elsewhere(self, model: AdapterRecord) -> bool:
        """Whether a name was followed in a shared folder that this server has not been given."""
        shared = self._options.adapter_dir
        return model.adapter_dir not in (None, shared and shared.as_uri())

    def served(self) -> list[AdapterRecord]:
        models = {name: taken.model for name, taken in self._flagged.items()} | self._store.models
        return [model for model in models.values() if model.loaded and not self._misfit(model)]

    def damage(self, *, of_jobs: bool = True) -> dict[str, str]:
        """A report for each served adapter that is damaged, by its name."""
        damaged = self.integrity.damaged
        found = (model for model in (self.served() if damaged else []) if model.digests & damaged)
        return {model.id: damage_report(f"The model {model.id!r}") for model in found if of_jobs or not model.job}

    def has(self, name: str) -> bool:
        return (model := self._find(name)) is not None and model.loaded

    def serves(self, name: str) -> bool:
        return (model := self._find(name)) is not None and model.loaded and not self._misfit(model)

    def get(self, name: str) -> AdapterRecord:
        model = self._find(name)
        if not model or not model.loaded:
            raise NotFound(
                f"The model {name!r:.200} does not exist; this server has {self._base_name!r}, "
                "and the adapters that /v1/models lists",
                param="model",
                code="model_not_found",
            )
        if misfit := self._misfit(model):
            raise InvalidRequest(f"The model {name!r} cannot be served: {misfit}", param="model")
        return model

    def resolve(self, name: str | None) -> Adapter | None:
        """None is the base. A canary is passed over."""
        return self._store.adapter(self.get(name).digest) if name and name != self._base_name else None

    async def choose(self, name: str | None, user: str | None) -> Selection:
        """The version that answers one request. With no `user` at all, a canary is passed over."""
        if not name or name == self._base_name:
            return BASE
        model = self.get(name) if user is None else self.get(name).for_user(user)
        adapter = self._store.adapter(model.digest)
        return Selection(model, adapter, await self.integrity.check(adapter))

    async def load(self, name: str, source: str, *, any_base: bool) -> AdapterRecord:
        again = self._store.models.get(name) if name == source and name.startswith(JOB_PREFIX) else None
        if not again:
            self.check_name(name, "lora_name")
        model, _held, _ = await self.fetch(name, source, "lora_path", any_base=any_base)
        model = replace(again, loaded=True, base_digest=model.base_digest) if again else replace(model, job=None)
        await self.put(model)
        return model

    async def fetch(self, name: str, source: str, param: str, *, any_base: bool) -> ImportedAdapter:
        """`source` is a job's model, or a path within --adapter-dir."""
        trained = self._store.models.get(source) if source.startswith(JOB_PREFIX) else None
        try:
            files = await (self.stored(trained.digest) if trained else self._read_shared(source))
            taken = await self.take(name, files, any_base=any_base)
        except StorageFailed:
            raise
        except LtserveError as error:
            raise InvalidRequest(f"Cannot load {source!r:.200}: {error}", param=param) from None
        return taken._replace(model=replace(taken.model, job=trained.job if trained else None))

    async def put(self, model: AdapterRecord) -> bool:
        """Returns whether that changed anything."""
        model = replace(model, replaces=self._flagged_digest(model.id))

        def commit() -> None:
            if model.id in self.promoted and not model.version and model.loaded:
                raise InvalidRequest(f"{model.id!r} has just been promoted; try again", param="lora_name")
            self._store.commit([model])
            self._note(model.id)
            self._store.sweep()

        if changed := model != self._store.models.get(model.id):
            await self._store.run(commit)
        return changed

    async def unload(self, name: str) -> None:
        """Returns once its running requests have ended, or after UNLOAD_SECONDS."""
        model = self._find(name)
        if not model or not model.loaded:
            raise NotFound(f"No adapter {name!r:.200} is loaded", param="lora_name", code="model_not_found")
        self._check_local(model, "lora_name")
        adapter = self._store.adapter(model.digest)
        await self.retire(model, keep=bool(model.job))
        users, deadline = self._engine.requests_using(adapter), time.monotonic() + UNLOAD_SECONDS
        while users and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            users = [sequence for sequence in users if not sequence.done]

    async def delete(self, name: str) -> None:
        """Its files for download go too."""
        if name == self._base_name:
            raise InvalidRequest("The base model cannot be deleted", param="model")
        self._check_local(model := self._find(name) or self.get(name), "model")
        await self.retire(model)

    async def retire(self, model: AdapterRecord, *, keep: bool = False) -> None:
        def delete() -> None:
            self._store.commit(delete=self._store.with_parts([model]) if model.id in self._store.models else [])
            self._note(model.id)
            self._store.sweep()

        if keep:
            await self.put(replace(model, loaded=False))
        elif model.id in self._flagged:
            await self.put(replace(self._flagged[model.id].model, loaded=False))
        else:
            await self._store.run(delete)

    async def stored(self, digest: str) -> AdapterFiles:
        """The files of an adapter in the data folder, repaired if need be."""
        await self.integrity.check(adapter := self._store.adapter(digest))
        return await asyncio.to_thread(AdapterFiles.of, adapter)

    async def take(
        self, name: str, files: AdapterFiles, *, any_base: bool = False, limited: bool = True
    ) -> ImportedAdapter:
        """Checks an adapter and copies it in. It must fit --max-disk if it is `limited`."""

        def read() -> tuple[AdapterRecord, TrainingRecord | None, int]:
            lora = files.decode(self._engine.native.projections)
            check_templates(files.templates)
            if not (any_base or self._options.allow_base_mismatch):
                check_adapter(files, self._engine.manifest.name, self._engine.files)
            base = lora.record.base_digest if lora.record and not any_base else self._base_digest
            self.check(model := AdapterRecord(name, int(time.time()), files.digest, base, lora.rank))
            files.write(draft)
            return model, lora.record, len(files.weights)

        def place() -> Adapter:
            path = Path((adapter := self._store.adapter(model.digest)).folder)
            if limited and not path.exists():
                self._store.claim(size)
            self._store.place(draft, path)
            return adapter

        async with self._reading, self._store.draft() as draft:
            model, record, size = await asyncio.to_thread(read)
            allocator.trim()
            adapter = await self._store.run(place)
        self.integrity.damaged.discard(model.digest)
        return ImportedAdapter(model, adapter, record)

    def check(self, model: AdapterRecord) -> None:
        if misfit := self._misfit(model):
            raise LtserveError(misfit)

    def _find(self, name: str) -> AdapterRecord | None:
        return self._store.models.get(name) or (self._flagged[name].model if name in self._flagged else None)

    def _flagged_digest(self, name: str) -> str | None:
        return self._flagged[name].model.digest if name in self._flagged else None

    def _note(self, name: str) -> None:
        """On the store's thread, so `promoted` is replaced whole: the event loop may be going through it."""
        if (model := self._store.models.get(name)) and model.version:
            self.promoted = self.promoted | {name: model}
        elif name in self.promoted:
            self.promoted = {key: each for key, each in self.promoted.items() if key != name}

    def _check_local(self, model: AdapterRecord, param: str) -> None:
        if model.version:
            raise InvalidRequest(
                f"{model.id!r} has a history, which all replicas follow; roll it back, or delete it under /v1/names",
                param=param,
            )

    def _misfit(self, model: AdapterRecord) -> str | None:
        capacity = self._engine.capacity
        if not capacity.adapter_slots:
            return "this server has no adapter slots; see --max-adapters"
        if model.base_digest != self._base_digest and not self._options.allow_base_mismatch:
            return other_base(model.base_digest, self._base_digest)
        if model.rank > capacity.max_lora_rank:
            return f"its rank is {model.rank}, over the {capacity.max_lora_rank} of --max-lora-rank"
        return None

    def check_name(self, name: str, param: str) -> None:
        if (
            not 0 < len(name) <= MAX_NAME
            or not name.isprintable()
            or name in self._options.served_model_names
            or name.startswith(JOB_PREFIX)
        ):
            raise InvalidRequest(
                f"An adapter cannot be named {name!r:.100}: a name has 1 to {MAX_NAME} printable characters, "
                f"is not a served model's, and does not start with {JOB_PREFIX!r}",
                param=param,
            )
        if name not in self._store.models and len(self._store.models) >= MAX_MODELS:
            raise InvalidRequest(f"This server has {MAX_MODELS} adapters; delete some first", param=param)

    async def _read_shared(self, source: str) -> AdapterFiles:
        if source.startswith(JOB_PREFIX):
            raise LtserveError("no job on this server has that model; ask the replica that trained it")
        if not (root := self._options.adapter_dir):
            raise LtserveError("it is no job's model, and paths need a server started with --adapter-dir")
        return await self.names_mount.run(lambda: _read_within(root, source))


def _read_within(root: Path, source: str) -> AdapterFiles:
    try:
        folder = (root / source).resolve()
        if not all((folder / name).resolve().is_relative_to(root.resolve()) for name in (".", *FILE_LIMITS)):
            raise LtserveError("it leads outside --adapter-dir")
        return AdapterFiles.read(folder)
    except (OSError, ValueError, RuntimeError) as error:
        raise LtserveError(f"it cannot be read: {error!s:.200}") from None
