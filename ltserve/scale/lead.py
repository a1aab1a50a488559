"""A rank's life. Rank 0 runs the job as a front process would, and the others follow its orders."""

import asyncio
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from ltserve.host.files import digest
from ltserve.jobs import local, recipes
from ltserve.jobs.plan import Basis, Brief, Plan
from ltserve.jobs.replicated import ReplicaRun
from ltserve.jobs.run import Run
from ltserve.kernels import device
from ltserve.kernels.device import Device
from ltserve.package.adapter import AdapterFiles
from ltserve.parallel.grid import Grid
from ltserve.profiling import capacity
from ltserve.profiling.budget import Job, pack_company
from ltserve.profiling.ledger import breakdown
from ltserve.scale import world
from ltserve.scale.loading import Source
from ltserve.scale.rank import Rank
from ltserve.spec.errors import LtserveError
from ltserve.spec.memory import Measure
from ltserve.spec.scale import RankJob, RankOrder, Rehearsal, Tuning
from ltserve.spec.training import MAX_RANK, Begin, End, Feed, Outcome, Row, Settings, Update
from ltserve.text.compatibility import check_adapter
from ltserve.text.model import TemplateChoice, TextModel

_orders = msgspec.msgpack.Decoder(RankOrder)


def run(job: RankJob) -> str:
    """Returns what the command prints, if this is rank 0."""
    place, neighbours = world.neighbours(job.meeting)
    threads = capacity.threads_each(job.options.threads, neighbours)
    # The kernels have their own threads, and torch's would compete with them unless it does much of the work.
    torch.set_num_threads(threads if job.full or job.spread.cp > 1 else 1)
    source = Source(job.spec, threads, full=job.full)
    ours = Device.open(source.shape.target, place, job.options.train_precision)
    if ours.cuda and len(device.indices(ours.target)) < neighbours:
        raise LtserveError(f"each of this host's {neighbours} ranks needs a GPU of its own; use fewer, or --device cpu")
    if job.full and ours.gpu and ours.target.precision(job.options.train_precision) != "bf16":
        raise LtserveError("--full on a GPU needs bf16, as --train-precision and in the hardware")
    with device.using(ours):
        world.join(job.meeting)
        _check_alike(job, source)
        grid = Grid(source.shape.layout, job.spread)
        rank = Rank(job, source, grid)
        if grid.rank:
            while not isinstance(order := _orders.decode(world.told(b"")), End):
                rank.obey(order)
            return ""
        crew = Crew(rank, capacity.for_ranks_alone(source.shape, job.spread, neighbours, job.options, full=job.full))
        return (_tune if isinstance(job.task, Tuning) else _rehearse)(job, source, crew)


class Crew:
    """The ranks, as a `Run` sees them."""

    recalled = keeps_waiting = False

    def __init__(self, rank: Rank, memory: int) -> None:
        self._rank, self.memory = rank, memory

    def call(self, order: RankOrder) -> Any:
        world.told(msgspec.msgpack.encode(order))
        return self._rank.obey(order)

    async def train(self, order: RankOrder) -> Any:
        answer = self.call(order)
        await asyncio.sleep(0.001)  # for the loop to see a signal
        return answer

    async def begin_training(self, order: Begin, job: Job) -> Outcome:
        outcome: Outcome = await self.train(replace(order, memory=self.memory))
        return outcome

    def end_training(self) -> None:
        """The ranks end with their job."""

    def trained(self, tokens: int, loss: float) -> None:
        """They have no metrics."""


def _check_alike(job: RankJob, source: Source) -> None:
    """Under torchrun, each host has its own command, files and CPU.

    Sharded weights travel packed, and kernels of another variant or release would misread them without a word.
    """
    shape, store = source.shape, source.store
    settled = repr((job.spread, job.full, shape.layout, shape.quant, shape.kv_dtype, bool(job.replication)))
    model = store.weights_digest, store.calibration or "", store.files["config.json"]
    ours = digest(settled, *model, source.kernels_digest).encode()
    if world.told(ours) != ours:
        raise LtserveError(
            "this rank has another model, release or other options than rank 0; run one command on every host"
        )
    if (first := world.told(source.variant.encode()).decode()) != source.variant:
        raise LtserveError(
            f"the ranks must pack weights alike, and run {first} and {source.variant}; set LT_CPU_ISA on each host"
        )


def _tune(job: RankJob, source: Source, crew: Crew) -> str:
    task, shape, store = job.task, source.shape, source.store
    assert isinstance(task, Tuning)
    files = Path(task.training), Path(task.validation) if task.validation else None
    start_files = AdapterFiles.of(task.start) if task.start else None
    own = start_files.templates if start_files and not task.chat_template else {}
    brief = Brief(*files, task.method, task.settings, task.seed, task.began, task.start, job.full, templates=own)
    template = TemplateChoice.read(Path(task.chat_template) if task.chat_template else None, task.template_date)
    data = local.read(brief, TextModel(store.files, shape.vocab_size, template), shape.context_length)
    if start_files and not task.allow_base_mismatch:
        start_files.decode(shape.projections).check_base(store.weights_digest)
        check_adapter(start_files, store.name, store.files)
    plan = Plan(brief, data, Basis(shape, store.weights_digest, store.calibration, store.files, job.spread), MAX_RANK)

    def start(folder: Path) -> Run:
        return (ReplicaRun if job.replication else Run)(crew, plan, folder)

    try:
        summary = local.tune(plan, start, Path(task.output), overwrite=task.overwrite)
    except local.Interrupted:
        crew.call(End())
        raise
    for number, reading in enumerate(crew.call(Measure(False))):
        if reading.held.get("weights"):  # a job that was finished already has loaded nothing
            local.console.print(f"Rank {number} held {breakdown(reading.held)}")
    crew.call(End())
    return summary


def _rehearse(job: RankJob, source: Source, crew: Crew) -> str:
    """Two steps of several passes, so that a pass runs while the gradient and the moments are there."""
    task, shape = job.task, source.shape
    assert isinstance(task, Rehearsal)
    settings = Settings() if job.full else Settings(rank=task.rank)
    adapter = recipes.shape(settings, shape.projections, None, MAX_RANK, full=job.full)
    recipe = recipes.resolve(
        settings, "supervised", 0, adapter, examples=1, width=shape.width, length=task.tokens, balance=0, full=job.full
    )
    tokens = task.tokens + pack_company(shape, job.spread, job.full)
    lengths = (min(task.tokens, tokens - first) for first in range(0, tokens, task.tokens))
    rows = [Row([i % shape.vocab_size for i in range(n + 1)], list(range(1, n + 1)), 0) for n in lengths]
    crew.call(Begin(recipe, None, None, tokens, None, crew.memory))
    for step in 1, 2:
        crew.call(Feed([rows] * job.spread.dp * (1 + shape.layout.pp), 1 / tokens, (step, 0)))
        crew.call(Update(step, 1e-6))
    readings = crew.call(Measure(False))
    crew.call(End())
    return msgspec.json.encode(readings).decode()
