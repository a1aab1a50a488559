"""Renders `/metrics`. Labels and the prefix are added at each scrape, so that recording pays nothing for them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from ltserve.profiling.ledger import Ledger
from ltserve.profiling.snapshot import Snapshot

Group = tuple[dict[str, str], list[Metric]]  # families, and labels for all their samples


def render(prefix: str, snapshot: Snapshot, models: Mapping[str, list[Metric]]) -> bytes:
    groups: list[Group] = [({}, [*_memory([snapshot.front]), *_devices(snapshot)])]
    for model in snapshot.models:
        groups.append(({"model_name": model.name, "engine": "0"}, [*models[model.name], *_memory(model.ledgers)]))
    return generate_latest(_Merged(f"{prefix}:", groups))


def gauge(name: str, help_text: str, rows: Iterable[tuple[dict[str, str], float]]) -> Metric:
    family = GaugeMetricFamily(name, help_text)
    for labels, value in rows:
        family.add_sample(name, labels, value)
    return family


def _memory(ledgers: list[Ledger]) -> list[Metric]:
    places = [({"rank": ledger.rank, "device": ledger.device}, ledger) for ledger in ledgers]
    held = ((at | {"purpose": purpose}, size) for at, ledger in places for purpose, size in ledger.held.items())
    peaks = ((at | {"purpose": purpose}, size) for at, ledger in places for purpose, size in ledger.peaks.items())
    system = ((at, ledger.system) for at, ledger in places)
    system_peaks = ((at, ledger.system_peak) for at, ledger in places)
    return [
        gauge("memory_bytes", "Memory of the process by purpose, in bytes. It sums to memory_system_bytes.", held),
        gauge("memory_peak_bytes", "Peak memory of the process for each purpose, in bytes.", peaks),
        gauge("memory_system_bytes", "Memory of the process as the OS or GPU driver counts it, in bytes.", system),
        gauge("memory_system_peak_bytes", "Peak of memory_system_bytes since the process started.", system_peaks),
    ]


def _devices(snapshot: Snapshot) -> list[Metric]:
    cards = [({"device": gpu.device}, gpu) for gpu in snapshot.gpus]
    capacities = [({"device": "cpu"}, snapshot.capacity), *((at, gpu.total) for at, gpu in cards)]
    busy = ((at, gpu.utilization) for at, gpu in cards if gpu.utilization is not None)
    return [
        gauge("memory_capacity_bytes", "Bytes available: --memory, or the container's or GPU's total.", capacities),
        gauge("gpu_memory_used_bytes", "GPU bytes used by all processes.", ((at, gpu.used) for at, gpu in cards)),
        gauge("gpu_utilization", "Share of the time that the GPU was running a kernel, 0 to 1.", busy),
    ]


@dataclass(frozen=True)
class _Merged:
    prefix: str
    groups: list[Group]

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for shared, families in self.groups:
            for family in families:
                name = self.prefix + family.name
                merged.setdefault(name, Metric(name, family.documentation, family.type)).samples += (
                    sample._replace(name=self.prefix + sample.name, labels=shared | sample.labels)
                    for sample in family.samples
                    if not sample.name.endswith("_created")
                )
        return iter(merged.values())
