"""Records a running job's progress as events, checkpoints and models."""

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

_RECENT_STEPS = 20  # the finish time is estimated from this many


class Reporter:
    def __init__(self, job: JobRecord, driver: JobDriver, jobs: JobService, catalog: AdapterCatalog) -> None:
        self._job, self._driver, self._jobs, self._catalog = job, driver, jobs, catalog
        self._accuracy = "preference_accuracy" if job.method == "dpo" else "mean_token_accuracy"

    async def note(self, message: str) -> None:
        await self._report(event(message))

    async def stepped(self, step: Step) -> None:
        steps, recent = self._driver.plan.steps, self._driver.progress.steps[-_RECENT_STEPS:]
        step_seconds = sum(each.seconds for each in recent) / len(recent)
        self._jobs.estimates[self._job.id] = int(time.time() + step_seconds * (steps - step.number))
        data = self._training(step) | {"total_steps": steps, "learning_rate": step.learning_rate}
        data |= {"gradient_norm": step.gradient_norm, "tokens": step.tokens, "seconds": step.seconds}
        message = f"Step {step.number}/{steps}: training loss={step.loss:.4f}"
        await self._report(event(message, data=data, key=f"{self._job.id} step {step.number}"))

    async def validated(self, validation: Validation) -> None:
        message = f"Step {validation.step}/{self._driver.plan.steps}: validation loss={validation.loss:.4f}"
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
        created = event(f"Checkpoint created at step {progress.step}: {model.id}")
        changes = {"checkpoints": [*earlier, checkpoint], "digests": digests}
        await self._jobs.update(self._job.id, (*ACTIVE, "paused"), [created], [model, *files], **changes)

    async def succeed(self, table: FileRecord, tokenizer: Callable[[], Awaitable[list[FileRecord]]]) -> None:
        """Publishes the result. `tokenizer` stores the tokenizer files that transformers needs to open it."""
        driver = self._driver
        model, files, digests, _held = await self._publish(self._job.name, driver.checkpoint(driver.result))
        files += await tokenizer()
        events = [
            event(f"New fine-tuned model created from step {driver.result}: {model.id}"),
            event("The job has successfully completed"),
        ]
        if driver.stopped_early:
            message = f"Stopped early after step {driver.progress.step}: validation loss stopped improving"
            events.insert(0, event(message))
        result = {"result_files": [file.id for file in (table, *files)], "trained_tokens": driver.progress.tokens}
        result["digests"] = digests
        await self._jobs.update(self._job.id, ["running"], events, [model, *files], status="succeeded", **result)

    async def _publish(
        self, name: str, folder: Path
    ) -> tuple[AdapterRecord, list[FileRecord], list[str], Adapter | None]:
        saved = await asyncio.to_thread(AdapterFiles.read, folder)
        model, adapter, _ = await self._catalog.import_files(name, saved)
        folder_path = f"adapters/{model.digest}"
        files = [
            FileRecord(new_id("file"), model.created_at, part, len(data), RESULT_PURPOSE, f"{folder_path}/{part}", name)
            for part, data in reversed(saved.contents.items())
        ]
        # A cascading delete must also find a copy that was made without the template.
        digests = [*self._jobs.get(self._job.id).digests, model.digest, saved.digest_without_templates]
        return replace(model, job=self._job.id), files, digests, adapter

    async def _report(self, record: EventRecord) -> None:
        await self._jobs.update(self._job.id, (*ACTIVE, "paused"), [record])

    def _training(self, step: Step) -> dict[str, float]:
        return {"step": step.number, "train_loss": step.loss, f"train_{self._accuracy}": step.accuracy}

    def _validation(self, validation: Validation) -> dict[str, float]:
        figures = {"valid_loss": validation.loss, f"valid_{self._accuracy}": validation.accuracy}
        return {"step": validation.step, **figures, **{f"full_{name}": value for name, value in figures.items()}}
