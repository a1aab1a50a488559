"""A job on ranks of torch.distributed. Rank 0 drives it, and broadcasts each command to the others."""

from datetime import datetime

from msgspec import Struct

from ltserve.spec.layout import DataParallelism
from ltserve.spec.memory import MeasureMemory, MemoryReading
from ltserve.spec.options import BuildSpec, EngineOptions
from ltserve.spec.request import Adapter
from ltserve.spec.training import DataSource, GrpoSettings, Method, OptimizerStep, Settings, TrainCommand


class TuningTask(Struct, frozen=True, tag=True):
    """What `lt-tune` was asked to train."""

    training: DataSource
    validation: DataSource | None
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
    full: bool
    rewards: GrpoSettings | None


class MemoryProbe(Struct, frozen=True, tag=True):
    """Run a few steps on synthetic examples, to measure their memory and their traffic."""

    tokens: int  # in the longest example
    rank: int
    full: bool


class ProbeResult(Struct, frozen=True):
    readings: list[MemoryReading]
    sent: int  # the bytes that the average rank sent in a step


class Replication(Struct, frozen=True):
    lighthouse: str  # host and port
    seconds: int  # for each wait on another replica


class FileRendezvous(Struct, frozen=True):
    """Where the ranks find each other, if torchrun has not started them."""

    file: str
    rank: int
    ranks: int


class RankJob(Struct, frozen=True):
    """What a training rank is started with."""

    spec: BuildSpec
    task: TuningTask | MemoryProbe
    parallelism: DataParallelism
    options: EngineOptions  # ranks read only the threads, the memory and the precision
    replication: Replication | None = None
    rendezvous: FileRendezvous | None = None


class JoinQuorum(Struct, frozen=True, array_like=True, tag=True):
    """Find the replicas that share the next step. One that is behind copies the state of one that is up to date."""

    identity: str
    step: int  # the last one done
    progress: bytes


class Commit(Struct, frozen=True, array_like=True, tag=True):
    """Sum the gradient over the quorum, and apply it unless a replica has failed meanwhile."""

    update: OptimizerStep
    loss: float
    correct: int


class CountSent(Struct, frozen=True, array_like=True, tag=True):
    """Report the bytes that the average rank has sent so far."""


RankCommand = TrainCommand | JoinQuorum | Commit | MeasureMemory | CountSent


class Quorum(Struct, frozen=True):
    replica_rank: int
    size: int
    progress: bytes | None  # a peer's progress, if this replica has just copied its state
