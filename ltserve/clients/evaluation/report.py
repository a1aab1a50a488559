"""From outcomes to a verdict. A `EvalReport` is the JSON that `lt-eval` prints."""

import math
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from ltserve.clients.evaluation import intervals
from ltserve.clients.evaluation.cases import Case
from ltserve.clients.evaluation.intervals import Interval
from ltserve.clients.evaluation.measures import Metric
from ltserve.clients.evaluation.run import ModelResults
from ltserve.spec.errors import LtserveError, some

ROUNDING = 1e-9  # one more miss in 50 is a decline of 0.02, and not beyond it


class Estimate(Struct, frozen=True):
    value: float
    interval: Interval | None


class MetricRow(Struct):
    cases: int
    model: Estimate
    baseline: Estimate | None
    difference: Estimate | None  # the model less the baseline
    gates: bool = False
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
    """`runs` are the model's, and the baseline's if there is one."""
    rows = {measure: row for measure in Metric if (row := _row(measure, cases, runs))}
    models = [
        ModelSummary(
            run.client.model, dict(run.client.fingerprints), sum(each.reply.cut for each in run.outcomes.values())
        )
        for run in runs
    ]
    lost_loss, compared = _lost_loss(cases, runs), len(runs) > 1
    gates = _gates(rows, chosen, margin, lost_loss) if compared else []
    for measure, row in rows.items():
        if row.difference and measure in gates:
            row.gates, row.worse = True, measure.decline(row.difference.value) > margin + ROUNDING
    return EvalReport(
        verdict="worse" if any(row.worse for row in rows.values()) else "passed" if compared else "measured",
        margin=margin,
        lines=len({case.line for case in cases}),
        cases=len(cases),
        model=models[0],
        baseline=models[1] if compared else None,
        measures=rows,
        warnings=[lost_loss] * bool(lost_loss) + [warning for model in models for warning in _warnings(model)],
        regressions=_regressions(cases, runs[0], runs[1], gates) if compared else [],
    )


def _row(measure: Metric, cases: list[Case], runs: list[ModelResults]) -> MetricRow | None:
    """Over the cases that every model has it for, so that like is compared with like."""
    indices = [i for i in range(len(cases)) if all(measure in run.outcomes[i].scores for run in runs)]
    if not indices:
        return None
    lines = [cases[i].line for i in indices]
    scores = [[run.outcomes[i].scores[measure] for i in indices] for run in runs]
    weights = [[run.outcomes[i].tokens if measure is Metric.LOSS else 1 for i in indices] for run in runs]
    if weights[0] != weights[-1]:
        return None
    counts, total = weights[0], sum(weights[0])

    def estimate(values: list[float], *, is_rate: bool) -> Estimate:
        mean = math.fsum(value * count for value, count in zip(values, counts, strict=True)) / total
        return Estimate(mean, intervals.wilson(mean, total) if is_rate else intervals.bootstrap(values, counts, lines))

    model, *baseline = (estimate(values, is_rate=measure.is_rate) for values in scores)
    if not baseline:
        return MetricRow(len(indices), model, None, None)
    differences = [ours - theirs for ours, theirs in zip(*scores, strict=True)]
    return MetricRow(len(indices), model, baseline[0], estimate(differences, is_rate=False))


def _lost_loss(cases: list[Case], runs: list[ModelResults]) -> str:
    """Why some or all cases have no loss. It is empty if they all have one."""
    reasons = []
    for i, case in enumerate(cases):
        ours, theirs = runs[0].outcomes[i], runs[-1].outcomes[i]
        if reason := ours.no_loss or theirs.no_loss:
            reasons.append((case.line, reason))
        elif ours.tokens != theirs.tokens:
            return "there is no loss: the models split the answers into different tokens, so theirs do not compare"
    if not reasons:
        return ""
    line, reason = reasons[0]
    if len(reasons) == len(cases):
        return f"there is no loss: {reason}"
    return f"the loss leaves out {len(reasons)} of the {len(cases)} cases, the first on line {line}: {reason}"


def _gates(rows: dict[Metric, MetricRow], chosen: list[Metric], margin: float, lost_loss: str) -> list[Metric]:
    if missing := [measure for measure in chosen if measure not in rows]:
        why = lost_loss if missing[0] is Metric.LOSS else f"it applies to no case; the file has {some(rows)}"
        raise LtserveError(f"--metric {missing[0]} cannot gate, as {why}")
    if chosen:
        return chosen
    others = {measure: row for measure, row in rows.items() if measure is not Metric.LOSS}
    telling = [measure for measure, row in others.items() if _can_tell(measure, row, margin)]
    if set(telling) - {Metric.JSON, Metric.TOOL}:  # which nonsense in the right form passes
        return list(others)
    if Metric.LOSS not in rows:
        raise LtserveError(
            "nothing tells the models apart: both are within the margin of 0 on "
            f"{some([measure for measure in others if measure not in telling])}, and {lost_loss}; "
            "give a --scorer that suits these answers, or choose a --metric"
        )
    return [*telling, Metric.LOSS]


def _can_tell(measure: Metric, row: MetricRow, margin: float) -> bool:
    """A rate that is within the margin of 0 cannot fall by more, however bad the model."""
    least = margin + ROUNDING if measure.is_rate else 0
    return any(abs(each.value) > least for each in (row.model, row.baseline) if each)


def _warnings(model: ModelSummary) -> Iterator[str]:
    if model.cut_replies:
        yield f"{model.cut_replies} of the replies of {model.name} were cut short; --max-tokens sets their limit"
    if len(model.fingerprints) > 1:
        yield f"{model.name} answered in {len(model.fingerprints)} versions, so its scores are those of a mixture"


def _regressions(
    cases: list[Case], model: ModelResults, baseline: ModelResults, gates: list[Metric]
) -> list[Regression]:
    """The largest decline first. Nearly every loss moves a little, so it counts only where it gates."""
    found = []
    for i, case in enumerate(cases):
        ours, theirs = (Attempt(str(run.outcomes[i].reply.answer), run.outcomes[i].scores) for run in (model, baseline))
        declines = {
            measure: decline
            for measure in Metric
            if measure in ours.scores and measure in theirs.scores and (measure is not Metric.LOSS or measure in gates)
            if (decline := measure.decline(ours.scores[measure] - theirs.scores[measure])) > 0
        }
        if declines:
            regression = Regression(case.line, list(declines), case.question, str(case.expected), ours, theirs)
            found.append((sum(declines.get(measure, 0) for measure in gates), regression))
    return [regression for _, regression in sorted(found, key=lambda pair: -pair[0])]
