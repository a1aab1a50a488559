from pathlib import Path
from typing import Protocol

from torch import Tensor

from ltserve.spec.memory import Bytes
from ltserve.spec.training import OptimizerStep, Row, SaveResult
from ltserve.training.batch import PackedBatch


class Trainable(Protocol):
    """What a job changes: an adapter, or every weight. All ranks call each method together."""

    size: int  # values in the whole
    own: int  # and in this rank's layers
    held: Bytes

    def batch(self, rows: list[Row], balance: float, seed: int | None, *, reference: bool = False) -> PackedBatch:
        """Without a `seed` there is no dropout. The `reference` is the model that the job started from."""

    def collect(self) -> list[Tensor]:
        """Sums the gradient over the ranks, and returns this one's share of it."""

    def step(self, order: OptimizerStep) -> float:
        """Applies what was collected and clears it. Returns its norm before clipping."""

    def state(self) -> list[Tensor]:
        """This rank's share of the parameters and the moments. Whoever changes them calls `publish`."""

    def publish(self) -> None: ...

    def save_state(self, path: Path) -> None:
        """It fits any layout and any number of ranks."""

    def save(self, order: SaveResult) -> None: ...
