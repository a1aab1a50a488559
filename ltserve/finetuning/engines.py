"""The transport to several engines that train one adapter together, as GRPO's data-parallel ranks do."""

import asyncio
import tempfile
from collections.abc import Awaitable, Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from ltserve.engine.trainers import WorkerTrainers
from ltserve.profiling.budget import JobSize
from ltserve.spec.training import BeginJob, ForwardBackward, OptimizerStep, SaveGradient, TrainCommand, TrainResult


class EngineGroup:
    def __init__(self, trainers: Sequence[WorkerTrainers]) -> None:
        self._trainers, self.trained = trainers, trainers[0].trained
        self.encode_image = trainers[0].encode_image

    @property
    def reclaim_requested(self) -> bool:
        return any(each.reclaim_requested for each in self._trainers)

    @property
    def waiting_for_memory(self) -> bool:
        return any(each.waiting_for_memory for each in self._trainers)

    async def begin_training(self, command: BeginJob, job: JobSize) -> TrainResult:
        return await _merged(each.begin_training(command, job) for each in self._trainers)

    def end_training(self) -> None:
        for each in self._trainers:
            each.end_training()

    async def train(self, command: TrainCommand) -> TrainResult:
        trainers = self._trainers
        match command:
            case ForwardBackward():
                shares = (
                    [rows for rows in command.microbatches[i :: len(trainers)] if rows] for i in range(len(trainers))
                )
                pairs = zip(trainers, shares, strict=True)
                return await _merged(each.train(replace(command, microbatches=share)) for each, share in pairs)
            case OptimizerStep():
                return await self._step(command)
        return await trainers[0].train(command)  # they all hold the same state, so one saves it

    async def _step(self, command: OptimizerStep) -> TrainResult:
        """Exchanges gradients through files. An adapter's take milliseconds, and a step's sampling takes seconds."""
        with tempfile.TemporaryDirectory() as folder:
            paths = [str(Path(folder, str(i))) for i in range(len(self._trainers))]
            saved = await _merged(
                each.train(SaveGradient(path)) for each, path in zip(self._trainers, paths, strict=True)
            )
            if saved.error or saved.job_lost:
                return saved
            return await _merged(each.train(replace(command, gradients=paths)) for each in self._trainers)


async def _merged(results: Iterable[Awaitable[TrainResult]]) -> TrainResult:
    return TrainResult.merge(await asyncio.gather(*results))
