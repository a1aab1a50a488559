"""One rank's answer to each order. All get the same ones."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

import msgspec
import torch
from msgspec.structs import replace

from ltserve.parallel.grid import Grid, add_up
from ltserve.scale import world
from ltserve.scale.loading import Source
from ltserve.scale.meter import Meter
from ltserve.spec.memory import Bytes, Measure, Reading
from ltserve.spec.scale import Commit, Convene, Quorum, RankJob, RankOrder
from ltserve.spec.training import Begin, End, Feed, Outcome
from ltserve.training.adapter import TrainedAdapter
from ltserve.training.full import TrainedWeights
from ltserve.training.subject import Subject
from ltserve.training.trainer import Trainer

if TYPE_CHECKING:
    from ltserve.scale.replica import Replica

T = TypeVar("T")

Answer = Outcome | Quorum | list[Reading] | None


class _Unshared:
    """Nothing is served, so the trainer has its thread to itself."""

    def pause(self) -> None:
        pass

    def aside(self, work: Callable[[], T]) -> T:
        return work()


class Rank:
    def __init__(self, job: RankJob, source: Source, grid: Grid) -> None:
        self._job, self._source, self._grid = job, source, grid
        self._meter = Meter()
        self._replica: Replica | None = None

    def obey(self, order: RankOrder) -> Answer:
        match order:
            case Begin():
                return self._begin(order)
            case Feed():
                return self._feed(order)
            case Convene():
                return self._joined(order).convene(order)
            case Commit():
                assert self._replica
                return self._replica.commit(order)
            case Measure():
                ours, ranks = msgspec.msgpack.encode(self._meter.read()), range(torch.distributed.get_world_size())
                return [msgspec.msgpack.decode(world.told(ours, rank), type=Reading) for rank in ranks]
            case End():
                return None
        return self._trainer.obey(order)

    def _begin(self, order: Begin) -> Outcome:
        (base, self._units), source, turns = self._source.load(self._grid), self._source, _Unshared()
        subject: Subject
        if order.recipe.full:
            assert self._units
            subject = TrainedWeights(base, order, self._units, source.holders)
        else:
            subject = TrainedAdapter(base, order, turns)
        with self._passing(learns=False):
            self._trainer = Trainer(base, order, turns, subject)
        shards = self._grid.spread.copies if self._units else 1
        frozen: Bytes = {"weights": source.shape.ranks[base.mesh.rank].weight_bytes // shards}
        self._meter.begin(frozen | subject.held)
        return Outcome(note=self._trainer.summary)

    def _feed(self, order: Feed) -> Outcome:
        """The packs are dealt to the lanes in turn. An empty one only keeps its lane in step with the others."""
        lane, (step, first) = self._grid.lane, order.place
        ours = order.packs[lane :: self._grid.spread.dp]
        place, largest = (step, first + lane * len(ours)), max(sum(row.read for row in rows) for rows in order.packs)
        ours = [rows for rows in ours if rows or self._units]
        with self._passing(learns=order.weight is not None):
            outcome = self._trainer.obey(replace(order, packs=ours, place=place, tokens=largest))
        tally = torch.tensor([outcome.loss, outcome.right] if self._grid.speaks else [0, 0], dtype=torch.float64)
        loss, right = add_up(tally).tolist()
        return Outcome(loss=loss, right=int(right))

    def _passing(self, *, learns: bool) -> AbstractContextManager[None]:
        return self._units.passing(learns=learns) if self._units else nullcontext()

    def _joined(self, order: Convene) -> "Replica":
        """Not before it is ready, since the others wait for every replica that the lighthouse hears from."""
        if not self._replica:
            from ltserve.scale.replica import Replica  # torchft is an extra

            assert self._job.replication
            self._replica = Replica(self._job.replication, self._trainer.subject, order.step)
        return self._replica
