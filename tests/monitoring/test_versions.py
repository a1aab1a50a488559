from prometheus_client import CollectorRegistry

from ltserve.monitoring import versions


def test_series_are_bounded_and_idle_ones_make_room(monkeypatch):
    metrics = versions.VersionMetrics(registry := CollectorRegistry(), [1])

    def counts():
        found = (sample for family in registry.collect() for sample in family.samples)
        return {s.labels["name"]: s.value for s in found if s.name == "version_generation_tokens_total"}

    for number in range(1000):
        metrics.record((str(number), "1"), "ok", (5, 1), (0.1, 0.2))
    assert (len(counts()), counts()["other"]) == (versions.MAX_PAIRS + 1, 1000 - versions.MAX_PAIRS)
    monkeypatch.setattr(versions, "IDLE_SECONDS", -1)
    metrics.record(("new", "1"), "ok", (5, 7), None)
    assert (len(counts()), counts()["new"], "0" in counts()) == (versions.MAX_PAIRS + 1, 7, False)
