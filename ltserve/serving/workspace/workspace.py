"""The stateful services of a server's first language model: files, jobs, names, batches and stored responses."""

import asyncio
from pathlib import Path

from ltserve.serving.adapters.catalog import AdapterCatalog
from ltserve.serving.adapters.follower import NameFollower
from ltserve.serving.adapters.promotions import Promotions
from ltserve.serving.batches.service import BatchService
from ltserve.serving.finetuning.jobs import JobService
from ltserve.serving.finetuning.runner import JobRunner
from ltserve.serving.generation.language import LanguageService
from ltserve.serving.responses.chats import ChatStore
from ltserve.serving.responses.store import ResponseStore
from ltserve.serving.storage.files import FileService
from ltserve.serving.storage.store import DataStore
from ltserve.serving.workspace.housekeeping import Housekeeping
from ltserve.spec.options import ServerOptions


class Workspace:
    def __init__(
        self, service: LanguageService, store: DataStore, adapters: AdapterCatalog, options: ServerOptions
    ) -> None:
        self.service, self.store, self.adapters = service, store, adapters
        self.integrity = adapters.integrity
        self.files, self.batches = FileService(store), BatchService(store)
        self.responses = ResponseStore(store, options.keep_responses)
        self.chats = ChatStore(store, self.responses)
        self.follower = NameFollower(store, self.adapters, options)
        self.names = Promotions(store, self.adapters, self.follower)
        self.housekeeping = Housekeeping(store, self.files, self.responses, self.follower, self.names, options)
        self.jobs = JobService(store, service.engine, self.adapters, service.name)
        self.runner = JobRunner(store, service.engine, service.text, self.files, self.adapters, self.jobs)

    @property
    def faults(self) -> list[str]:
        """The errors of names that are not served as promoted, and of damaged adapters."""
        return [*self.follower.faults.values(), *self.adapters.damage_reports().values()]

    async def checked_path(self, file_id: str) -> Path:
        """A file's path, after verifying that it is intact."""
        folder, name, *_ = self.files.get(file_id).path.split("/")
        if folder == "adapters":
            await self.integrity.check(self.store.adapter(name))
        return await asyncio.to_thread(self.files.checked_path, file_id)
