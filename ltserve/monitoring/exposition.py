"""What `/metrics` answers. Labels and the prefix are added at each scrape, so that recording pays nothing for them."""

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


def gauge(name: str, meaning: str, rows: Iterable[tuple[dict[str, str], float]]) -> Metric:
    family = GaugeMetricFamily(name, meaning)
    for labels, value in rows:
        family.add_sample(name, labels, value)
    return family


def _memory(ledgers: list[Ledger]) -> list[Metric]:
    places = [({"rank": ledger.rank, "device": ledger.device}, ledger) for ledger in ledgers]
    held = ((at | {"purpose": purpose}, size) for at, ledger in places for purpose, size in ledger.held.items())
    peaks = ((at | {"purpose": purpose}, size) for at, ledger in places for purpose, size in ledger.peaks.items())
    return [
        gauge("memory_bytes", "By purpose. They add up to the system's count.", held),
        gauge("memory_peak_bytes", "The most that a purpose has held.", peaks),
        gauge("memory_system_bytes", "The system's count.", ((at, ledger.system) for at, ledger in places)),
        gauge("memory_system_peak_bytes", "Its peak.", ((at, ledger.system_peak) for at, ledger in places)),
    ]


def _devices(snapshot: Snapshot) -> list[Metric]:
    cards = [({"device": gpu.device}, gpu) for gpu in snapshot.gpus]
    capacities = [({"device": "cpu"}, snapshot.capacity), *((at, gpu.total) for at, gpu in cards)]
    busy = ((at, gpu.utilization) for at, gpu in cards if gpu.utilization is not None)
    return [
        gauge("memory_capacity_bytes", "--memory, or all that there is.", capacities),
        gauge("gpu_memory_used_bytes", "By every process.", ((at, gpu.used) for at, gpu in cards)),
        gauge("gpu_utilization", "Share of the time that a kernel ran, 0 to 1.", busy),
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
