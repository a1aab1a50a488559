"""Messages about a worker's memory use and kernel timings."""

from typing import Literal

from msgspec import Struct

Purpose = Literal[
    "weights",
    "kv_in_use",
    "kv_cached",
    "kv_free",
    "recurrent_state",
    "adapters",
    "draft_model",
    "images",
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
    kernels: bool  # also report the kernel calls since the last such message, and keep recording


class KernelCall(Struct, frozen=True, array_like=True):
    kernel: str
    layer: str
    began: float  # Unix time
    seconds: float


class KernelLog(Struct, frozen=True):
    calls: dict[str, int]  # by kernel
    seconds: dict[str, float]
    layer_peaks: dict[str, int]  # peak activation bytes while each layer ran, in the model's order
    latest: list[KernelCall]


class MemoryReading(Struct, frozen=True):
    """One process's memory by purpose. A worker cannot tell what its KV blocks hold, so it reports them all as free."""

    held: Bytes
    peaks: Bytes
    system: int  # the total as the operating system or the GPU driver counts it
    system_peak: int
    adapter_loads: dict[str, int] = {}  # by source: disk or host
    kernels: KernelLog | None = None
    device: str = "cpu"
    expert_load: dict[int, list[int]] = {}  # by layer, the tokens that each expert has served


class MemoryReadings(Struct, frozen=True, array_like=True, tag=True):
    ranks: list[MemoryReading]


class OutOfMemory(Struct, frozen=True, array_like=True, tag=True):
    """A worker's last message before it exits. Its peers may be in the middle of a collective, so all are restarted."""

    rank: int
    reading: MemoryReading
    in_step: bool  # in a serving step, as opposed to a training job
