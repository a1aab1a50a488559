"""A rank's main function. Rank 0 runs the job driver, and the others execute the commands that it broadcasts."""

import asyncio
from functools import partial
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from ltserve.finetuning import local, recipes
from ltserve.finetuning.driver import JobDriver
from ltserve.finetuning.plan import NO_IMAGES, BaseModelInfo
from ltserve.finetuning.ranks.loading import RankLoader
from ltserve.finetuning.ranks.rank import TrainingRank
from ltserve.finetuning.replicated import ReplicatedDriver
from ltserve.host.files import digest
from ltserve.kernels import device
from ltserve.kernels.device import Device
from ltserve.parallel.training_mesh import TrainingMesh
from ltserve.profiling import capacity
from ltserve.profiling.budget import JobSize, microbatch_extra_tokens, passes_per_command
from ltserve.profiling.ledger import breakdown
from ltserve.spec.distributed import CountSent, MemoryProbe, ProbeResult, RankCommand, RankJob, TuningTask
from ltserve.spec.errors import LtserveError
from ltserve.spec.images import ImageFile
from ltserve.spec.memory import MeasureMemory
from ltserve.spec.training import (
    MAX_RANK,
    BeginJob,
    EndJob,
    ForwardBackward,
    OptimizerStep,
    PackedSequence,
    Settings,
    TrainResult,
)
from ltserve.training.distributed import world

_commands = msgspec.msgpack.Decoder(RankCommand)


def run(job: RankJob) -> str:
    """Returns what the command prints, if this is rank 0."""
    local_rank, local_world_size = world.local_ranks(job.rendezvous)
    threads = capacity.threads_per_rank(job.options.threads, local_world_size)
    # The kernels have their own threads, and torch's would compete with them unless it does much of the work.
    torch.set_num_threads(threads if job.task.full or job.parallelism.cp > 1 else 1)
    loader = RankLoader(job.spec, threads, full=job.task.full)
    rank_device = Device.open(loader.shape.target, local_rank, job.options.train_precision)
    if rank_device.cuda and len(device.indices(rank_device.target)) < local_world_size:
        raise LtserveError(
            f"each of this host's {local_world_size} ranks needs a GPU of its own; use fewer, or --device cpu"
        )
    precision = rank_device.target.precision(job.options.train_precision)
    if job.task.full and precision in ("fp16", "tf32"):
        raise LtserveError("--full on a GPU needs bf16 or fp8, as --train-precision and in the hardware")
    with device.using(rank_device):
        world.join(job.rendezvous)
        _check_alike(job, loader)
        training_mesh = TrainingMesh(loader.shape.layout, job.parallelism, loader.shape.expert_ranks(job.parallelism))
        rank = TrainingRank(job, loader, training_mesh)
        if training_mesh.rank:
            while not isinstance(command := _commands.decode(world.broadcast(b"")), EndJob):
                rank.execute(command)
            return ""
        rank_group = RankGroup(
            rank,
            capacity.distributed_train_bytes(
                loader.shape, job.parallelism, local_world_size, job.options, full=job.task.full
            ),
        )
        return (_tune if isinstance(job.task, TuningTask) else _probe_memory)(job, loader, rank_group)


class RankGroup:
    """The transport from a `JobDriver` on rank 0 to all the ranks."""

    reclaim_requested = waiting_for_memory = False

    def __init__(self, rank: TrainingRank, memory: int) -> None:
        self._rank, self.memory = rank, memory

    def call(self, command: RankCommand) -> Any:
        world.broadcast(msgspec.msgpack.encode(command))
        return self._rank.execute(command)

    async def train(self, command: RankCommand) -> Any:
        answer = self.call(command)
        await asyncio.sleep(0.001)  # for the loop to see a signal
        return answer

    async def begin_training(self, command: BeginJob, job: JobSize) -> TrainResult:
        result: TrainResult = await self.train(replace(command, memory=self.memory))
        return result

    async def encode_image(self, file: ImageFile) -> bytes:
        raise LtserveError(NO_IMAGES)

    def end_training(self) -> None:
        """Does nothing, since the ranks exit with their job."""

    def trained(self, tokens: int, loss: float) -> None:
        """Does nothing, since ranks export no metrics."""


def _check_alike(job: RankJob, loader: RankLoader) -> None:
    """Refuses ranks that differ from rank 0, since under torchrun each host has its own command, files and CPU.

    Sharded weights travel packed, and kernels of another variant or release would misread them without a word.
    """
    shape, store = loader.shape, loader.store
    settled = repr((job.parallelism, job.task.full, shape.layout, shape.quant, shape.kv_dtype, bool(job.replication)))
    model = store.weights_digest, store.calibration or "", store.files["config.json"]
    identity = digest(settled, *model, loader.kernels_digest).encode()
    if world.broadcast(identity) != identity:
        raise LtserveError(
            "this rank has another model, release or other options than rank 0; run one command on every host"
        )
    if (first := world.broadcast(loader.variant.encode()).decode()) != loader.variant:
        raise LtserveError(
            f"the ranks use different CPU kernels ({first} and {loader.variant}), which pack weights differently; "
            "set LT_CPU_ISA on each host"
        )


def _tune(job: RankJob, loader: RankLoader, rank_group: RankGroup) -> str:
    shape, store = loader.shape, loader.store
    assert isinstance(job.task, TuningTask)
    tuning = local.LocalJob(job.task, store.files, shape.vocab_size, shape.context_length)
    base = BaseModelInfo(shape, store.weights_digest, store.calibration, store.files, job.parallelism)
    try:
        summary = tuning.run(base, partial(ReplicatedDriver if job.replication else JobDriver, rank_group))
    except local.Interrupted:
        rank_group.call(EndJob())
        raise
    for number, reading in enumerate(rank_group.call(MeasureMemory(False))):
        if reading.held.get("weights"):  # a job that was finished already has loaded nothing
            local.console.print(f"Rank {number} held {breakdown(reading.held)}")
    rank_group.call(EndJob())
    return summary


def _probe_memory(job: RankJob, loader: RankLoader, rank_group: RankGroup) -> str:
    """Measures two steps of several passes, so that some pass runs while the gradient and the moments are held."""
    task, shape = job.task, loader.shape
    assert isinstance(task, MemoryProbe)
    settings = Settings() if job.task.full else Settings(rank=task.rank)
    adapter = recipes.lora_config(settings, shape.projections, None, MAX_RANK, full=job.task.full)
    recipe = recipes.resolve(
        settings,
        "supervised",
        0,
        adapter,
        examples=1,
        width=shape.hidden_size,
        length=task.tokens,
        aux_loss_weight=0,
        full=job.task.full,
    )
    tokens = task.tokens + microbatch_extra_tokens(shape, job.parallelism, job.task.full)
    lengths = (min(task.tokens, tokens - first) for first in range(0, tokens, task.tokens))
    rows = [PackedSequence([i % shape.vocab_size for i in range(n + 1)], list(range(1, n + 1)), 0) for n in lengths]
    rank_group.call(BeginJob(recipe, None, None, tokens, None, rank_group.memory))
    counts, passes = [], 1 + shape.layout.pp
    together = min(passes, passes_per_command(shape.layout, job.parallelism))
    for step in 1, 2:
        for _ in range(-(-passes // together)):
            rank_group.call(ForwardBackward([rows] * job.parallelism.dp * together, 1 / tokens, (step, 0)))
        rank_group.call(OptimizerStep(step, 1e-6))
        counts.append(rank_group.call(CountSent()))
    readings = rank_group.call(MeasureMemory(False))
    rank_group.call(EndJob())
    return msgspec.json.encode(ProbeResult(readings, counts[1] - counts[0])).decode()
