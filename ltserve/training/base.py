from collections.abc import Sequence
from dataclasses import dataclass, field

from ltserve.models.language_model import LanguageModel
from ltserve.package.manifest import Projection
from ltserve.parallel.mesh import Mesh


@dataclass(frozen=True)
class Base:
    """What is being tuned."""

    model: LanguageModel  # this rank's part
    projections: Sequence[Projection]  # of the whole
    vocab_size: int
    width: int
    carried: int = 0  # the width of what the stage before sends
    mesh: Mesh = field(default_factory=Mesh)
