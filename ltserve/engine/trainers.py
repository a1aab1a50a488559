"""A server's workers as a job sees them: orders go to the supervisor, and memory comes from the lender."""

import asyncio

from msgspec.structs import replace

from ltserve.engine.training_memory import TrainingMemory
from ltserve.executor.supervisor import Supervisor
from ltserve.monitoring.metrics import Metrics
from ltserve.profiling.budget import JobSize
from ltserve.spec.training import BeginJob, TrainResult


class WorkerTrainers:
    def __init__(self, supervisor: Supervisor, lender: TrainingMemory, metrics: Metrics) -> None:
        self._supervisor, self._lender = supervisor, lender
        self.train, self.trained = supervisor.order, metrics.trained
        self._repaid = asyncio.Event()  # the last job's memory
        self._repaid.set()

    @property
    def recalled(self) -> bool:
        return self._lender.recalled

    @property
    def keeps_waiting(self) -> bool:
        return self._lender.keeps_waiting

    async def begin_training(self, order: BeginJob, job: JobSize) -> TrainResult:
        """With as much memory as the plan gives it, or as the worker then says that it needs."""
        await self._repaid.wait()
        outcome, given = TrainResult(), -1
        while outcome.needs or given < 0:
            if (size := self._lender.grant(job, outcome.needs)) <= given:
                break
            await self._lender.borrow(given := size)
            outcome = await self.train(replace(order, memory=size))
        return outcome

    def end_training(self) -> None:
        def repay() -> None:
            self._lender.lend(0)
            self._repaid.set()

        self._repaid.clear()
        self._supervisor.end_training(repay)
