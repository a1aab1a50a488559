"""Running a catalog's engines and jobs, for a server or for the Python API."""

import asyncio
from collections.abc import Callable, Sequence

from ltserve.engine.runtimes import Runtime
from ltserve.host.tasks import race
from ltserve.serving.catalog import Catalog
from ltserve.serving.data.store import Store
from ltserve.spec.options import ServerOptions
from ltserve.text.model import TemplateChoice


class Hosting:
    def __init__(self, sources: Sequence[str], options: ServerOptions) -> None:
        """Reads the files that `options` name now, so that a mistake in them shows before a long compile."""
        self._sources, self._options = sources, options
        self._template = TemplateChoice.read(options.chat_template, options.template_date)
        self._store = Store(options.data_dir, options.max_disk)

    async def run(
        self, runtimes: Sequence[Runtime], on_open: Callable[[Catalog], None], on_ready: Callable[[Catalog], None]
    ) -> None:
        """Until cancelled, or until a model cannot be served. Once it is open, requests queue for the workers."""

        async def offer() -> None:
            # The tokenizers load while the workers do.
            arguments = runtimes, self._sources, self._store, self._template, self._options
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
                await race(workspace.runner.run(), workspace.housekeeping.run())
            await asyncio.Event().wait()

        await race(*(runtime.run() for runtime in runtimes), offer())
