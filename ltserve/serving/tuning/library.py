"""Adapters by name. Each is copied into the data folder as it is loaded, so a request keeps the version that it began
with, through a replacement, a preemption or a lost worker, whatever happens to the folder that it came from.
"""

import asyncio
import time
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ltserve.engine.engine import Engine
from ltserve.host import allocator
from ltserve.package.adapter import AdapterFiles, other_base
from ltserve.package.sources import ADAPTER, ADAPTER_WEIGHTS
from ltserve.serving.data.records import Model
from ltserve.serving.data.store import Store
from ltserve.spec.errors import InvalidRequest, LtserveError, NotFound, StorageFailed
from ltserve.spec.options import ServerOptions
from ltserve.spec.request import Adapter

JOB_PREFIX = "ft:"
MAX_NAME, MAX_MODELS = 256, 100_000
UNLOAD_SECONDS = 300


class Library:
    def __init__(self, store: Store, engine: Engine, base_name: str, options: ServerOptions) -> None:
        self._store, self._engine, self._base_name, self._options = store, engine, base_name, options
        self._base_digest = engine.manifest.weights_digest
        self._flagged: dict[str, tuple[Model, Adapter]] = {}  # by --adapter; these are not stored
        self._reading = asyncio.Lock()  # one adapter at a time is in memory

    async def add_flagged(self) -> None:
        for name, folder in self._options.adapters.items():
            try:
                self._check_name(name)
                model, _ = self._flagged[name] = await self.take(name, folder)
            except LtserveError as error:
                raise LtserveError(f"--adapter {name}: {error}") from None
            if (stored := self._store.models.get(name)) and stored.replaces != model.digest:
                await self._store.run(partial(self._store.commit, delete=[stored]))

    def served(self) -> list[Model]:
        models = {name: model for name, (model, _) in self._flagged.items()} | self._store.models
        return [model for model in models.values() if model.loaded and not self._misfit(model)]

    def has(self, name: str) -> bool:
        return (model := self._find(name)) is not None and model.loaded

    def get(self, name: str) -> Model:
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
        """None is the base."""
        return self._store.adapter(self.get(name).digest) if name and name != self._base_name else None

    async def load(self, name: str, source: str, *, any_base: bool) -> Model:
        """`source` is a job's model, or a path within --adapter-dir."""
        trained = self._store.models.get(source) if source.startswith(JOB_PREFIX) else None
        if not (trained and name == source):
            self._check_name(name)
        try:
            folder = Path(self._store.adapter(trained.digest).folder) if trained else self._within_folder(source)
            model, _held = await self.take(name, folder, any_base=any_base)
        except StorageFailed:
            raise
        except LtserveError as error:
            raise InvalidRequest(f"Cannot load {source!r:.200}: {error}", param="lora_path") from None
        if trained and name == source:
            model = replace(trained, loaded=True, base_digest=model.base_digest)
        await self._change(replace(model, replaces=self._flagged_digest(name)))
        return model

    async def unload(self, name: str) -> None:
        """Returns once its running requests have ended, or after UNLOAD_SECONDS."""
        model = self._find(name)
        if not model or not model.loaded:
            raise NotFound(f"No adapter {name!r:.200} is loaded", param="lora_name", code="model_not_found")
        adapter = self._store.adapter(model.digest)
        await self._retire(model, keep=bool(model.job))
        users, deadline = self._engine.requests_using(adapter), time.monotonic() + UNLOAD_SECONDS
        while users and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            users = [sequence for sequence in users if not sequence.done]

    async def delete(self, name: str) -> None:
        """Its files for download go too."""
        if name == self._base_name:
            raise InvalidRequest("The base model cannot be deleted", param="model")
        await self._retire(self._find(name) or self.get(name), keep=False)

    async def take(self, name: str, folder: Path, *, any_base: bool = False) -> tuple[Model, Adapter]:
        """Checks an adapter and copies it in. The copy lasts while the result is held, or a row names it."""

        def read() -> Model:
            try:
                files = AdapterFiles.read(folder)
            except OSError as error:
                raise LtserveError(str(error)) from None
            lora = files.decode(self._engine.native.projections)
            base = lora.record.base_digest if lora.record and not any_base else self._base_digest
            model = Model(name, int(time.time()), files.digest, base, lora.rank)
            if misfit := self._misfit(model):
                raise LtserveError(misfit)
            files.write(draft)
            return model

        def place() -> Adapter:
            adapter = self._store.adapter(model.digest)
            self._store.place(draft, Path(adapter.folder))
            return adapter

        async with self._reading, self._store.draft() as draft:
            model = await asyncio.to_thread(read)
            allocator.trim()
            return model, await self._store.run(place)

    def _find(self, name: str) -> Model | None:
        return self._store.models.get(name) or (self._flagged[name][0] if name in self._flagged else None)

    def _flagged_digest(self, name: str) -> str | None:
        return self._flagged[name][0].digest if name in self._flagged else None

    async def _change(self, model: Model) -> None:
        await self._store.run(lambda: self._store.commit([model]))
        await self._store.run(self._store.sweep)

    async def _retire(self, model: Model, *, keep: bool) -> None:
        if keep or model.id in self._flagged:
            return await self._change(replace(model, loaded=False, replaces=self._flagged_digest(model.id)))

        def delete() -> None:
            parts = [file for file in self._store.files.values() if file.model == model.id]
            self._store.commit(delete=[model, *parts] if model.id in self._store.models else [])
            self._store.sweep()

        return await self._store.run(delete)

    def _misfit(self, model: Model) -> str | None:
        capacity = self._engine.capacity
        if not capacity.adapter_slots:
            return "this server has no adapter slots; see --max-adapters"
        if model.base_digest != self._base_digest and not self._options.allow_base_mismatch:
            return other_base(model.base_digest, self._base_digest)
        if model.rank > capacity.max_lora_rank:
            return f"its rank is {model.rank}, over the {capacity.max_lora_rank} of --max-lora-rank"
        return None

    def _check_name(self, name: str) -> None:
        if (
            not 0 < len(name) <= MAX_NAME
            or not name.isprintable()
            or name in self._options.served_model_names
            or name.startswith(JOB_PREFIX)
        ):
            raise InvalidRequest(
                f"An adapter cannot be named {name!r:.100}: a name has 1 to {MAX_NAME} printable characters, "
                f"is not a served model's, and does not start with {JOB_PREFIX!r}",
                param="lora_name",
            )
        if name not in self._store.models and len(self._store.models) >= MAX_MODELS:
            raise InvalidRequest(f"This server has {MAX_MODELS} adapters; delete some first", param="lora_name")

    def _within_folder(self, source: str) -> Path:
        if not (root := self._options.adapter_dir):
            raise LtserveError("it is no job's model, and paths need a server started with --adapter-dir")
        try:
            folder = (root / source).resolve()
            paths = folder, (folder / ADAPTER).resolve(), (folder / ADAPTER_WEIGHTS).resolve()
        except (OSError, ValueError, RuntimeError) as error:
            raise LtserveError(f"it is not a path: {error!s:.200}") from None
        if not all(path.is_relative_to(root.resolve()) for path in paths):
            raise LtserveError("it leads outside --adapter-dir")
        return folder
