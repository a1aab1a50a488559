"""Running a job from the command line: its data, its output folder, its progress bar and its result."""

import asyncio
import re
import shutil
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import groupby
from pathlib import Path

from rich import progress as bars
from rich.console import Console

from ltserve.engine.engine import Engine
from ltserve.finetuning import estimate
from ltserve.finetuning.driver import JobDriver, JobMismatch
from ltserve.finetuning.plan import BaseModelInfo, JobData, JobPlan, JobRequest
from ltserve.finetuning.progress import NAME, Progress, Step, Validation
from ltserve.host.files import atomic_write, lock_folder, write_file, write_files
from ltserve.host.tasks import race
from ltserve.package.adapter import TOKENIZER_FILES, AdapterFiles
from ltserve.package.sources import ADAPTER, ADAPTER_WEIGHTS, TEMPLATE, TEXT_FILES, WEIGHTS
from ltserve.package.templates import TEMPLATE_SOURCES
from ltserve.spec.distributed import TuningTask
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import MAX_RANK
from ltserve.text.compatibility import check_adapter
from ltserve.text.model import TemplateChoice, TextModel
from ltserve.text.tokenizer import tokenizer_for_export

SHOWN_EXAMPLES = 3
CONFIG = "config.json"
_LOG_LINES = 20  # of progress, where there is no terminal to draw a bar on

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Interrupted(LtserveError):
    """A signal stopped the job at a resume point."""


def began(folder: Path | None) -> datetime:
    """When the job in `folder` began, or now if there is none."""
    progress = Progress.load(folder) if folder else None
    return progress.began if progress else datetime.now()


class LocalJob:
    """One run of `lt-tune`, whichever processes train it. Creating it reads and checks the data."""

    def __init__(self, task: TuningTask, files: Mapping[str, bytes], vocab_size: int, context: int) -> None:
        self._task, self._folder = task, Path(task.output)
        self.start = AdapterFiles.of(task.start) if task.start else None
        sources = task.training, task.validation
        templates = self.start.templates if self.start and not task.chat_template else {}
        self._request = JobRequest(
            *sources, task.method, task.settings, task.seed, task.began, task.start, task.full, task.rewards, templates
        )
        template = TemplateChoice.read(Path(task.chat_template) if task.chat_template else None, task.template_date)
        self.text = TextModel(files, vocab_size, template)
        self.data = JobData.read(self._request, self.text, context, threading.Event())
        for warning, note in self.data.notes():
            console.print(f"Warning: {note}" if warning else note)

    def show_masks(self) -> None:
        """Prints which tokens of the first examples are trained on."""
        for number, example in enumerate(self.data.training.examples[:SHOWN_EXAMPLES], 1):
            for sequence in example:
                print(f"Example {number}")
                for trained, span in groupby(range(len(sequence.tokens)), set(sequence.label_positions).__contains__):
                    spelling = b"".join(self.text.tokenizer.token_bytes(sequence.tokens[i]) for i in span)
                    print(f"  {'trained' if trained else 'masked '} {spelling.decode(errors='replace')!r}")

    def show_statistics(self) -> None:
        data = self.data.training
        repeats, same_prompts = data.duplicates()
        print(f"Lengths: {data.lengths()}")
        print(f"Duplicates: {repeats} examples repeat an earlier one, and {same_prompts} more repeat only its prompt")

    def show_estimate(self, base: BaseModelInfo, threads: int | None) -> None:
        plan = JobPlan(self._request, self.data, base, MAX_RANK)
        duration = estimate.describe(estimate.seconds(plan, threads))
        tower = ", after the vision tower has read the images" if plan.has_images else ""
        print(f"Time: {plan.steps} steps, which would take about {duration} on this machine's CPU{tower}")

    def run(
        self, base: BaseModelInfo, driver: Callable[[JobPlan, Path], JobDriver], engines: Sequence[Engine] = ()
    ) -> str:
        """Trains, writes the result and returns a summary. `engines` are given if their workers do the training."""
        if self.start and not self._task.allow_base_mismatch:
            self.start.decode(base.shape.projections).check_base(base.weights_digest)
            check_adapter(self.start, base.shape.name, base.files)
        plan, folder = JobPlan(self._request, self.data, base, MAX_RANK), self._folder
        folder.mkdir(parents=True, exist_ok=True)
        if not (lock := lock_folder(folder)):
            raise LtserveError(f"another process is training into {folder}")
        with lock:
            run = _open(partial(driver, plan), folder, self._task.overwrite)
            recipe = ", ".join(f"{name} {value}" for name, value in plan.record.settings.items())
            console.print(f"{plan.steps} steps: {recipe}")
            if (batch := plan.recipe.batch_size) < (dp := base.parallelism.dp):
                console.print(f"Warning: a batch of {batch} leaves some ranks of --dp {dp} idle; raise --batch-size")
            asyncio.run(race(*(engine.run() for engine in engines), _train(run)))
            if not run.finished:
                change = " without --overwrite" if self._task.overwrite and run.progress.step else ""
                raise Interrupted(f"stopped after step {run.progress.step}; the same command{change} resumes")
            return _finish(run, folder)


def _open(start: Callable[[Path], JobDriver], folder: Path, overwrite: bool) -> JobDriver:
    """Starts or resumes the job in `folder`, unless that would replace something of the user's."""
    if overwrite:
        (folder / NAME).unlink(missing_ok=True)
        for old in folder.glob("checkpoints/step-*"):
            if re.fullmatch(r"step-\d+", old.name):
                shutil.rmtree(old)
    elif (folder / ADAPTER_WEIGHTS).exists() and not (folder / NAME).exists():
        raise LtserveError(f"{folder} already holds an adapter; choose another folder, or pass --overwrite")
    try:
        run = start(folder)
    except JobMismatch as error:
        raise LtserveError(f"{error}; choose another folder, or pass --overwrite") from None
    replaced = (WEIGHTS, *TEXT_FILES) if run.plan.recipe.full else (*TEMPLATE_SOURCES, *TOKENIZER_FILES)
    there = [name for name in replaced if (folder / name).exists()]
    if there and not (overwrite or run.progress.step):
        raise LtserveError(f"{folder} already holds a model's {there[0]}; choose another folder, or pass --overwrite")
    run.progress.save(folder)
    return run


async def _train(run: JobDriver) -> None:
    loop = asyncio.get_running_loop()

    def stop() -> None:
        console.print("Stopping at the end of this pass; a second signal ends it now")
        run.stop()
        for number in signal.SIGINT, signal.SIGTERM:
            loop.remove_signal_handler(number)

    for number in signal.SIGINT, signal.SIGTERM:
        loop.add_signal_handler(number, stop)
    columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(), "{task.description}"
    with bars.Progress(*columns, console=console, refresh_per_second=1, disable=not console.is_terminal) as bar:
        await run.train(_Display(run, bar))


class _Display:
    def __init__(self, run: JobDriver, bar: bars.Progress) -> None:
        self._bar, self._steps, self._rewarded = bar, run.plan.steps, run.plan.recipe.rewards
        self._measured = "preference" if run.plan.recipe.method == "dpo" else "token"
        self._task = bar.add_task("", total=self._steps, completed=run.progress.step)

    async def note(self, message: str) -> None:
        console.print(message)

    async def stepped(self, step: Step) -> None:
        measure = f"reward {step.accuracy:.3f}" if self._rewarded else f"loss {step.loss:.4f}"
        figures = f"{measure}, {step.tokens / step.seconds:.0f} tokens/s"
        self._bar.update(self._task, completed=step.number, description=figures)
        if not console.is_terminal and step.number % max(1, self._steps // _LOG_LINES) == 0:
            console.print(f"Step {step.number}/{self._steps}: {figures}")

    async def validated(self, validation: Validation) -> None:
        usual = f"loss {validation.loss:.4f}, {self._measured} accuracy {validation.accuracy:.1%}"
        figures = f"reward {validation.accuracy:.3f}" if self._rewarded else usual
        console.print(f"Validation after step {validation.step}: {figures}")

    async def checkpointed(self, progress: Progress, folder: Path) -> None:
        console.print(f"Checkpoint {folder}")


def _finish(run: JobDriver, folder: Path) -> str:
    from ltserve.finetuning.plot import plot  # imported late, when the worker's memory is free again

    progress, recipe, rewarded = run.progress, run.plan.recipe, bool(run.plan.recipe.rewards)
    if recipe.full:
        _copy_model(run.checkpoint(run.result), folder)
    else:
        _copy_adapter(run, folder)
    write_file(folder / "metrics.csv", progress.table(rewarded=rewarded))
    plot(progress, folder / ("reward.png" if rewarded else "loss.png"), rewarded=rewarded)
    if rewarded and not any(step.gradient_norm for step in progress.steps):
        console.print("Warning: no prompt's replies ever differed in reward, so the adapter has learnt nothing")
    if run.stopped_early:
        console.print(f"Stopped early, after step {progress.step}")
    seconds = sum(step.seconds for step in progress.steps)
    return (
        f"Wrote the {'model' if recipe.full else 'adapter'} of step {run.result} to {folder}: "
        f"{progress.tokens} tokens in {seconds:.1f} s, {progress.tokens / seconds:.0f} tokens/s"
    )


def _copy_adapter(run: JobDriver, folder: Path) -> None:
    """Replaces any earlier result, and adds the tokenizer so that transformers opens the folder as it is."""
    files = tokenizer_for_export(run.plan.base_model.files)
    if template := run.plan.data.template:
        files[TEMPLATE] = template.encode()
    files |= AdapterFiles.read(run.checkpoint(run.result)).contents
    for name in {*TEMPLATE_SOURCES, *TOKENIZER_FILES} - files.keys():
        (folder / name).unlink(missing_ok=True)
    write_files(folder, files)


def _copy_model(checkpoint: Path, folder: Path) -> None:
    """Replaces any earlier result. The config is deleted first and written last, so a folder that has one is whole."""
    if not ((checkpoint / CONFIG).exists() and (checkpoint / WEIGHTS).exists()):
        raise LtserveError(f"the job is finished, and {checkpoint} is gone; the model in {folder} is left as it is")
    for name in *TEXT_FILES, ADAPTER, ADAPTER_WEIGHTS:
        (folder / name).unlink(missing_ok=True)
    for name in WEIGHTS, *reversed(TEXT_FILES):
        if (checkpoint / name).exists():
            with (checkpoint / name).open("rb") as source, atomic_write(folder / name) as file:
                shutil.copyfileobj(source, file)
