"""What a fine-tuning job uses to train on a server's workers: it sends them commands, and borrows their memory."""

import asyncio

from msgspec.structs import replace

from ltserve.engine.images import ImageEncoder
from ltserve.engine.training_memory import TrainingMemory
from ltserve.executor.supervisor import Supervisor
from ltserve.monitoring.metrics import Metrics
from ltserve.profiling.budget import JobSize
from ltserve.spec.images import ImageFile
from ltserve.spec.training import BeginJob, TrainResult


class WorkerTrainers:
    def __init__(
        self, supervisor: Supervisor, memory: TrainingMemory, metrics: Metrics, images: ImageEncoder | None
    ) -> None:
        self._supervisor, self._memory, self._images = supervisor, memory, images
        self.train, self.trained = supervisor.execute, metrics.trained
        self._released = asyncio.Event()  # set once the previous job's memory is back in the KV pool
        self._released.set()

    @property
    def reclaim_requested(self) -> bool:
        return self._memory.reclaim_requested

    @property
    def waiting_for_memory(self) -> bool:
        return self._memory.waiting_for_memory

    async def begin_training(self, command: BeginJob, job: JobSize) -> TrainResult:
        """Begins a job with the planned memory, and again with more if the worker reports that it needs more."""
        await self._released.wait()
        result, given = TrainResult(), -1
        while result.needed_bytes or given < 0:
            if (size := self._memory.grant(job, result.needed_bytes)) <= given:
                break
            await self._memory.borrow(given := size)
            result = await self.train(replace(command, memory=size))
        return result

    async def encode_image(self, file: ImageFile) -> bytes:
        assert self._images, "the plan refuses images without a tower"
        return await self._images.encode(file)

    def end_training(self) -> None:
        def release() -> None:
            self._memory.lend(0)
            self._released.set()

        self._released.clear()
        self._supervisor.end_training(release)
