"""Runs the models' engines and the background tasks, for the server and for the Python API."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from ltserve.engine.runtimes import Runtime
from ltserve.host.mounts import Mount
from ltserve.host.tasks import race
from ltserve.serving.catalog import Catalog
from ltserve.serving.storage import folders
from ltserve.serving.storage.store import DataStore
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import ServerOptions
from ltserve.text.model import TemplateChoice

log = logging.getLogger("ltserve")


class Hosting:
    def __init__(self, sources: Sequence[str], options: ServerOptions, *, temporary: bool = False) -> None:
        """Read the files that `options` name right away, so that a mistake shows before a long compile.

        With `temporary`, the data folder is a temporary one that is deleted on exit.
        """
        self._sources, self._options, self._temporary = sources, options, temporary
        self._template = TemplateChoice.read(options.chat_template, options.template_date)
        if (shared := options.adapter_dir) and not Mount(shared).call(shared.is_dir):
            raise LtserveError(f"--adapter-dir {shared} is not a folder")
        self._store = DataStore(options.data_dir, options.max_disk) if options.data_dir else None

    async def run(
        self, runtimes: Sequence[Runtime], on_open: Callable[[Catalog], None], on_ready: Callable[[Catalog], None]
    ) -> None:
        """Run until cancelled or a model fails. Requests queue from `on_open`, and are served from `on_ready`."""

        def open_store(base_digest: str) -> DataStore:
            if self._temporary:
                return cleanup.enter_context(folders.temporary_store())
            store = self._store or folders.default_store(base_digest, self._options.max_disk)
            log.info("Data folder: %s", store.folder)
            return store

        async def open_catalog() -> None:
            # The tokenizers load while the workers do.
            arguments = runtimes, self._sources, open_store, self._template, self._options
            catalog = await asyncio.to_thread(Catalog, *arguments)
            if workspace := catalog.workspace:
                await workspace.adapters.load_static()
                await workspace.follower.start()
            on_open(catalog)
            # A request's adapter version is fixed when it is queued, so promotions are followed while the workers load.
            await race(run_background_tasks(catalog), *([workspace.follower.run()] if workspace else []))

        async def run_background_tasks(catalog: Catalog) -> None:
            await catalog.ready()
            on_ready(catalog)
            if workspace := catalog.workspace:
                await race(workspace.runner.run(), workspace.housekeeping.run(), workspace.integrity.run())
            await asyncio.Event().wait()

        with ExitStack() as cleanup:
            await race(*(runtime.run() for runtime in runtimes), open_catalog())
