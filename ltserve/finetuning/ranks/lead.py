"""A rank's life. Rank 0 runs the job as a front process would, and the others follow its orders."""

import asyncio
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from ltserve.finetuning import local, recipes
from ltserve.finetuning.driver import JobDriver
from ltserve.finetuning.plan import BaseModelInfo, JobPlan, JobRequest
from ltserve.finetuning.ranks.loading import RankLoader
from ltserve.finetuning.ranks.rank import TrainingRank
from ltserve.finetuning.replicated import ReplicatedDriver
from ltserve.host.files import digest
from ltserve.kernels import device
from ltserve.kernels.device import Device
from ltserve.package.adapter import AdapterFiles
from ltserve.parallel.grid import Grid
from ltserve.profiling import capacity
from ltserve.profiling.budget import JobSize, pack_extra_tokens
from ltserve.profiling.ledger import breakdown
from ltserve.spec.distributed import MemoryProbe, RankJob, RankOrder, TuningTask
from ltserve.spec.errors import LtserveError
from ltserve.spec.memory import MeasureMemory
from ltserve.spec.training import MAX_RANK, BeginJob, EndJob, ForwardBackward, OptimizerStep, Row, Settings, TrainResult
from ltserve.text.compatibility import check_adapter
from ltserve.text.model import TemplateChoice, TextModel
from ltserve.training.distributed import world

_orders = msgspec.msgpack.Decoder(RankOrder)


def run(job: RankJob) -> str:
    """Returns what the command prints, if this is rank 0."""
    place, neighbours = world.neighbours(job.rendezvous)
    threads = capacity.threads_each(job.options.threads, neighbours)
    # The kernels have their own threads, and torch's would compete with them unless it does much of the work.
    torch.set_num_threads(threads if job.full or job.parallelism.cp > 1 else 1)
    source = RankLoader(job.spec, threads, full=job.full)
    ours = Device.open(source.shape.target, place, job.options.train_precision)
    if ours.cuda and len(device.indices(ours.target)) < neighbours:
        raise LtserveError(f"each of this host's {neighbours} ranks needs a GPU of its own; use fewer, or --device cpu")
    if job.full and ours.gpu and ours.target.precision(job.options.train_precision) != "bf16":
        raise LtserveError("--full on a GPU needs bf16, as --train-precision and in the hardware")
    with device.using(ours):
        world.join(job.rendezvous)
        _check_alike(job, source)
        grid = Grid(source.shape.layout, job.parallelism)
        rank = TrainingRank(job, source, grid)
        if grid.rank:
            while not isinstance(order := _orders.decode(world.broadcast(b"")), EndJob):
                rank.execute(order)
            return ""
        rank_group = RankGroup(
            rank, capacity.for_ranks_alone(source.shape, job.parallelism, neighbours, job.options, full=job.full)
        )
        return (_tune if isinstance(job.task, TuningTask) else _probe_memory)(job, source, rank_group)


class RankGroup:
    """The ranks, as a `JobDriver` sees them."""

    recalled = keeps_waiting = False

    def __init__(self, rank: TrainingRank, memory: int) -> None:
        self._rank, self.memory = rank, memory

    def call(self, order: RankOrder) -> Any:
        world.broadcast(msgspec.msgpack.encode(order))
        return self._rank.execute(order)

    async def train(self, order: RankOrder) -> Any:
        answer = self.call(order)
        await asyncio.sleep(0.001)  # for the loop to see a signal
        return answer

    async def begin_training(self, order: BeginJob, job: JobSize) -> TrainResult:
        outcome: TrainResult = await self.train(replace(order, memory=self.memory))
        return outcome

    def end_training(self) -> None:
        """The ranks end with their job."""

    def trained(self, tokens: int, loss: float) -> None:
        """They have no metrics."""


def _check_alike(job: RankJob, source: RankLoader) -> None:
    """Under torchrun, each host has its own command, files and CPU.

    Sharded weights travel packed, and kernels of another variant or release would misread them without a word.
    """
    shape, store = source.shape, source.store
    settled = repr((job.parallelism, job.full, shape.layout, shape.quant, shape.kv_dtype, bool(job.replication)))
    model = store.weights_digest, store.calibration or "", store.files["config.json"]
    ours = digest(settled, *model, source.kernels_digest).encode()
    if world.broadcast(ours) != ours:
        raise LtserveError(
            "this rank has another model, release or other options than rank 0; run one command on every host"
        )
    if (first := world.broadcast(source.variant.encode()).decode()) != source.variant:
        raise LtserveError(
            f"the ranks must pack weights alike, and run {first} and {source.variant}; set LT_CPU_ISA on each host"
        )


def _tune(job: RankJob, source: RankLoader, rank_group: RankGroup) -> str:
    task, shape, store = job.task, source.shape, source.store
    assert isinstance(task, TuningTask)
    files = Path(task.training), Path(task.validation) if task.validation else None
    start_files = AdapterFiles.of(task.start) if task.start else None
    own = start_files.templates if start_files and not task.chat_template else {}
    job_request = JobRequest(
        *files, task.method, task.settings, task.seed, task.began, task.start, job.full, templates=own
    )
    template = TemplateChoice.read(Path(task.chat_template) if task.chat_template else None, task.template_date)
    data = local.read(job_request, TextModel(store.files, shape.vocab_size, template), shape.context_length)
    if start_files and not task.allow_base_mismatch:
        start_files.decode(shape.projections).check_base(store.weights_digest)
        check_adapter(start_files, store.name, store.files)
    plan = JobPlan(
        job_request,
        data,
        BaseModelInfo(shape, store.weights_digest, store.calibration, store.files, job.parallelism),
        MAX_RANK,
    )

    def start(folder: Path) -> JobDriver:
        return (ReplicatedDriver if job.replication else JobDriver)(rank_group, plan, folder)

    try:
        summary = local.tune(plan, start, Path(task.output), overwrite=task.overwrite)
    except local.Interrupted:
        rank_group.call(EndJob())
        raise
    for number, reading in enumerate(rank_group.call(MeasureMemory(False))):
        if reading.held.get("weights"):  # a job that was finished already has loaded nothing
            local.console.print(f"Rank {number} held {breakdown(reading.held)}")
    rank_group.call(EndJob())
    return summary


def _probe_memory(job: RankJob, source: RankLoader, rank_group: RankGroup) -> str:
    """Two steps of several passes, so that a pass runs while the gradient and the moments are there."""
    task, shape = job.task, source.shape
    assert isinstance(task, MemoryProbe)
    settings = Settings() if job.full else Settings(rank=task.rank)
    adapter = recipes.shape(settings, shape.projections, None, MAX_RANK, full=job.full)
    recipe = recipes.resolve(
        settings, "supervised", 0, adapter, examples=1, width=shape.width, length=task.tokens, balance=0, full=job.full
    )
    tokens = task.tokens + pack_extra_tokens(shape, job.parallelism, job.full)
    lengths = (min(task.tokens, tokens - first) for first in range(0, tokens, task.tokens))
    rows = [Row([i % shape.vocab_size for i in range(n + 1)], list(range(1, n + 1)), 0) for n in lengths]
    rank_group.call(BeginJob(recipe, None, None, tokens, None, rank_group.memory))
    for step in 1, 2:
        rank_group.call(ForwardBackward([rows] * job.parallelism.dp * (1 + shape.layout.pp), 1 / tokens, (step, 0)))
        rank_group.call(OptimizerStep(step, 1e-6))
    readings = rank_group.call(MeasureMemory(False))
    rank_group.call(EndJob())
    return msgspec.json.encode(readings).decode()
