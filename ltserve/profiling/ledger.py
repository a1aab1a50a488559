"""One process's memory by purpose, reconciled with the total that the OS or GPU driver reports."""

from collections import Counter
from typing import Self, get_args

from msgspec import Struct

from ltserve.host.usage import usage
from ltserve.spec.errors import mib
from ltserve.spec.memory import Bytes, KernelLog, MemoryReading, Purpose

PURPOSES: tuple[Purpose, ...] = get_args(Purpose)
FRONT = "front"


class Ledger(Struct, frozen=True, omit_defaults=True):
    rank: str  # a number, or FRONT
    device: str
    held: Bytes  # it adds up to `system`, so "unaccounted" may be negative
    peaks: Bytes  # each purpose's own peak; they need not coincide
    system: int
    system_peak: int
    kernels: KernelLog | None = None

    @classmethod
    def of(
        cls, rank: str, reading: MemoryReading, *, in_use: int = 0, cached: int = 0, most: tuple[int, int] = (0, 0)
    ) -> Self:
        """`in_use` and `cached` are KV bytes, and `most` has their peaks. A block takes no memory until written."""
        held: Bytes = dict.fromkeys(PURPOSES, 0) | reading.held
        held["kv_in_use"] = min(in_use, touched := held["kv_free"])
        held["kv_cached"] = min(cached, touched - held["kv_in_use"])
        held["kv_free"] -= held["kv_in_use"] + held["kv_cached"]
        held["unaccounted"] = reading.system - sum(held.values())
        ever = reading.peaks.get("kv_free", 0)
        peaks: Bytes = held | reading.peaks | {"kv_in_use": min(most[0], ever), "kv_cached": min(most[1], ever)}
        return cls(rank, reading.device, held, peaks, reading.system, reading.system_peak, reading.kernels)


class MemoryTracker:
    """Tracks this process's memory and its peaks. What the process holds when this is created counts as runtime."""

    def __init__(self) -> None:
        self.runtime = usage().private
        self._peaks: Bytes = {}

    def note(self, held: Bytes) -> None:
        self._peaks |= {purpose: max(size, self._peaks.get(purpose, 0)) for purpose, size in held.items()}

    def read(self, held: Bytes) -> MemoryReading:
        now = usage()
        held = held | {"runtime": self.runtime, "libraries": now.files, "communication": now.shared}
        self.note(held)
        return MemoryReading(held, dict(self._peaks), now.total, now.peak)


def breakdown(*parts: Bytes) -> str:
    total: Counter[Purpose] = sum(map(Counter, parts), Counter())
    return ", ".join(f"{purpose} {mib(total[purpose])}" for purpose in PURPOSES if total[purpose])
