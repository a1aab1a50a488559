"""Running a catalog's engines and jobs, for a server or for the Python API."""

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
        """Reads the files that `options` name now, so that a mistake in them shows before a long compile.

        If it is `temporary`, nothing that it stores is kept.
        """
        self._sources, self._options, self._temporary = sources, options, temporary
        self._template = TemplateChoice.read(options.chat_template, options.template_date)
        if (shared := options.adapter_dir) and not Mount(shared).call(shared.is_dir):
            raise LtserveError(f"--adapter-dir {shared} is not a folder")
        self._store = DataStore(options.data_dir, options.max_disk) if options.data_dir else None

    async def run(
        self, runtimes: Sequence[Runtime], on_open: Callable[[Catalog], None], on_ready: Callable[[Catalog], None]
    ) -> None:
        """Until cancelled, or until a model cannot be served. Once it is open, requests queue for the workers."""

        def open_store(base_digest: str) -> DataStore:
            if self._temporary:
                return clean_up.enter_context(folders.temporary_store())
            store = self._store or folders.default_store(base_digest, self._options.max_disk)
            log.info("Data folder: %s", store.folder)
            return store

        async def offer() -> None:
            # The tokenizers load while the workers do.
            arguments = runtimes, self._sources, open_store, self._template, self._options
            catalog = await asyncio.to_thread(Catalog, *arguments)
            if workspace := catalog.workspace:
                await workspace.library.add_flagged()
                await workspace.replica.start()
            on_open(catalog)
            # A request gets its version as it joins the queue, so names are followed while the workers load.
            await race(work(catalog), *([workspace.replica.run()] if workspace else []))

        async def work(catalog: Catalog) -> None:
            await catalog.ready()
            on_ready(catalog)
            if workspace := catalog.workspace:
                await race(workspace.runner.run(), workspace.housekeeping.run(), workspace.integrity.run())
            await asyncio.Event().wait()

        with ExitStack() as clean_up:
            await race(*(runtime.run() for runtime in runtimes), offer())
