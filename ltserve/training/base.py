from collections.abc import Sequence
from dataclasses import dataclass, field

from ltserve.models.language_model import LanguageModel
from ltserve.package.manifest import Projection
from ltserve.parallel.grid import Grid
from ltserve.parallel.mesh import Mesh
from ltserve.spec.layout import DataParallelism


@dataclass(frozen=True)
class LoadedModel:
    """What is being tuned."""

    model: LanguageModel  # this rank's part
    projections: Sequence[Projection]  # of the whole
    vocab_size: int
    width: int
    carried: int = 0  # the width of what the stage before sends
    mesh: Mesh = field(default_factory=Mesh)
    grid: Grid | None = None  # a server's worker has none
    sequence_parallel: bool = False  # between their split layers, a stage's ranks each have a share of the tokens

    @property
    def parallelism(self) -> DataParallelism:
        return self.grid.parallelism if self.grid else DataParallelism()
