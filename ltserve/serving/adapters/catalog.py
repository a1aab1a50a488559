"""The adapters that this server serves, by name.

Each is copied into the data folder when it is loaded. A request therefore keeps the version that it began with through
a replacement, a preemption or a worker crash, whatever happens to the source folder.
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
from ltserve.package.adapter import FILE_LIMITS, AdapterFiles, TrainingRecord, base_mismatch_message
from ltserve.package.sources import ADAPTER
from ltserve.serving.adapters.integrity import IntegrityChecker, damage_report
from ltserve.serving.adapters.registry import NameRegistry
from ltserve.serving.storage.records import AdapterRecord
from ltserve.serving.storage.store import DataStore
from ltserve.spec.errors import InvalidRequest, LtserveError, NotFound, StorageFailed
from ltserve.spec.options import ServerOptions
from ltserve.spec.request import Adapter
from ltserve.spec.training import JOB_PREFIX
from ltserve.text.compatibility import check_adapter
from ltserve.text.template import check_templates

MAX_NAME, MAX_MODELS = 256, 100_000
UNLOAD_SECONDS = 300

log = logging.getLogger("ltserve")


class ImportedAdapter(NamedTuple):
    model: AdapterRecord
    adapter: Adapter | None  # the stored copy is kept while this is held, or while a database row refers to it
    record: TrainingRecord | None


class Selection(NamedTuple):
    """The adapter version that serves a request. For the base model by its own name, every field is empty."""

    model: AdapterRecord | None
    adapter: Adapter | None
    templates: Mapping[str, str]  # the adapter's own chat templates


BASE = Selection(None, None, {})


class AdapterCatalog:
    def __init__(self, store: DataStore, engine: Engine, base_name: str, options: ServerOptions) -> None:
        self._store, self._engine, self._base_name, self._options = store, engine, base_name, options
        self._base_digest = engine.manifest.weights_digest
        self._static: dict[str, ImportedAdapter] = {}  # given by --adapter; these have no database row
        self._reading = asyncio.Lock()  # one adapter at a time is in memory
        self.promoted = {name: model for name, model in store.models.items() if model.version}
        self.names_mount = Mount(options.adapter_dir or store.folder)
        self.integrity = IntegrityChecker(store, self.names_mount, NameRegistry(self.names_mount.folder).versions)

    async def load_static(self) -> None:
        """Loads each --adapter, and drops the names whose history is in a different --adapter-dir."""
        for model in self.promoted.values():
            if self._options.adapter_dir and self.history_elsewhere(model):
                await self.retire(model)
        for name, folder in self._options.adapters.items():
            try:
                self.check_name(name, "lora_name")
                files = await (mount := Mount(folder)).run(partial(AdapterFiles.read, folder))
                imported = self._static[name] = await self.import_files(name, files, limited=False)
            except LtserveError as error:
                raise LtserveError(f"--adapter {name}: {error}") from None
            self.integrity.sources[imported.model.digest] = mount
            unchanged = imported.model.digest, files.digest_without_templates  # data format 1 stored the latter
            # A name whose history is unavailable yields to a new --adapter, but not to the one that it replaced.
            if name in self.promoted and not self.history_elsewhere(self.promoted[name]):
                log.warning("--adapter %s is ignored: that name has a history, so its promoted version is served", name)
            elif (stored := self._store.models.get(name)) and stored.replaces not in unchanged:
                await self._store.run(partial(self._store.commit, delete=[stored]))
                self._update_promoted(name)

    def history_elsewhere(self, model: AdapterRecord) -> bool:
        """Whether the name's history is in a shared folder other than this server's --adapter-dir."""
        shared = self._options.adapter_dir
        return model.adapter_dir not in (None, shared and shared.as_uri())

    def served(self) -> list[AdapterRecord]:
        models = {name: imported.model for name, imported in self._static.items()} | self._store.models
        return [model for model in models.values() if model.loaded and not self._incompatibility(model)]

    def damage_reports(self, *, include_jobs: bool = True) -> dict[str, str]:
        """An error message for each served adapter that is damaged, by name."""
        damaged = self.integrity.damaged
        found = (model for model in (self.served() if damaged else []) if model.digests & damaged)
        return {model.id: damage_report(f"The model {model.id!r}") for model in found if include_jobs or not model.job}

    def has(self, name: str) -> bool:
        return (model := self._find(name)) is not None and model.loaded

    def serves(self, name: str) -> bool:
        return (model := self._find(name)) is not None and model.loaded and not self._incompatibility(model)

    def get(self, name: str) -> AdapterRecord:
        model = self._find(name)
        if not model or not model.loaded:
            raise NotFound(
                f"The model {name!r:.200} does not exist; this server has {self._base_name!r}, "
                "and the adapters that /v1/models lists",
                param="model",
                code="model_not_found",
            )
        if reason := self._incompatibility(model):
            raise InvalidRequest(f"The model {name!r} cannot be served: {reason}", param="model")
        return model

    def resolve(self, name: str | None) -> Adapter | None:
        """The name's live adapter, never its canary, or None for the base model."""
        digest = name and name != self._base_name and self.get(name).digest
        return self._store.adapter(digest) if digest else None

    async def choose(self, name: str | None, user: str | None) -> Selection:
        """Picks the version that serves one request. If `user` is None, the canary is never picked."""
        if not name or name == self._base_name:
            return BASE
        model = self.get(name) if user is None else self.get(name).for_user(user)
        if not model.digest:
            return Selection(model, None, {})
        adapter = self._store.adapter(model.digest)
        return Selection(model, adapter, await self.integrity.check(adapter))

    async def load(self, name: str, source: str, *, any_base: bool) -> AdapterRecord:
        reloaded = self._store.models.get(name) if name == source and name.startswith(JOB_PREFIX) else None
        if not reloaded:
            self.check_name(name, "lora_name")
        model, _held, _ = await self.import_source(name, source, "lora_path", any_base=any_base)
        model = replace(reloaded, loaded=True, base_digest=model.base_digest) if reloaded else replace(model, job=None)
        await self.put(model)
        return model

    async def import_version(self, name: str, source: str, *, any_base: bool) -> ImportedAdapter:
        """Like `import_source`, but `source` may also be the base model's name, if no folder has it."""
        root = self._options.adapter_dir
        if source == self._base_name:
            is_folder = await self.names_mount.run((root / source / ADAPTER).exists) if root else False
            if not is_folder:
                return ImportedAdapter(AdapterRecord(name, int(time.time()), "", self._base_digest, 0), None, None)
        return await self.import_source(name, source, "model", any_base=any_base)

    async def import_source(self, name: str, source: str, param: str, *, any_base: bool) -> ImportedAdapter:
        """Imports `source`, which is a fine-tuned model's name or a path within --adapter-dir."""
        trained = self._store.models.get(source) if source.startswith(JOB_PREFIX) else None
        try:
            files = await (self.read_files(trained.digest) if trained else self._read_shared(source))
            imported = await self.import_files(name, files, any_base=any_base)
        except StorageFailed:
            raise
        except LtserveError as error:
            raise InvalidRequest(f"Cannot load {source!r:.200}: {error}", param=param) from None
        return imported._replace(model=replace(imported.model, job=trained.job if trained else None))

    async def put(self, model: AdapterRecord) -> bool:
        """Stores the record, and returns whether that changed anything."""
        model = replace(model, replaces=self._static[model.id].model.digest if model.id in self._static else None)

        def commit() -> None:
            if model.id in self.promoted and not model.version and model.loaded:
                raise InvalidRequest(f"Another request has just promoted {model.id!r}; try again", param="lora_name")
            self._store.commit([model])
            self._update_promoted(model.id)
            self._store.sweep()

        if changed := model != self._store.models.get(model.id):
            await self._store.run(commit)
        return changed

    async def unload(self, name: str) -> None:
        """Stops serving the adapter, then waits up to UNLOAD_SECONDS for its running requests to end."""
        model = self._find(name)
        if not model or not model.loaded:
            raise NotFound(f"No adapter {name!r:.200} is loaded", param="lora_name", code="model_not_found")
        self._check_local(model, "lora_name")
        adapter = self._store.adapter(model.digest)
        await self.retire(model, keep=bool(model.job))
        running, deadline = self._engine.requests_using(adapter), time.monotonic() + UNLOAD_SECONDS
        while running and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            running = [sequence for sequence in running if not sequence.done]

    async def delete(self, name: str) -> None:
        """Deletes the adapter and its downloadable files."""
        if name == self._base_name:
            raise InvalidRequest("The base model cannot be deleted", param="model")
        self._check_local(model := self._find(name) or self.get(name), "model")
        await self.retire(model)

    async def retire(self, model: AdapterRecord, *, keep: bool = False) -> None:
        def delete() -> None:
            self._store.commit(delete=self._store.with_files([model]) if model.id in self._store.models else [])
            self._update_promoted(model.id)
            self._store.sweep()

        if keep:
            await self.put(replace(model, loaded=False))
        elif model.id in self._static:
            await self.put(replace(self._static[model.id].model, loaded=False))
        else:
            await self._store.run(delete)

    async def read_files(self, digest: str) -> AdapterFiles:
        """The files of an adapter in the data folder, repaired if need be."""
        await self.integrity.check(adapter := self._store.adapter(digest))
        return await asyncio.to_thread(AdapterFiles.of, adapter)

    async def import_files(
        self, name: str, files: AdapterFiles, *, any_base: bool = False, limited: bool = True
    ) -> ImportedAdapter:
        """Checks an adapter and copies it into the data folder. If `limited`, it must fit within --max-disk."""

        def read() -> tuple[AdapterRecord, TrainingRecord | None, int]:
            lora = files.decode(self._engine.native.projections)
            check_templates(files.templates)
            if not (any_base or self._options.allow_base_mismatch):
                check_adapter(files, self._engine.manifest.name, self._engine.files)
            base = lora.record.base_digest if lora.record and not any_base else self._base_digest
            self.check(model := AdapterRecord(name, int(time.time()), files.digest, base, lora.rank))
            files.write(temporary)
            return model, lora.record, len(files.weights)

        def place() -> Adapter:
            path = Path((adapter := self._store.adapter(model.digest)).folder)
            if limited and not path.exists():
                self._store.reserve(size)
            self._store.place(temporary, path)
            return adapter

        async with self._reading, self._store.temporary_path() as temporary:
            model, record, size = await asyncio.to_thread(read)
            allocator.trim()
            adapter = await self._store.run(place)
        self.integrity.damaged.discard(model.digest)
        return ImportedAdapter(model, adapter, record)

    def check(self, model: AdapterRecord) -> None:
        if reason := self._incompatibility(model):
            raise LtserveError(reason)

    def _find(self, name: str) -> AdapterRecord | None:
        return self._store.models.get(name) or (self._static[name].model if name in self._static else None)

    def _update_promoted(self, name: str) -> None:
        """Replaces `promoted` whole, since this runs on the store's thread while the event loop may be iterating."""
        if (model := self._store.models.get(name)) and model.version:
            self.promoted = self.promoted | {name: model}
        elif name in self.promoted:
            self.promoted = {key: each for key, each in self.promoted.items() if key != name}

    def _check_local(self, model: AdapterRecord, param: str) -> None:
        if model.version:
            raise InvalidRequest(
                f"{model.id!r} has a history that all replicas share; roll it back, or delete it under /v1/names",
                param=param,
            )

    def _incompatibility(self, model: AdapterRecord) -> str | None:
        capacity = self._engine.capacity
        if model.digest and not capacity.adapter_slots:
            return "this server has no adapter slots; see --max-adapters"
        if model.base_digest != self._base_digest and not self._options.allow_base_mismatch:
            return base_mismatch_message(model.base_digest, self._base_digest)
        if model.rank > capacity.highest_rank:
            return f"its rank is {model.rank}, and all the slots hold {capacity.highest_rank}; raise --max-lora-rank"
        return None

    def check_name(self, name: str, param: str) -> None:
        if (
            not 0 < len(name) <= MAX_NAME
            or not name.isprintable()
            or name in self._options.served_model_names
            or name.startswith(JOB_PREFIX)
        ):
            raise InvalidRequest(
                f"An adapter cannot be named {name!r:.100}: a name must have 1 to {MAX_NAME} printable characters, "
                f"differ from the served model names, and not start with {JOB_PREFIX!r}",
                param=param,
            )
        if name not in self._store.models and len(self._store.models) >= MAX_MODELS:
            raise InvalidRequest(f"This server is at its limit of {MAX_MODELS} adapters; delete some", param=param)

    async def _read_shared(self, source: str) -> AdapterFiles:
        if source.startswith(JOB_PREFIX):
            raise LtserveError("this server has no fine-tuned model of that name; ask the replica that trained it")
        if not (root := self._options.adapter_dir):
            raise LtserveError("it is not a fine-tuned model; to load a path, start the server with --adapter-dir")
        return await self.names_mount.run(lambda: _read_within(root, source))


def _read_within(root: Path, source: str) -> AdapterFiles:
    try:
        folder = (root / source).resolve()
        if not all((folder / name).resolve().is_relative_to(root.resolve()) for name in (".", *FILE_LIMITS)):
            raise LtserveError("it leads outside --adapter-dir")
        return AdapterFiles.read(folder)
    except (OSError, ValueError, RuntimeError) as error:
        raise LtserveError(f"it cannot be read: {error!s:.200}") from None
