"""How a model is split over ranks, and how ranks are placed on hosts."""

from typing import Literal

from msgspec import Struct

MAX_RANKS = 256
SAVED_BYTES = 256 << 10  # that a sum in slices must spare each rank, to repay its second exchange
WIRE_BLOCK = 128  # values that share a scale on an FP8 wire
Wire = Literal["bf16", "fp8"]
CpMode = Literal["ring", "ulysses"]
Shard = Literal["optimizer", "gradients", "weights"]  # ZeRO's stages: each also shards those before it


def is_summed_in_slices(size: int, ranks: int) -> bool:
    """Whether each rank adds one slice of a sum of `size` bytes, in place of gathering every rank's whole part."""
    return size * (ranks - 1) * (ranks - 2) >= SAVED_BYTES * ranks


class Layout(Struct, frozen=True):
    """Tensor and pipeline parallelism. A stage's ranks are consecutive: they talk most, and so should share a host."""

    tp: int = 1
    pp: int = 1
    ep: bool = False  # expert parallelism: each rank holds whole experts instead of a slice of each

    @property
    def size(self) -> int:
        return self.tp * self.pp

    def stage(self, rank: int) -> int:
        return rank // self.tp

    def tp_rank(self, rank: int) -> int:
        """The rank's index within its tensor-parallel group."""
        return rank % self.tp


class DataParallelism(Struct, frozen=True):
    """How a job divides its work among replicas of a `Layout`."""

    dp: int = 1  # data-parallel ranks, each with its own examples
    cp: int = 1  # context parallelism: replicas that split the tokens of one data-parallel rank
    shard: Shard | None = None  # what is sharded over all the replicas
    cp_mode: CpMode | None = None  # None is a ring, unless the model has recurrent layers
    wire: Wire | None = None  # the format in which gradients and gathered weights travel, if not their own

    @property
    def dp_cp_size(self) -> int:
        return self.dp * self.cp

    def exchanges_heads(self, is_hybrid: bool) -> bool:
        """Whether context parallelism is Ulysses."""
        return self.cp > 1 and (self.cp_mode == "ulysses" or is_hybrid)


class Cluster(Struct, frozen=True):
    """A server on several hosts. Host 0 runs the front process, and each host runs an equal range of ranks."""

    host: int
    hosts: int
    address: str  # host 0's
    port: int
    secret: str
    seconds: int  # how long to wait for all hosts to join
