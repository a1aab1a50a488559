"""A job's memory. Under `--memory` it is borrowed from the KV pool, and recalled if a request cannot do without it."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from ltserve.engine.scheduler import Scheduler
from ltserve.profiling import budget, capacity
from ltserve.profiling.budget import JobSize, TrainingBudget
from ltserve.profiling.capacity import Capacity
from ltserve.profiling.shape import ModelShape
from ltserve.spec.errors import LtserveError, mib


class TrainingMemory:
    def __init__(self, scheduler: Scheduler, sizes: Capacity, shape: ModelShape, dispatch: Callable[[], None]) -> None:
        self._scheduler, self._sizes, self._shape, self._dispatch = scheduler, sizes, shape, dispatch
        self.blocks = 0  # lent
        self.recalled = False
        self.recalls = 0
        self._changed: asyncio.Event | None = None  # while a job waits

    def withhold(self, size: int) -> None:
        """From the pool for good, as each rank's runtime has turned out so much larger than the plan allows for."""
        sizes = self._sizes
        left, length = sizes.blocks - sizes.blocks_for(size), sizes.max_model_len
        if (lacking := self._shape.blocks(length) - left) > 0:
            raise LtserveError(
                f"this build of torch takes {mib(size)} more than planned; "
                f"give --memory {mib(sizes.limit + lacking * sizes.block_bytes)} with --max-model-len {length}"
                + (f", or only --max-model-len {longest}" if (longest := self._shape.longest_in(left)) else "")
            )
        self._sizes = replace(sizes, blocks=left)
        self._scheduler.pool.resize(left)

    @property
    def keeps_waiting(self) -> bool:
        return self._changed is not None

    def grant(self, job: JobSize, at_least: int = 0) -> int:
        """Bytes for each rank. Refuses a job that could never fit."""
        least, most = budget.needs(job, self._shape)
        size = capacity.grant(self._sizes, self._shape, max(least, at_least), most)
        for rank in range(self._shape.layout.size):
            TrainingBudget.planned(job, self._shape, rank).recomputed(size)
        return size

    async def borrow(self, size: int) -> None:
        """Waits until every request fits in what would be left, and then for those that use what is to be lent."""
        if self._sizes.train_bytes is not None:
            return
        scheduler, left = self._scheduler, self._sizes.blocks - self._sizes.blocks_for(size)

        def all_fit() -> bool:
            return all(self._shape.blocks(each.length) <= left for each in (*scheduler.running, *scheduler.waiting))

        self.lend(0)  # what an attempt that failed still has
        await self._until(all_fit)
        self.lend(self._sizes.blocks - left)
        await self._until(lambda: scheduler.pool.kept <= left)

    def lend(self, blocks: int) -> None:
        self.blocks, self.recalled = blocks, False
        self._scheduler.pool.resize(self._sizes.blocks - blocks)
        self._dispatch()

    def review(self) -> None:
        """After the scheduler has sent all that it can."""
        if self._changed:
            self._changed.set()
        if self.blocks and not self.recalled and self._scheduler.waiting and not self._scheduler.in_flight:
            self.recalled, self.recalls = True, self.recalls + 1

    async def _until(self, ready: Callable[[], bool]) -> None:
        """Serving comes first, so this lasts for as long as such requests keep coming, or until the job is stopped."""
        try:
            while not ready():
                self._changed = asyncio.Event()
                await self._changed.wait()
        finally:
            self._changed = None
