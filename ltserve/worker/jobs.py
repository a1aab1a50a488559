"""The worker's side of a fine-tuning job. What goes wrong in one is an answer, and serving goes on."""

import contextlib
import traceback
from functools import cached_property

from ltserve.host import allocator
from ltserve.package.reader import Package
from ltserve.parallel.mesh import Mesh
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import Begin, End, Feed, Order, Outcome, Update
from ltserve.training.base import Base
from ltserve.training.pipeline import Turns
from ltserve.training.trainer import Trainer
from ltserve.worker import eager
from ltserve.worker.graphs import Graphs


class JobSlot:
    def __init__(self, package: Package, graphs: Graphs, mesh: Mesh, memory: int, turns: Turns) -> None:
        self._package, self._graphs, self._memory, self._turns = package, graphs, memory, turns
        self._mesh = mesh
        self._trainer: Trainer | None = None
        self._held = contextlib.ExitStack()

    def obey(self, order: Order) -> Outcome:
        try:
            return self._obey(order)
        except LtserveError as error:
            return Outcome(fault=str(error))
        except OSError as error:
            return Outcome(fault=f"the job's files cannot be read or written: {error}")
        except Exception as error:
            if self._mesh.world.size > 1 and isinstance(order, Feed | Update):
                raise  # its peers are in the middle of an exchange, and only a new generation is sure to be in step
            traceback.print_exc()
            return Outcome(fault=f"the trainer failed: {type(error).__name__}: {error!s:.500}")

    def _obey(self, order: Order) -> Outcome:
        if not isinstance(order, Begin | End):
            return self._trainer.obey(order) if self._trainer else Outcome(orphaned=True)
        self._trainer = None
        self._held.close()
        if isinstance(order, End):
            return Outcome()
        self._held.enter_context(allocator.keeping_freed())
        self._trainer = Trainer(self._base, order, self._memory, self._turns)
        return Outcome(note=self._trainer.summary)

    @cached_property
    def _base(self) -> Base:
        """Built for the first job, so that a server which never trains pays nothing."""
        model = self._turns.aside(lambda: eager.build(self._package, self._graphs, self._mesh.rank))
        eager.check(model, self._graphs)
        native, carried = self._graphs.native, self._graphs.rank.carried
        return Base(model, native.projections, self._package.manifest.vocab_size, native.width, carried, self._mesh)
