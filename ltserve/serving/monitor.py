"""Collects memory use and metrics from the whole server, for `/profile` and `/metrics`."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from typing import get_args

from ltserve.engine.engine import Engine
from ltserve.engine.runtimes import Runtime
from ltserve.host import allocator, limits
from ltserve.monitoring import exposition
from ltserve.profiling import gpus, snapshot
from ltserve.profiling.ledger import FRONT, Ledger, MemoryTracker
from ltserve.profiling.snapshot import ModelSnapshot, Snapshot
from ltserve.serving.storage.records import Status
from ltserve.serving.workspace.workspace import Workspace

CACHE_SECONDS = 0.25  # how long `/metrics` reuses a snapshot: it needs no key, and each one costs worker time


class Monitor:
    def __init__(self, runtimes: Mapping[str, Runtime], workspace: Workspace | None, prefix: str) -> None:
        self._runtimes, self._workspace, self._prefix = runtimes, workspace, prefix
        allocator.lower_thresholds()
        self._tracker = MemoryTracker()
        engine = workspace.service.engine if workspace and len(runtimes) == 1 else None  # --memory covers one model
        self._capacity = engine.capacity.limit if engine and not engine.manifest.target.arch else limits.memory()
        self._latest: Snapshot | None = None

    async def snapshot(self, *, kernels: bool = False) -> Snapshot:
        ledgers = await asyncio.gather(*(runtime.ledgers(kernels=kernels) for runtime in self._runtimes.values()))
        models = [
            ModelSnapshot(name, ranks, runtime.metrics.values(snapshot.ACTIVITY))
            for (name, runtime), ranks in zip(self._runtimes.items(), ledgers, strict=True)
        ]
        encoders = (runtime.images for runtime in self._runtimes.values() if isinstance(runtime, Engine))
        front = Ledger.of(FRONT, self._tracker.read({"images": sum(each.cached_bytes for each in encoders if each)}))
        self._latest = Snapshot(snapshot.FORMAT, time.time(), self._capacity, front, models, gpus.read())
        return self._latest

    async def metrics(self) -> bytes:
        latest = self._latest
        if not latest or not 0 <= time.time() - latest.time < CACHE_SECONDS:
            latest = await self.snapshot()
        families = {name: runtime.metrics.families() for name, runtime in self._runtimes.items()}
        if workspace := self._workspace:
            jobs = Counter(job.status for job in workspace.jobs.all())
            disk = workspace.store.used / workspace.store.limit if workspace.store.limit else 0
            by_status = [({"status": status}, jobs[status]) for status in get_args(Status)]
            adapters, errors = len(workspace.adapters.served()), len(workspace.faults)
            families[workspace.service.name] += [
                exposition.gauge("training_jobs", "Number of fine-tuning jobs, by status.", by_status),
                exposition.gauge("adapters", "Number of adapters that requests can name.", [({}, adapters)]),
                exposition.gauge("name_faults", "Names not served as promoted, plus damaged adapters.", [({}, errors)]),
                exposition.gauge("disk_usage_perc", "Fraction of --max-disk in use, 0 to 1.", [({}, disk)]),
            ]
        return exposition.render(self._prefix, latest, families)
