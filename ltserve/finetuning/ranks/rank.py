"""One rank's answer to each order. All get the same ones."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

import msgspec
import torch
from msgspec.structs import replace

from ltserve.finetuning.ranks.loading import RankLoader
from ltserve.finetuning.ranks.meter import RankMeter
from ltserve.parallel.grid import Grid, add_up
from ltserve.spec.distributed import Commit, JoinQuorum, Quorum, RankJob, RankOrder
from ltserve.spec.memory import Bytes, MeasureMemory, MemoryReading
from ltserve.spec.training import BeginJob, EndJob, ForwardBackward, TrainResult
from ltserve.training.adapter import TrainedAdapter
from ltserve.training.distributed import world
from ltserve.training.full import TrainedWeights
from ltserve.training.trainable import Trainable
from ltserve.training.trainer import Trainer

if TYPE_CHECKING:
    from ltserve.training.distributed.replica import Replica

T = TypeVar("T")

Answer = TrainResult | Quorum | list[MemoryReading] | None


class _Unshared:
    """Nothing is served, so the trainer has its thread to itself."""

    def pause(self) -> None:
        pass

    def aside(self, work: Callable[[], T]) -> T:
        return work()


class TrainingRank:
    def __init__(self, job: RankJob, source: RankLoader, grid: Grid) -> None:
        self._job, self._source, self._grid = job, source, grid
        self._meter = RankMeter()
        self._replica: Replica | None = None

    def execute(self, order: RankOrder) -> Answer:
        match order:
            case BeginJob():
                return self._begin(order)
            case ForwardBackward():
                return self._feed(order)
            case JoinQuorum():
                return self._joined(order).join_quorum(order)
            case Commit():
                assert self._replica
                return self._replica.commit(order)
            case MeasureMemory():
                ours, ranks = msgspec.msgpack.encode(self._meter.read()), range(torch.distributed.get_world_size())
                return [msgspec.msgpack.decode(world.broadcast(ours, rank), type=MemoryReading) for rank in ranks]
            case EndJob():
                return None
        return self._trainer.execute(order)

    def _begin(self, order: BeginJob) -> TrainResult:
        (base, self._units), source, turns = self._source.load(self._grid), self._source, _Unshared()
        trainable: Trainable
        if order.recipe.full:
            assert self._units
            trainable = TrainedWeights(base, order, self._units, source.holders)
        else:
            trainable = TrainedAdapter(base, order, turns)
        with self._passing(learns=False):
            self._trainer = Trainer(base, order, turns, trainable)
        shards = self._grid.parallelism.copies if self._units else 1
        frozen: Bytes = {"weights": source.shape.ranks[base.mesh.rank].weight_bytes // shards}
        self._meter.begin(frozen | trainable.held)
        return TrainResult(note=self._trainer.summary)

    def _feed(self, order: ForwardBackward) -> TrainResult:
        """The packs are dealt to the lanes in turn. An empty one only keeps its lane in step with the others."""
        dp_rank, (step, first) = self._grid.dp_rank, order.place
        ours = order.packs[dp_rank :: self._grid.parallelism.dp]
        place, largest = (step, first + dp_rank * len(ours)), max(sum(row.read for row in rows) for rows in order.packs)
        ours = [rows for rows in ours if rows or self._units]
        with self._passing(learns=order.weight is not None):
            outcome = self._trainer.execute(replace(order, packs=ours, place=place, tokens=largest))
        tally = torch.tensor([outcome.loss, outcome.right] if self._grid.reports_loss else [0, 0], dtype=torch.float64)
        loss, right = add_up(tally).tolist()
        return TrainResult(loss=loss, right=int(right))

    def _passing(self, *, learns: bool) -> AbstractContextManager[None]:
        return self._units.passing(learns=learns) if self._units else nullcontext()

    def _joined(self, order: JoinQuorum) -> "Replica":
        """Not before it is ready, since the others wait for every replica that the lighthouse hears from."""
        if not self._replica:
            from ltserve.training.distributed.replica import Replica  # torchft is an extra

            assert self._job.replication
            self._replica = Replica(self._job.replication, self._trainer.trainable, order.step)
        return self._replica
