"""A plan, a recording or both, as tables. The terminal and the HTML page show the same ones."""

from collections import Counter
from collections.abc import Iterator
from typing import Self

from msgspec import Struct

from ltserve.profiling.forecast import Forecast, Traffic
from ltserve.profiling.ledger import FRONT, PURPOSES
from ltserve.profiling.overheads import MIB
from ltserve.profiling.recording import Process, Recording
from ltserve.spec.memory import Bytes

FORMAT = 2
MAX_COLUMNS = 9  # a plan of more processes shows only the fullest


class Table(Struct, frozen=True):
    title: str
    header: list[str]
    rows: list[list[str]]
    footer: list[str] = []


class Report(Struct, frozen=True):
    plan: Forecast | None
    measured: Recording | None
    fits: bool | None  # by the plan and by any measurement of it; None without a plan
    format: int = FORMAT

    @classmethod
    def of(cls, plan: Forecast | None, measured: Recording | None) -> Self:
        if not plan:
            return cls(None, measured, None)
        return cls(plan, measured, not plan.fault and not (measured and _measured_peak(plan, measured) > plan.memory))

    def verdict(self) -> Iterator[str]:
        plan, measured = self.plan, self.measured
        if plan:
            yield "It fits" if self.fits else f"It does not fit: {plan.fault or 'it took more memory than planned'}"
            if plan.advice:
                yield "Any one of these would make it fit, cheapest first:"
                yield from (f"  {change}, for a peak of {_mib(peak)} MiB" for change, peak in plan.advised.items())
        if plan and (parallelism := plan.workload.parallelism):
            work = plan.workload
            trainable = "every weight" if work.full else f"rank {work.train_rank}"
            yield (
                f"{plan.model} in {plan.quant}, dp {parallelism.dp}, cp {parallelism.cp}, "
                f"tp {plan.layout.tp}, pp {plan.layout.pp}, sharding {parallelism.shard or 'nothing'}: "
                f"training {trainable} on {work.train_tokens:,} tokens, recomputing {plan.recomputed} blocks"
            )
        elif plan:
            work = plan.workload
            yield (
                f"{plan.model} in {plan.quant}, KV {plan.kv_dtype}, tp {plan.layout.tp}, pp {plan.layout.pp}: "
                f"{work.sequences} x {work.tokens:,} tokens"
                + (f", {work.adapters} adapters" if work.adapters else "")
                + (f", a job at rank {work.train_rank} on {work.train_tokens:,} tokens" if work.train_tokens else "")
            )
            yield (
                f"There is room for the KV of {plan.kv_tokens:,} tokens, "
                f"and the requests take {plan.kv_tokens_needed:,}"
                + (f"; the job recomputes {plan.recomputed} blocks" if plan.recomputed else "")
            )
        if plan:
            yield f"The model has {plan.parameters:,} parameters"
            where = "each GPU" if plan.device == "cuda" else "the host"
            yield f"Planned peak: {_mib_of(plan.peak, plan.limit)} on {where}"
            if plan.memory - plan.limit >= MIB:
                yield f"The rest of its {_mib(plan.memory)} MiB is headroom, or is set aside for other uses"
        if measured:
            unaccounted = sum(abs(process.held["unaccounted"]) for process in measured.processes.values())
            peak, memory = (_measured_peak(plan, measured), plan.memory) if plan else (measured.peak, measured.capacity)
            against = f", so the plan is off by {plan.peak / peak - 1:+.1%}" if plan else ""
            share = unaccounted / sum(process.system for process in measured.processes.values())
            yield (
                f"Peak since the start: {_mib_of(peak, memory)}{against}; {share:.1%} of what was seen is unaccounted"
            )

    def tables(self) -> Iterator[Table]:
        yield self._memory()
        if self.plan and self.plan.traffic and any(any(each.sent.values()) for each in self.plan.traffic):
            yield _traffic(self.plan.traffic)
        processes = self.measured.processes if self.measured else {}
        if busy := {name: process for name, process in processes.items() if process.kernel_calls}:
            yield _kernels(busy)
            layers = dict.fromkeys(layer for each in busy.values() for layer, size in each.layer_peaks.items() if size)
            rows = [[layer, *(_mib(each.layer_peaks.get(layer, 0), 1) for each in busy.values())] for layer in layers]
            yield Table("Peak activations by layer, MiB", ["Layer", *busy], rows)

    def _memory(self) -> Table:
        planned, measured = self.plan.processes if self.plan else {}, self.measured.processes if self.measured else {}
        columns: dict[str, Counter[str]] = {}
        if len(planned) > MAX_COLUMNS and not measured:
            planned = dict([max(planned.items(), key=lambda process: sum(process[1].values()))])
        for name in planned | measured:
            if name in planned:
                columns[f"{name} planned" if measured else name] = _rows(planned[name], split_kv=False)
            if name in measured:
                held = measured[name].at_peak() if planned else measured[name].held
                columns[f"{name} measured" if planned else name] = _rows(held, split_kv=not planned)
        labels = [label for label in next(iter(columns.values())) if any(each[label] for each in columns.values())]
        # Offloaded memory is on the host, so it is left out of a GPU's total.
        apart = "offloaded" in labels and self.plan is not None and self.plan.device == "cuda"
        totals = [column.total() - apart * column["offloaded"] for column in columns.values()]
        return Table(
            "Memory, MiB",
            ["Purpose", *columns],
            [[label, *(_mib(column[label]) for column in columns.values())] for label in labels],
            ["total on the GPU" if apart else "total", *map(_mib, totals)],
        )


def _measured_peak(plan: Forecast, measured: Recording) -> int:
    """The measured peak in the memory that the plan is about: the host's, or the fullest GPU's."""
    if plan.device == "cpu":
        return measured.peak
    return max(process.system_peak for name, process in measured.processes.items() if name != FRONT)


def _rows(held: Bytes, *, split_kv: bool) -> Counter[str]:
    rows: Counter[str] = Counter()
    for purpose in PURPOSES:
        label = purpose.replace("kv", "KV").replace("_", " ")
        rows[label if split_kv else label.split()[0]] += held.get(purpose, 0)
    return rows


def _traffic(layouts: list[Traffic]) -> Table:
    first, rows = layouts[0], []
    for each in layouts:
        sizes = f"dp {each.parallelism.dp}, cp {each.parallelism.cp}, tp {each.layout.tp}, pp {each.layout.pp}"
        row = [sizes, *(_mib(size, 1) for size in (*each.sent.values(), sum(each.sent.values())))]
        row += [] if each.counted is None else [_mib(each.counted, 1)]
        row += [] if each.seconds is None else [f"{each.seconds:,.2f}", f"{each.share:.0%}"]
        rows.append([*row, _mib(each.peak) + " (too much)" * (not each.fits)])
    header = ["Layout", *first.sent, "Total", *["Counted"] * (first.counted is not None)]
    header += ["Seconds", "In communication"] * (first.seconds is not None)
    return Table("Sent by a rank in a step, MiB", [*header, "Peak memory"], rows)


def _kernels(processes: dict[str, Process]) -> Table:
    rows = []
    for name, process in processes.items():
        total = sum(process.kernel_seconds.values())
        for kernel, seconds in sorted(process.kernel_seconds.items(), key=lambda pair: -pair[1]):
            calls = process.kernel_calls[kernel]
            figures = f"{calls:,}", f"{seconds:.3f}", f"{seconds / calls * 1e6:,.1f}", f"{seconds / total:.1%}"
            rows.append([f"{name}: {kernel}" if len(processes) > 1 else kernel, *figures])
    return Table("Time by kernel", ["Kernel", "Calls", "Seconds", "µs a call", "Share"], rows)


def _mib_of(peak: int, limit: int) -> str:
    """Formats a peak and its limit. Rounding never hides that the peak is the larger."""
    shown, most = round(peak / MIB), round(limit / MIB)
    return f"{shown:,} of {min(most, shown - 1) if peak > limit else most:,} MiB"


def _mib(size: int, digits: int = 0) -> str:
    return f"{size / MIB:z,.{digits}f}"
