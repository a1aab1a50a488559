"""Memory for training. On a GPU or under `--memory` it is borrowed from the KV pool, and reclaimed for requests."""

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
        self.blocks = 0  # KV blocks lent to the job
        self.reclaim_requested = False
        self.reclaims = 0
        self._changed: asyncio.Event | None = None  # exists only while a job waits for memory

    def shrink_pool(self, size: int) -> None:
        """Shrinks the KV pool for good, because each rank's runtime takes `size` bytes more than was planned."""
        sizes = self._sizes
        left, length = sizes.blocks - sizes.blocks_for(size), sizes.max_model_len
        if (missing := self._shape.blocks(length) - left) > 0:
            raise LtserveError(
                f"this build of torch takes {mib(size)} more than planned; "
                f"give --memory {mib(sizes.limit + missing * sizes.block_bytes)} with --max-model-len {length}"
                + (f", or only --max-model-len {longest}" if (longest := self._shape.longest_in(left)) else "")
            )
        self._sizes = replace(sizes, blocks=left)
        self._scheduler.pool.resize(left)

    @property
    def waiting_for_memory(self) -> bool:
        return self._changed is not None

    def grant(self, job: JobSize, at_least: int = 0) -> int:
        """Returns the bytes that the job gets on each rank. Raises an error if it could never fit."""
        least, most = budget.needs(job, self._shape)
        size = capacity.grant(self._sizes, self._shape, max(least, at_least), most)
        for rank in range(self._shape.layout.size):
            TrainingBudget.planned(job, self._shape, rank).recomputed(size)
        return size

    async def borrow(self, size: int) -> None:
        """Waits until each request fits in the smaller pool, then shrinks it and waits for the lent blocks' release."""
        if self._sizes.train_bytes is not None:
            return
        scheduler, left = self._scheduler, self._sizes.blocks - self._sizes.blocks_for(size)

        def all_fit() -> bool:
            return all(self._shape.blocks(seq.length) <= left for seq in (*scheduler.running, *scheduler.waiting))

        self.lend(0)  # return what a failed attempt still holds
        await self._wait_until(all_fit)
        self.lend(self._sizes.blocks - left)
        await self._wait_until(lambda: scheduler.pool.kept <= left)

    def lend(self, blocks: int) -> None:
        self.blocks, self.reclaim_requested = blocks, False
        self._scheduler.pool.resize(self._sizes.blocks - blocks)
        self._dispatch()

    def check_reclaim(self) -> None:
        """Asks the job for its memory back if requests are waiting and none can run. Call it after each dispatch."""
        if self._changed:
            self._changed.set()
        if not self.blocks or self.reclaim_requested or self._scheduler.in_flight:
            return
        if any(sequence.has_embeddings for sequence in self._scheduler.waiting):  # the others wait for the vision tower
            self.reclaim_requested, self.reclaims = True, self.reclaims + 1

    async def _wait_until(self, ready: Callable[[], bool]) -> None:
        """Waits without a deadline: serving comes first, so only stopping the job ends the wait early."""
        try:
            while not ready():
                self._changed = asyncio.Event()
                await self._changed.wait()
        finally:
            self._changed = None
