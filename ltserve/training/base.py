from collections.abc import Sequence
from dataclasses import dataclass, field

from ltserve.models.language_model import LanguageModel
from ltserve.package.manifest import Projection
from ltserve.parallel.mesh import Mesh
from ltserve.parallel.training_mesh import TrainingMesh
from ltserve.spec.layout import DataParallelism


@dataclass(frozen=True)
class LoadedModel:
    """The base model of a job, as one rank holds it."""

    model: LanguageModel  # this rank's part
    projections: Sequence[Projection]  # of the whole model
    vocab_size: int
    width: int
    input_width: int = 0  # the width of the activations that the previous pipeline stage sends
    mesh: Mesh = field(default_factory=Mesh)
    training_mesh: TrainingMesh | None = None  # a server's worker has none
    sequence_parallel: bool = False  # between parallel layers, each rank of a stage has a share of the tokens

    @property
    def parallelism(self) -> DataParallelism:
        return self.training_mesh.parallelism if self.training_mesh else DataParallelism()

    @property
    def in_lockstep(self) -> bool:
        """Whether passes need other data-parallel ranks' weights, so that every rank must run every pass."""
        return self.parallelism.shard == "weights" or bool(self.training_mesh and self.training_mesh.ep_group)
