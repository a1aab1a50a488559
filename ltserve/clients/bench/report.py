"""Summarizes timings as figures, a table and a plot."""

import itertools
from collections import Counter
from pathlib import Path

import numpy as np
from msgspec import Struct
from rich.table import Table

from ltserve.clients.bench.client import Timing
from ltserve.host.files import atomic_write

PERCENTILES = (50, 90, 99)
LATENCIES = {
    "first_token": "First token",
    "per_token": "Mean time a token",
    "between_chunks": "Between chunks",
    "request": "Whole request",
}


class Summary(Struct, frozen=True):
    """The figures of one run. Rates and latencies count only the requests that succeeded."""

    load: str
    requests: int
    errors: dict[str, int]
    seconds: float
    prompt_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float
    latency_ms: dict[str, dict[str, float]]  # by kind, then p50, p90, p99; a kind with no sample is left out


def samples(timings: list[Timing]) -> dict[str, list[float]]:
    good = [timing for timing in timings if not timing.error]
    return {
        "first_token": [t.arrivals[0] for t in good],
        "per_token": [(t.total - t.arrivals[0]) / (t.output_tokens - 1) for t in good if t.output_tokens > 1],
        "between_chunks": [later - earlier for t in good for earlier, later in itertools.pairwise(t.arrivals)],
        "request": [t.total for t in good],
    }


def summarize(load: str, timings: list[Timing]) -> Summary:
    good = [timing for timing in timings if not timing.error]
    seconds = max(t.due + t.total for t in timings) - min(t.due for t in timings)
    prompt, output = sum(t.prompt_tokens for t in good), sum(t.output_tokens for t in good)
    return Summary(
        load=load,
        requests=len(timings),
        errors=dict(Counter(timing.error for timing in timings if timing.error)),
        seconds=seconds,
        prompt_tokens=prompt,
        output_tokens=output,
        requests_per_second=len(good) / seconds,
        output_tokens_per_second=output / seconds,
        total_tokens_per_second=(prompt + output) / seconds,
        latency_ms={
            kind: {f"p{p}": 1e3 * float(np.percentile(values, p)) for p in PERCENTILES}
            for kind, values in samples(timings).items()
            if values
        },
    )


def table(summaries: list[Summary]) -> Table:
    result = Table("", box=None)
    for summary in summaries:
        result.add_column(summary.load, justify="right")
    result.add_row("Requests", *(str(s.requests) for s in summaries))
    result.add_row("Failed", *(str(sum(s.errors.values())) for s in summaries))
    result.add_row("Requests/s", *(f"{s.requests_per_second:.2f}" for s in summaries))
    result.add_row("Output tokens/s", *(f"{s.output_tokens_per_second:.1f}" for s in summaries))
    result.add_row("All tokens/s", *(f"{s.total_tokens_per_second:.1f}" for s in summaries))
    for kind, title in LATENCIES.items():
        for key in (f"p{p}" for p in PERCENTILES):
            cells = (f"{s.latency_ms[kind][key]:.1f}" if kind in s.latency_ms else "-" for s in summaries)
            result.add_row(f"{title}, {key} (ms)", *cells)
    return result


def plot(runs: dict[str, list[Timing]], path: Path) -> None:
    """Plots throughput and the distributions of two latencies. The path's suffix chooses the file type."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(13, 4), layout="constrained")
    rates, *distributions = figure.subplots(1, 3)
    for i, (load, timings) in enumerate(runs.items()):
        bars = rates.bar(load, summarize(load, timings).output_tokens_per_second, color=f"C{i}")
        rates.bar_label(bars, fmt="%.0f")
        for axes, kind in zip(distributions, ("first_token", "between_chunks"), strict=True):
            if values := samples(timings)[kind]:
                axes.ecdf(1e3 * np.array(values), color=f"C{i}")
            axes.set(title=LATENCIES[kind], xlabel="ms", ylabel="share at or below", xscale="log")
    rates.set(title="Throughput", ylabel="output tokens/s")
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:])
