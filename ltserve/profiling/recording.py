"""Accumulates a server's snapshots into peaks, kernel totals and a timeline."""

from collections import Counter

from msgspec import Struct, field

from ltserve.profiling.ledger import Ledger
from ltserve.profiling.snapshot import Snapshot
from ltserve.spec.memory import Bytes, KernelCall

MAX_POINTS = 1000  # beyond this, every other point of the timeline is dropped
MAX_CALLS = 100_000


class TimelinePoint(Struct, frozen=True):
    time: float
    held: dict[str, Bytes]  # by process


class Process(Struct):
    held: Bytes  # when it was seen at its fullest
    peaks: Bytes
    system: int
    system_peak: int
    kernel_calls: dict[str, int] = field(default_factory=Counter)
    kernel_seconds: dict[str, float] = {}
    layer_peaks: dict[str, int] = {}

    def at_peak(self) -> Bytes:
        """The memory by purpose at the peak. Readings fall between steps, when freed activations show as slack."""
        held = self.held
        moved = min(held["slack"], self.peaks["activations"] - held["activations"])
        return held | {"activations": held["activations"] + moved, "slack": held["slack"] - moved}

    def add(self, ledger: Ledger) -> None:
        if ledger.system > self.system:
            self.held, self.system = ledger.held, ledger.system
        self.peaks, self.system_peak = ledger.peaks, max(self.system_peak, ledger.system_peak)
        if log := ledger.kernels:
            for kernel, count in log.calls.items():
                self.kernel_calls[kernel] += count
                self.kernel_seconds[kernel] = self.kernel_seconds.get(kernel, 0) + log.seconds[kernel]
            before = self.layer_peaks
            self.layer_peaks = {name: max(size, before.get(name, 0)) for name, size in log.layer_peaks.items()}


class Recording(Struct):
    capacity: int = 0
    peak: int = 0  # the sum of the processes' peaks
    processes: dict[str, Process] = {}
    timeline: list[TimelinePoint] = []


class Recorder:
    def __init__(self) -> None:
        self.recording = Recording()
        self.calls: dict[str, list[KernelCall]] = {}  # a sample, by process
        self._seen, self._stride = 0, 1

    def add(self, snapshot: Snapshot) -> None:
        self.note(snapshot.ledgers, snapshot.capacity, snapshot.time)

    def note(self, ledgers: dict[str, Ledger], capacity: int, time: float = 0) -> None:
        recording = self.recording
        for name, ledger in ledgers.items():
            recording.processes.setdefault(name, Process({}, {}, 0, 0)).add(ledger)
            if ledger.kernels and sum(map(len, self.calls.values())) < MAX_CALLS:
                self.calls.setdefault(name, []).extend(ledger.kernels.latest)
        recording.capacity = capacity
        recording.peak = sum(process.system_peak for process in recording.processes.values())
        if self._seen % self._stride == 0:
            held = {name: {p: size for p, size in ledger.held.items() if size} for name, ledger in ledgers.items()}
            recording.timeline.append(TimelinePoint(time, held))
        self._seen += 1
        if len(recording.timeline) > MAX_POINTS:
            recording.timeline, self._stride = recording.timeline[::2], 2 * self._stride

    def trace(self) -> dict[str, object]:
        """The recording in Chrome's trace event format, which Perfetto opens."""
        events: list[dict[str, object]] = []
        timeline = self.recording.timeline
        for pid, name in enumerate(self.recording.processes, 1):
            events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}})
            points = [point for point in timeline if name in point.held]
            zeros = {purpose: 0 for point in points for purpose in point.held[name]}
            for point in points:
                at = (point.time - timeline[0].time) * 1e6
                events.append({"ph": "C", "pid": pid, "name": "bytes", "ts": at, "args": zeros | point.held[name]})
            for call in self.calls.get(name, []):
                times = {"ts": round(max(0, call.began - timeline[0].time) * 1e6), "dur": int(call.seconds * 1e6)}
                events.append({"ph": "X", "pid": pid, "tid": pid, "name": call.kernel, "cat": call.layer, **times})
        return {"traceEvents": events, "displayTimeUnit": "ms"}
