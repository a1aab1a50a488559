"""Counts requests by the name that was called and the version that answered, in a bounded number of series."""

import time
from collections import OrderedDict
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

MAX_PAIRS = 128
IDLE_SECONDS = 3600  # after this long unused, a (name, version) pair may be evicted for a new one
OTHER = "other", ""
OUTCOMES = "ok", "error", "timeout", "overloaded", "abort"
_LATENCIES = {
    "time_to_first_token": "Seconds to the first token of requests outside batches, by name and version.",
    "e2e_request_latency": "Seconds to the end of requests outside batches, by name and version.",
}


class VersionMetrics:
    def __init__(self, registry: CollectorRegistry, buckets: Sequence[float]) -> None:
        pair = "name", "version"
        self._requests = Counter(
            "version_requests", "Requests to each version of a name, by outcome.", [*pair, "outcome"], registry=registry
        )
        self._tokens = [
            Counter(f"version_{kind}_tokens", f"{kind.title()} tokens, by name and version.", pair, registry=registry)
            for kind in ("prompt", "generation")
        ]
        self._waits = [
            Histogram(f"version_{kind}_seconds", help_text, pair, buckets=buckets, registry=registry)
            for kind, help_text in _LATENCIES.items()
        ]
        self._used: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._open(OTHER)

    def record(
        self, pair: tuple[str, str], outcome: str, tokens: tuple[int, int], waits: tuple[float, float] | None
    ) -> None:
        pair = self._place(pair)
        self._requests.labels(*pair, outcome).inc()
        for counter, count in zip(self._tokens, tokens, strict=True):
            counter.labels(*pair).inc(count)
        if waits and outcome == "ok":
            for histogram, seconds in zip(self._waits, waits, strict=True):
                histogram.labels(*pair).observe(seconds)

    def _place(self, pair: tuple[str, str]) -> tuple[str, str]:
        now = time.monotonic()
        if pair not in self._used:
            if len(self._used) == MAX_PAIRS:
                if next(iter(self._used.values())) > now - IDLE_SECONDS:
                    return OTHER
                self._close(self._used.popitem(last=False)[0])
            self._open(pair)
        self._used[pair] = now
        self._used.move_to_end(pair)
        return pair

    def _open(self, pair: tuple[str, str]) -> None:
        """Starts the pair's series at zero, or Prometheus would not see the first error as an increase."""
        for outcome in OUTCOMES:
            self._requests.labels(*pair, outcome)
        for family in *self._tokens, *self._waits:
            family.labels(*pair)

    def _close(self, pair: tuple[str, str]) -> None:
        for outcome in OUTCOMES:
            self._requests.remove(*pair, outcome)
        for family in *self._tokens, *self._waits:
            family.remove(*pair)
