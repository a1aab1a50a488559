"""How a model is spread over ranks, and ranks over hosts."""

from typing import Literal

from msgspec import Struct

MAX_RANKS = 256
Shard = Literal["optimizer", "gradients", "weights"]  # ZeRO's stages: each also shards those before it


class Layout(Struct, frozen=True):
    """A stage's ranks are neighbours, since they talk most and neighbours share a host."""

    tp: int = 1
    pp: int = 1
    ep: bool = False  # the ranks of a stage hold whole experts, and not a part of each

    @property
    def size(self) -> int:
        return self.tp * self.pp

    def stage(self, rank: int) -> int:
        return rank // self.tp

    def share(self, rank: int) -> int:
        """Which of its stage's it has."""
        return rank % self.tp

    @property
    def speaker(self) -> int:
        """The rank whose tokens and losses the front process hears."""
        return self.size - self.tp


class DataParallelism(Struct, frozen=True):
    """How a job shares its work among copies of a layout."""

    dp: int = 1  # lanes, each with examples of its own
    cp: int = 1  # copies in a lane, which split its tokens
    shard: Shard | None = None  # over all the copies

    @property
    def copies(self) -> int:
        return self.dp * self.cp


class Cluster(Struct, frozen=True):
    """Host 0 runs the front process. Every host runs an equal run of ranks."""

    host: int
    hosts: int
    address: str  # host 0's
    port: int
    secret: str
    seconds: int  # for all to arrive
