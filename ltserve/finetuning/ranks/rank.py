"""One rank of a distributed job. Every rank executes the same commands."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

import msgspec
import psutil
import torch
from msgspec.structs import replace

from ltserve.finetuning.ranks.loading import RankLoader
from ltserve.finetuning.ranks.profiler import RankProfiler
from ltserve.parallel.training_mesh import TrainingMesh, all_reduce_sum
from ltserve.spec.distributed import Commit, CountSent, JoinQuorum, Quorum, RankCommand, RankJob
from ltserve.spec.memory import Bytes, MeasureMemory, MemoryReading
from ltserve.spec.training import BeginJob, EndJob, ForwardBackward, TrainResult, input_tokens
from ltserve.training.adapter import TrainedAdapter
from ltserve.training.distributed import world
from ltserve.training.full import TrainedWeights
from ltserve.training.trainable import Trainable
from ltserve.training.trainer import Trainer

if TYPE_CHECKING:
    from ltserve.training.distributed.replica import Replica

T = TypeVar("T")

Answer = TrainResult | Quorum | list[MemoryReading] | int | None


class _Unshared:
    """Nothing is served, so the trainer has its thread to itself."""

    def pause(self) -> None:
        pass

    def run_while_serving(self, work: Callable[[], T]) -> T:
        return work()


class TrainingRank:
    def __init__(self, job: RankJob, loader: RankLoader, training_mesh: TrainingMesh) -> None:
        self._job, self._loader, self._mesh = job, loader, training_mesh
        self._profiler = RankProfiler()
        self._replica: Replica | None = None

    def execute(self, command: RankCommand) -> Answer:
        match command:
            case BeginJob():
                return self._begin(command)
            case ForwardBackward():
                return self._forward_backward(command)
            case JoinQuorum():
                return self._joined(command).join_quorum(command)
            case Commit():
                assert self._replica
                return self._replica.commit(command)
            case MeasureMemory():
                reading = msgspec.msgpack.encode(self._profiler.read())
                ranks = range(torch.distributed.get_world_size())
                return [msgspec.msgpack.decode(world.broadcast(reading, rank), type=MemoryReading) for rank in ranks]
            case CountSent():  # Gloo writes to its sockets, so the kernel's count of written bytes has all that it sent
                written = psutil.Process().io_counters().write_chars if psutil.LINUX else 0
                return int(all_reduce_sum(torch.tensor(written))) // torch.distributed.get_world_size()
            case EndJob():
                return None
        return self._trainer.execute(command)

    def _begin(self, command: BeginJob) -> TrainResult:
        (base, self._fsdp), loader, sharing = self._loader.load(self._mesh), self._loader, _Unshared()
        trainable: Trainable
        if command.recipe.full:
            assert self._fsdp
            trainable = TrainedWeights(base, command, self._fsdp, loader.holders, loader.hidden)
        else:
            trainable = TrainedAdapter(base, command, sharing)
        with self._passing(learns=False):
            self._trainer = Trainer(base, command, sharing, trainable)
        share = loader.shape.with_experts_spread(base.parallelism).ranks[base.mesh.rank]
        frozen: Bytes = {"weights": share.frozen_bytes(base.parallelism)}
        self._profiler.begin(frozen | trainable.memory)
        return TrainResult(note=self._trainer.summary)

    def _forward_backward(self, command: ForwardBackward) -> TrainResult:
        """Runs this data-parallel rank's microbatches. An empty one only keeps it in step with the others."""
        dp_rank, (step, first) = self._mesh.dp_rank, command.first_microbatch
        local = command.microbatches[dp_rank :: self._mesh.parallelism.dp]
        first_microbatch = step, first + dp_rank * len(local)
        largest = max(map(input_tokens, command.microbatches))
        local = [rows for rows in local if rows or self._fsdp or self._mesh.ep_group]
        command = replace(command, microbatches=local, first_microbatch=first_microbatch, tokens=largest)
        with self._passing(learns=command.weight is not None):
            result = self._trainer.execute(command)
        totals = torch.tensor([result.loss, result.correct] if self._mesh.reports_loss else [0, 0], dtype=torch.float64)
        loss, correct = all_reduce_sum(totals).tolist()
        return TrainResult(loss=loss, correct=int(correct))

    def _passing(self, *, learns: bool) -> AbstractContextManager[None]:
        return self._fsdp.passing(learns=learns) if self._fsdp else nullcontext()

    def _joined(self, command: JoinQuorum) -> "Replica":
        """Joins torchft only once loaded, since the others wait for every replica that the lighthouse knows."""
        if not self._replica:
            from ltserve.training.distributed.replica import Replica  # torchft is an extra

            assert self._job.replication
            self._replica = Replica(self._job.replication, self._trainer.trainable, command)
        return self._replica
