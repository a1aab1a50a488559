"""A running job's news as events, checkpoints and models."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec.structs import replace

from ltserve.finetuning.driver import JobDriver
from ltserve.finetuning.progress import Progress, Step, Validation
from ltserve.package.adapter import AdapterFiles
from ltserve.serving.adapters.catalog import AdapterCatalog
from ltserve.serving.finetuning.jobs import ACTIVE, JobService, event
from ltserve.serving.storage.files import RESULT_PURPOSE
from ltserve.serving.storage.records import AdapterRecord, CheckpointRecord, EventRecord, FileRecord, JobRecord
from ltserve.serving.storage.store import new_id
from ltserve.spec.request import Adapter

_RECENT_STEPS = 20  # that the finish is estimated from


class Reporter:
    def __init__(self, job: JobRecord, run: JobDriver, jobs: JobService, library: AdapterCatalog) -> None:
        self._job, self._run, self._jobs, self._library = job, run, jobs, library
        self._accuracy = "preference_accuracy" if job.method == "dpo" else "mean_token_accuracy"

    async def note(self, message: str) -> None:
        await self._report(event(message))

    async def stepped(self, step: Step) -> None:
        steps, recent = self._run.plan.steps, self._run.progress.steps[-_RECENT_STEPS:]
        pace = sum(each.seconds for each in recent) / len(recent)
        self._jobs.estimates[self._job.id] = int(time.time() + pace * (steps - step.number))
        data = self._training(step) | {"total_steps": steps, "learning_rate": step.learning_rate}
        data |= {"gradient_norm": step.gradient_norm, "tokens": step.tokens, "seconds": step.seconds}
        message = f"Step {step.number}/{steps}: training loss={step.loss:.4f}"
        await self._report(event(message, data=data, key=f"{self._job.id} step {step.number}"))

    async def validated(self, validation: Validation) -> None:
        message = f"Step {validation.step}/{self._run.plan.steps}: validation loss={validation.loss:.4f}"
        key = f"{self._job.id} validation {validation.step}"
        await self._report(event(message, data=self._validation(validation), key=key))

    async def checkpointed(self, progress: Progress, folder: Path) -> None:
        earlier = self._jobs.get(self._job.id).checkpoints
        if any(checkpoint.step == progress.step for checkpoint in earlier):
            return
        model, files, digests, _held = await self._publish(f"{self._job.name}:ckpt-step-{progress.step}", folder)
        metrics = self._training(progress.steps[-1])
        if validation := progress.validation(progress.step):
            metrics |= self._validation(validation)
        checkpoint = CheckpointRecord(
            new_id("ftckpt"), model.created_at, progress.step, model.id, metrics, [file.id for file in files]
        )
        news = event(f"Checkpoint created at step {progress.step}: {model.id}")
        made = {"checkpoints": [*earlier, checkpoint], "digests": digests}
        await self._jobs.update(self._job.id, (*ACTIVE, "paused"), [news], [model, *files], **made)

    async def succeed(self, table: FileRecord, tokenizer: Callable[[], Awaitable[list[FileRecord]]]) -> None:
        """`tokenizer` stores the tokenizer's files, with which transformers opens the result as it is."""
        run = self._run
        model, files, digests, _held = await self._publish(self._job.name, run.checkpoint(run.result))
        files += await tokenizer()
        events = [
            event(f"New fine-tuned model created from step {run.result}: {model.id}"),
            event("The job has successfully completed"),
        ]
        if run.stopped_early:
            events.insert(
                0, event(f"Stopped early after step {run.progress.step}: the validation loss no longer falls")
            )
        result = {"result_files": [file.id for file in (table, *files)], "trained_tokens": run.progress.tokens}
        result["digests"] = digests
        await self._jobs.update(self._job.id, ["running"], events, [model, *files], status="succeeded", **result)

    async def _publish(self, name: str, folder: Path) -> tuple[AdapterRecord, list[FileRecord], list[str], Adapter]:
        saved = await asyncio.to_thread(AdapterFiles.read, folder)
        model, adapter, _ = await self._library.take(name, saved)
        files = [
            FileRecord(
                new_id("file"),
                model.created_at,
                part,
                len(data),
                RESULT_PURPOSE,
                f"adapters/{model.digest}/{part}",
                name,
            )
            for part, data in reversed(saved.contents.items())
        ]
        # A cascading delete must also find a copy that was made without the template.
        digests = [*self._jobs.get(self._job.id).digests, model.digest, saved.digest_without_templates]
        return replace(model, job=self._job.id), files, digests, adapter

    async def _report(self, news: EventRecord) -> None:
        await self._jobs.update(self._job.id, (*ACTIVE, "paused"), [news])

    def _training(self, step: Step) -> dict[str, float]:
        return {"step": step.number, "train_loss": step.loss, f"train_{self._accuracy}": step.accuracy}

    def _validation(self, validation: Validation) -> dict[str, float]:
        figures = {"valid_loss": validation.loss, f"valid_{self._accuracy}": validation.accuracy}
        return {"step": validation.step, **figures, **{f"full_{name}": value for name, value in figures.items()}}
