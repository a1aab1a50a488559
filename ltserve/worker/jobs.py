"""The worker's side of a fine-tuning job. What goes wrong in one is an answer, and serving goes on."""

import traceback
from functools import cached_property

from ltserve.package.reader import Package
from ltserve.parallel.mesh import Mesh
from ltserve.profiling.budget import Shortfall, out_of_memory
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import (
    BeginJob,
    EndJob,
    ForwardBackward,
    OptimizerStep,
    SaveResult,
    SaveState,
    TrainCommand,
    TrainResult,
)
from ltserve.training.adapter import TrainedAdapter
from ltserve.training.base import LoadedModel
from ltserve.training.pipeline import ThreadSharing
from ltserve.training.trainer import Trainer
from ltserve.worker import eager
from ltserve.worker.adapters import AdapterCache
from ltserve.worker.arena import Arena
from ltserve.worker.gpu_memory import GpuArena
from ltserve.worker.graphs import Graphs


class JobSlot:
    def __init__(
        self,
        package: Package,
        graphs: Graphs,
        mesh: Mesh,
        arena: Arena | GpuArena,
        turns: ThreadSharing,
        adapters: AdapterCache,
    ) -> None:
        self._package, self._graphs, self._arena, self._turns = package, graphs, arena, turns
        self._mesh, self._adapters = mesh, adapters
        self._trainer: Trainer | None = None

    def execute(self, order: TrainCommand) -> TrainResult:
        try:
            return self._obey(order)
        except Shortfall as error:
            return TrainResult(fault=str(error), needs=error.needs)
        except LtserveError as error:
            return TrainResult(fault=str(error))
        except OSError as error:
            return TrainResult(fault=f"the job's files cannot be read or written: {error}")
        except Exception as error:
            if self._mesh.world.size > 1 and isinstance(order, ForwardBackward | OptimizerStep):
                raise  # its peers are in the middle of an exchange, and only a new generation is sure to be in step
            if self._arena.ran_out(error):
                return TrainResult(fault=out_of_memory(self._arena.held()))
            traceback.print_exc()
            return TrainResult(fault=f"the trainer failed: {type(error).__name__}: {error!s:.500}")

    def _obey(self, order: TrainCommand) -> TrainResult:
        if isinstance(order, SaveState | SaveResult):
            self._arena.trim()  # the file is built in the room of the activations
        if not isinstance(order, BeginJob | EndJob):
            return self._trainer.execute(order) if self._trainer else TrainResult(orphaned=True)
        self._trainer, self._adapters.lent = None, False
        self._arena.label({})
        self._arena.grant(0 if isinstance(order, EndJob) else order.memory)
        if isinstance(order, EndJob):
            return TrainResult()
        lent = self._adapters.lend() if order.recipe.rewards else None
        self._trainer = Trainer(self._base, order, self._turns, TrainedAdapter(self._base, order, self._turns, lent))
        self._arena.label(self._trainer.trainable.held)
        self._arena.trim()
        return TrainResult(note=self._trainer.summary)

    @cached_property
    def _base(self) -> LoadedModel:
        """Built for the first job, so that a server which never trains pays nothing."""
        model = self._turns.aside(lambda: eager.build(self._package, self._graphs, self._mesh.rank))
        eager.check(model, self._graphs)
        native, carried = self._graphs.native, self._graphs.rank.carried
        return LoadedModel(
            model, native.projections, self._package.manifest.vocab_size, native.width, carried, self._mesh
        )
