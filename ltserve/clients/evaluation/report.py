"""Turns the results of the cases into a verdict. An `EvalReport` is the JSON that `lt-eval` prints."""

import math
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from ltserve.clients.evaluation import intervals
from ltserve.clients.evaluation.cases import Case
from ltserve.clients.evaluation.intervals import Interval
from ltserve.clients.evaluation.measures import Metric
from ltserve.clients.evaluation.run import ModelResults
from ltserve.spec.errors import LtserveError, format_names

ROUNDING = 1e-9  # so that one more miss in 50 counts as a decline of exactly 0.02


class Estimate(Struct, frozen=True):
    value: float
    interval: Interval | None


class MetricRow(Struct):
    cases: int
    model: Estimate
    baseline: Estimate | None
    difference: Estimate | None  # the model minus the baseline
    gates: bool = False  # whether this metric decides the verdict
    worse: bool = False


class ModelSummary(Struct, frozen=True):
    name: str
    fingerprints: dict[str, int]  # how many requests each answered, those for the loss included
    cut_replies: int


class Attempt(Struct, frozen=True):
    reply: str
    scores: dict[Metric, float]


class Regression(Struct, frozen=True):
    line: int
    measures: list[Metric]
    question: str
    expected: str
    model: Attempt
    baseline: Attempt


class EvalReport(Struct, frozen=True, kw_only=True):
    format: int = 1
    verdict: Literal["measured", "passed", "worse"]
    margin: float
    lines: int
    cases: int
    model: ModelSummary
    baseline: ModelSummary | None
    measures: dict[Metric, MetricRow]
    warnings: list[str]
    regressions: list[Regression]


def build(cases: list[Case], runs: list[ModelResults], margin: float, chosen: list[Metric]) -> EvalReport:
    """`runs` holds the model's results, then the baseline's if there is one. `chosen` holds the --metric options."""
    rows = {metric: row for metric in Metric if (row := _row(metric, cases, runs))}
    models = [
        ModelSummary(
            run.client.model, dict(run.client.fingerprints), sum(each.reply.truncated for each in run.outcomes.values())
        )
        for run in runs
    ]
    no_loss, compared = _why_no_loss(cases, runs), len(runs) > 1
    gates = _gates(rows, chosen, margin, no_loss) if compared else []
    for metric, row in rows.items():
        if row.difference and metric in gates:
            row.gates, row.worse = True, metric.decline(row.difference.value) > margin + ROUNDING
    return EvalReport(
        verdict="worse" if any(row.worse for row in rows.values()) else "passed" if compared else "measured",
        margin=margin,
        lines=len({case.line for case in cases}),
        cases=len(cases),
        model=models[0],
        baseline=models[1] if compared else None,
        measures=rows,
        warnings=[no_loss] * bool(no_loss) + [warning for model in models for warning in _warnings(model)],
        regressions=_regressions(cases, runs[0], runs[1], gates) if compared else [],
    )


def _row(metric: Metric, cases: list[Case], runs: list[ModelResults]) -> MetricRow | None:
    """Summarizes a metric over the cases that have it for every model, so that like is compared with like."""
    indices = [i for i in range(len(cases)) if all(metric in run.outcomes[i].scores for run in runs)]
    if not indices:
        return None
    lines = [cases[i].line for i in indices]
    scores = [[run.outcomes[i].scores[metric] for i in indices] for run in runs]
    weights = [[run.outcomes[i].tokens if metric is Metric.LOSS else 1 for i in indices] for run in runs]
    if weights[0] != weights[-1]:
        return None
    counts, total = weights[0], sum(weights[0])

    def estimate(values: list[float], *, is_rate: bool) -> Estimate:
        mean = math.fsum(value * count for value, count in zip(values, counts, strict=True)) / total
        return Estimate(mean, intervals.wilson(mean, total) if is_rate else intervals.bootstrap(values, counts, lines))

    model, *baseline = (estimate(values, is_rate=metric.is_rate) for values in scores)
    if not baseline:
        return MetricRow(len(indices), model, None, None)
    differences = [ours - theirs for ours, theirs in zip(*scores, strict=True)]
    return MetricRow(len(indices), model, baseline[0], estimate(differences, is_rate=False))


def _why_no_loss(cases: list[Case], runs: list[ModelResults]) -> str:
    """Why some or all cases have no loss. It is empty if they all have one."""
    reasons = []
    for i, case in enumerate(cases):
        ours, theirs = runs[0].outcomes[i], runs[-1].outcomes[i]
        if reason := ours.no_loss or theirs.no_loss:
            reasons.append((case.line, reason))
        elif ours.tokens != theirs.tokens:
            return "there is no loss: the models split the answers into different tokens, so they cannot be compared"
    if not reasons:
        return ""
    line, reason = reasons[0]
    if len(reasons) == len(cases):
        return f"there is no loss: {reason}"
    return f"the loss leaves out {len(reasons)} of the {len(cases)} cases, the first on line {line}: {reason}"


def _gates(rows: dict[Metric, MetricRow], chosen: list[Metric], margin: float, no_loss: str) -> list[Metric]:
    """The metrics that decide the verdict."""
    if missing := [metric for metric in chosen if metric not in rows]:
        why = no_loss if missing[0] is Metric.LOSS else f"it applies to no case; the file has {format_names(rows)}"
        raise LtserveError(f"--metric {missing[0]} cannot be compared, because {why}")
    if chosen:
        return chosen
    others = {metric: row for metric, row in rows.items() if metric is not Metric.LOSS}
    informative = [metric for metric, row in others.items() if _is_informative(metric, row, margin)]
    if set(informative) - {Metric.JSON, Metric.TOOL}:  # well-formed nonsense can pass these two
        return list(others)
    if Metric.LOSS not in rows:
        raise LtserveError(
            "nothing tells the models apart: both are within the margin of 0 on "
            f"{format_names([metric for metric in others if metric not in informative])}, and {no_loss}; "
            "give a --scorer that suits these answers, or choose a --metric"
        )
    return [*informative, Metric.LOSS]


def _is_informative(metric: Metric, row: MetricRow, margin: float) -> bool:
    """Whether the metric could reveal a regression. A rate within the margin of 0 cannot fall by more than that."""
    least = margin + ROUNDING if metric.is_rate else 0
    return any(abs(each.value) > least for each in (row.model, row.baseline) if each)


def _warnings(model: ModelSummary) -> Iterator[str]:
    if model.cut_replies:
        yield f"{model.cut_replies} of the replies of {model.name} were cut short; --max-tokens sets their limit"
    if len(model.fingerprints) > 1:
        yield f"{model.name} answered in {len(model.fingerprints)} versions, so its scores are those of a mixture"


def _regressions(
    cases: list[Case], model: ModelResults, baseline: ModelResults, gates: list[Metric]
) -> list[Regression]:
    """The cases that got worse, worst first. Loss nearly always moves, so it counts only if it decides the verdict."""
    found = []
    for i, case in enumerate(cases):
        ours, theirs = (Attempt(str(run.outcomes[i].reply.answer), run.outcomes[i].scores) for run in (model, baseline))
        declines = {
            metric: decline
            for metric in Metric
            if metric in ours.scores and metric in theirs.scores and (metric is not Metric.LOSS or metric in gates)
            if (decline := metric.decline(ours.scores[metric] - theirs.scores[metric])) > 0
        }
        if declines:
            regression = Regression(case.line, list(declines), case.question, str(case.expected), ours, theirs)
            found.append((sum(declines.get(metric, 0) for metric in gates), regression))
    return [regression for _, regression in sorted(found, key=lambda pair: -pair[0])]
