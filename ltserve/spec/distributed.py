"""A job that `lt-tune` spreads over ranks of torch.distributed. Rank 0 leads, and tells the others each order."""

from datetime import datetime

from msgspec import Struct

from ltserve.spec.layout import DataParallelism
from ltserve.spec.memory import MeasureMemory
from ltserve.spec.options import BuildSpec, EngineOptions
from ltserve.spec.request import Adapter
from ltserve.spec.training import Method, OptimizerStep, Settings, TrainCommand


class TuningTask(Struct, frozen=True, tag=True):
    training: str
    validation: str | None
    method: Method | None
    settings: Settings
    seed: int
    began: datetime
    start: Adapter | None
    allow_base_mismatch: bool
    chat_template: str | None
    template_date: str | None
    output: str
    overwrite: bool


class MemoryProbe(Struct, frozen=True, tag=True):
    """A few steps on made-up examples, to measure the memory."""

    tokens: int  # in the longest example
    rank: int


class Replication(Struct, frozen=True):
    lighthouse: str  # host and port
    seconds: int  # for each wait on another replica


class FileRendezvous(Struct, frozen=True):
    """Where the ranks find each other, if torchrun has not started them."""

    file: str
    rank: int
    ranks: int


class RankJob(Struct, frozen=True):
    spec: BuildSpec
    task: TuningTask | MemoryProbe
    parallelism: DataParallelism
    full: bool
    options: EngineOptions  # of which ranks use the threads, the memory and the precision
    replication: Replication | None = None
    rendezvous: FileRendezvous | None = None


class JoinQuorum(Struct, frozen=True, array_like=True, tag=True):
    """Find the replicas that share the next step. Those that are behind take the state of one that is not."""

    identity: str
    step: int  # the last one done
    progress: bytes


class Commit(Struct, frozen=True, array_like=True, tag=True):
    """Sum the gradient over those replicas, and apply it unless one was lost meanwhile."""

    update: OptimizerStep
    loss: float
    right: int


RankOrder = TrainCommand | JoinQuorum | Commit | MeasureMemory


class Quorum(Struct, frozen=True):
    place: int  # ours
    size: int
    progress: bytes | None  # a peer's, if this replica has just taken its state
