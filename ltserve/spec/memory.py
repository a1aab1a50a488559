"""What the front process asks a worker about its memory, and what it hears."""

from typing import Literal

from msgspec import Struct

Purpose = Literal[
    "weights",
    "kv_in_use",
    "kv_cached",
    "kv_free",
    "adapters",
    "offloaded",
    "activations",
    "gradients",
    "optimizer",
    "communication",
    "slack",
    "runtime",
    "libraries",
    "unaccounted",
]
Bytes = dict[Purpose, int]


class MeasureMemory(Struct, frozen=True, array_like=True, tag=True):
    kernels: bool  # report the calls since the last such question, and record until the next


class KernelCall(Struct, frozen=True, array_like=True):
    kernel: str
    layer: str
    began: float  # Unix time
    seconds: float


class KernelLog(Struct, frozen=True):
    calls: dict[str, int]  # by kernel
    seconds: dict[str, float]
    layer_peaks: dict[str, int]  # the most that activations took while each ran, in the model's order
    latest: list[KernelCall]


class MemoryReading(Struct, frozen=True):
    """Of one process. A worker cannot tell what its KV blocks hold, so it calls them all free."""

    held: Bytes
    peaks: Bytes
    system: int  # as the system counts it
    system_peak: int
    adapter_loads: dict[str, int] = {}  # by where they came from
    kernels: KernelLog | None = None
    device: str = "cpu"
    expert_load: dict[int, list[int]] = {}  # by layer, the tokens that each expert has served


class MemoryReadings(Struct, frozen=True, array_like=True, tag=True):
    ranks: list[MemoryReading]


class OutOfMemory(Struct, frozen=True, array_like=True, tag=True):
    """A worker's last words: its peers may be in the middle of an exchange, so all start anew."""

    rank: int
    reading: MemoryReading
    in_step: bool  # or else in a job
