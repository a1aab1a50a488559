"""The job driver, which takes the trainers through a plan: steps, validations, checkpoints and resume points.

A resume point is a state file and then `progress.json`, which names it by its step. Each is written atomically, and
every step after it is a function of the plan alone. So a job that is killed at any moment ends with the same adapter.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from ltserve.data.dataset import Example
from ltserve.finetuning import recipes
from ltserve.finetuning.embeddings import ImageEmbeddings
from ltserve.finetuning.plan import JobPlan
from ltserve.finetuning.progress import Progress, Step, Validation
from ltserve.host.files import write_files
from ltserve.host.tasks import race
from ltserve.package.sources import TEMPLATE
from ltserve.profiling.budget import JobSize, passes_per_command
from ltserve.spec.errors import LtserveError
from ltserve.spec.images import ImageFile
from ltserve.spec.training import (
    BeginJob,
    ForwardBackward,
    OptimizerStep,
    PackedSequence,
    SaveModel,
    SaveState,
    TrainCommand,
    TrainResult,
)

SAVE_SECONDS = 30  # between resume points, which is the work that a kill may cost
SAVING_SHARE = 1 / 20  # the largest share of the time that saving may take
WAIT_NOTICE_SECONDS = 2
MAX_CRASHES = 3  # of the worker, with no new step in between


class Trainers(Protocol):
    """The transport to a job's trainers: an engine's workers, or the ranks of a distributed job."""

    @property
    def train(self) -> Callable[[Any], Awaitable[Any]]:
        """Sends them a command, and returns the result."""

    @property
    def reclaim_requested(self) -> bool:
        """Whether a request needs the memory that the job has borrowed."""

    @property
    def waiting_for_memory(self) -> bool: ...

    async def begin_training(self, command: BeginJob, job: JobSize) -> TrainResult: ...

    async def encode_image(self, file: ImageFile) -> bytes: ...

    def end_training(self) -> None: ...

    def trained(self, tokens: int, loss: float) -> None: ...


class Listener(Protocol):
    """Receives a job's events. After a kill, those that followed the resume point come again."""

    async def note(self, message: str) -> None: ...

    async def stepped(self, step: Step) -> None: ...

    async def validated(self, validation: Validation) -> None: ...

    async def checkpointed(self, progress: Progress, folder: Path) -> None: ...


class JobMismatch(LtserveError):
    pass


class _WorkerReplaced(Exception):
    pass


class _Stopped(Exception):
    pass


class JobDriver:
    def __init__(self, trainers: Trainers, plan: JobPlan, folder: Path) -> None:
        self._trainers, self.plan, self._folder = trainers, plan, folder
        self.progress = self._load()
        self._stopping, self._images = asyncio.Event(), ImageEmbeddings(trainers.encode_image)
        self._save_at = time.monotonic() + SAVE_SECONDS

    @property
    def stopped_early(self) -> bool:
        patience, checkpoints = self.plan.recipe.early_stopping_patience, self.progress.checkpoints
        return bool(patience and checkpoints) and checkpoints[::-1].index(self.progress.best()) >= patience

    @property
    def finished(self) -> bool:
        return self.plan.steps in self.progress.checkpoints or self.stopped_early

    @property
    def result(self) -> int:
        """The checkpoint that a finished job yields."""
        return self.progress.best() if self.plan.recipe.early_stopping_patience else self.plan.steps

    def checkpoint(self, step: int) -> Path:
        return self._folder / "checkpoints" / f"step-{step}"

    def stop(self) -> None:
        """Makes `train` save a resume point and return, once the current command is done."""
        self._stopping.set()

    async def train(self, listener: Listener) -> None:
        """Trains until the job is finished or stopped. After a worker crash it goes on from the resume point."""
        furthest, crashes = 0, 0
        try:
            while not self.finished:
                try:
                    await self._attempt(listener)
                    if self.finished or self._stopping.is_set():
                        return
                    self._trainers.end_training()
                    await listener.note("A request needs the memory that this job has borrowed; waiting for it")
                except _WorkerReplaced:
                    crashes = crashes + 1 if self.progress.step <= furthest else 1
                    furthest = max(furthest, self.progress.step)
                    if crashes == MAX_CRASHES:
                        raise LtserveError(
                            f"the worker died {crashes} times in this job without getting further; "
                            "if it was killed for lack of memory, lower --train-memory"
                        ) from None
                    self.progress = self._load()
                    await listener.note("The worker crashed, and a new one takes over")
        finally:
            self._trainers.end_training()

    async def _attempt(self, listener: Listener) -> None:
        plan, progress = self.plan, self.progress
        state = str(self._state(progress.step)) if progress.step else None
        beginning = asyncio.ensure_future(self._trainers.begin_training(replace(plan.begin, state=state), plan.job))
        await race(beginning, self._stopping.wait(), self._explain_waiting(listener))
        if beginning.cancelled():
            return
        note = _checked(beginning.result()).note
        if progress.step:
            await listener.note(f"Resuming after step {progress.step}")
        await listener.note(note)
        try:
            while True:
                await self._join_quorum(listener)
                # A stop may have interrupted the validation or the checkpoint that follows a step.
                step = progress.step
                due = step % plan.recipe.checkpoint_steps == 0 or step == plan.steps
                if due and plan.data.validation and not progress.validation(step):
                    progress.validations.append(await self._validate())
                    await listener.validated(progress.validations[-1])
                if due and step and step not in progress.checkpoints:
                    await self._checkpoint(listener)
                elif time.monotonic() > self._save_at:
                    await self._save()
                if self.finished:
                    return
                if done := await self._step():
                    progress.steps.append(done)
                    self._trainers.trained(done.tokens, done.loss)
                    await listener.stepped(done)
        except _Stopped:
            await self._save()

    async def _explain_waiting(self, listener: Listener) -> None:
        await asyncio.sleep(WAIT_NOTICE_SECONDS)
        if self._trainers.waiting_for_memory:
            await listener.note("Waiting for memory that requests are using; see --memory and --train-memory")
        await asyncio.Event().wait()

    async def _join_quorum(self, listener: Listener) -> None:
        """Called before each step and after the last. Only replicas have anything to do."""

    async def _step(self) -> Step | None:
        """Takes one optimizer step. Returns None if it must be redone."""
        plan, number, began = self.plan, self.progress.step + 1, time.monotonic()
        examples = await asyncio.to_thread(plan.batch, number)  # which may shuffle a new epoch
        denominator, rate = plan.denominator(examples), recipes.learning_rate(plan.recipe, number, plan.steps)
        if not (done := await self._update(examples, 1 / denominator, OptimizerStep(number, rate))):
            return None
        tokens = sum(len(sequence.tokens) for example in examples for sequence in example)
        loss, accuracy = done.loss / denominator, done.correct / denominator
        return Step(number, loss, accuracy, rate, done.gradient_norm, tokens, time.monotonic() - began)

    async def _update(self, examples: list[Example], weight: float, update: OptimizerStep) -> TrainResult | None:
        result = await self._forward_backward(await self._microbatches(examples), weight, update.step)
        return replace(result, gradient_norm=(await self._execute(update)).gradient_norm)

    async def _validate(self) -> Validation:
        assert self.plan.data.validation
        examples = self.plan.data.validation.examples
        denominator = self.plan.denominator(examples)
        result = await self._forward_backward(await self._microbatches(examples), None, 0)
        return Validation(self.progress.step, result.loss / denominator, result.correct / denominator)

    async def _microbatches(self, examples: Sequence[Example]) -> Iterable[list[PackedSequence]]:
        if self.plan.has_images:
            await self._images.prepare(examples, self._check_stop)
        return ([*map(self._images.attached, rows)] for rows in self.plan.microbatches(examples))

    async def _forward_backward(
        self, microbatches: Iterable[list[PackedSequence]], weight: float | None, step: int, first: int = 0
    ) -> TrainResult:
        results, index, remaining, base_model = [], first, iter(microbatches), self.plan.base_model
        size = base_model.parallelism.dp * passes_per_command(base_model.shape.layout, base_model.parallelism)
        while group := list(islice(remaining, size)):
            self._check_stop()
            results.append(await self._execute(ForwardBackward(group, weight, (step, index))))
            index += len(group)
        return TrainResult.merge(results)

    def _check_stop(self) -> None:
        if self._stopping.is_set() or self._trainers.reclaim_requested:
            raise _Stopped

    async def _check_forward(self) -> None:
        await self._forward_backward(await self._microbatches(self.plan.batch(self.progress.step)[:1]), None, 0)

    async def _checkpoint(self, listener: Listener) -> None:
        step = self.progress.step
        if not self.plan.data.validation:  # nothing has run since the update, which may have wrecked the model
            await self._check_forward()
        record = msgspec.json.encode(replace(self.plan.record, steps=step)).decode()
        if template := self.plan.data.template:  # first, since the result's config marks its folder as whole
            await asyncio.to_thread(write_files, self.checkpoint(step), {TEMPLATE: template.encode()})
        await self._execute(SaveModel(str(self.checkpoint(step)), record))
        self.progress.checkpoints.append(step)
        await listener.checkpointed(self.progress, self.checkpoint(step))
        await self._save()

    async def _save(self) -> None:
        began = time.monotonic()
        state = None if self.finished or not self.progress.step else self._state(self.progress.step)
        if state:
            await self._execute(SaveState(str(state)))
        await asyncio.to_thread(self._commit, state)
        self._save_at = time.monotonic() + max(SAVE_SECONDS, (time.monotonic() - began) / SAVING_SHARE)

    def _commit(self, state: Path | None) -> None:
        self.progress.save(self._folder)
        # The temporary files are left by kills in the middle of a write.
        for pattern in ("state-[0-9]*.safetensors", ".state-*.tmp", ".progress.json.*.tmp", "checkpoints/*/.*.tmp"):
            for path in set(self._folder.glob(pattern)) - {state}:
                path.unlink()

    def _state(self, step: int) -> Path:
        return self._folder / f"state-{step}.safetensors"

    def _load(self) -> Progress:
        if not (progress := Progress.load(self._folder)) or not progress.step:
            return Progress(self.plan.identity, self.plan.began)
        if progress.identity != self.plan.identity:
            inputs = "reward function, data" if self.plan.recipe.rewards else "data"
            raise JobMismatch(
                f"{self._folder} holds a job with another model, number format, template, {inputs} or settings"
            )
        return progress

    async def _execute(self, command: TrainCommand) -> TrainResult:
        return _checked(await self._trainers.train(command))


def _checked(result: TrainResult) -> TrainResult:
    if result.job_lost:
        raise _WorkerReplaced
    if result.error:
        raise LtserveError(result.error)
    return result
