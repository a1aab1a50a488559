"""What a server keeps around its first language model: files, jobs, names, batches and stored responses."""

import asyncio
from pathlib import Path

from ltserve.serving.batches.book import Batches
from ltserve.serving.data.files import Files
from ltserve.serving.data.store import Store
from ltserve.serving.housekeeping import Housekeeping
from ltserve.serving.names.promotions import Promotions
from ltserve.serving.names.replica import Replica
from ltserve.serving.responses.archive import Archive
from ltserve.serving.service import Service
from ltserve.serving.tuning.jobs import Jobs
from ltserve.serving.tuning.library import Library
from ltserve.serving.tuning.runner import Runner
from ltserve.spec.options import ServerOptions


class Workspace:
    def __init__(self, service: Service, store: Store, library: Library, options: ServerOptions) -> None:
        self.service, self.store, self.library = service, store, library
        self.integrity = library.integrity
        self.files, self.batches = Files(store), Batches(store)
        self.responses = Archive(store, options.keep_responses)
        self.replica = Replica(store, self.library, options)
        self.names = Promotions(store, self.library, self.replica)
        self.housekeeping = Housekeeping(store, self.files, self.responses, self.replica, self.names, options)
        self.jobs = Jobs(store, service.engine, self.library, service.name)
        self.runner = Runner(store, service.engine, service.text, self.files, self.library, self.jobs)

    @property
    def faults(self) -> list[str]:
        """Why any name is not served as it was promoted, or any adapter not at all."""
        return [*self.replica.faults.values(), *self.library.damage().values()]

    async def checked_path(self, file_id: str) -> Path:
        """Where a file is, once it is known to be intact."""
        folder, name, *_ = self.files.get(file_id).path.split("/")
        if folder == "adapters":
            await self.integrity.check(self.store.adapter(name))
        return await asyncio.to_thread(self.files.checked_path, file_id)
