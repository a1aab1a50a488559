"""Turns the results of the cases into a verdict. An `EvalReport` is the JSON that `lt-eval` prints."""

import math
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from ltserve.clients.evaluation import classes, intervals
from ltserve.clients.evaluation.cases import Case
from ltserve.clients.evaluation.classes import Classes
from ltserve.clients.evaluation.intervals import Interval
from ltserve.clients.evaluation.measures import Metric
from ltserve.clients.evaluation.run import ModelResults
from ltserve.spec.errors import LtserveError, format_names

Winner = Literal["model", "baseline"]

MIN_DIFFERING = 6  # lines for a win: five that all go one way do so by chance more than one time in twenty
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
    threshold: float | None = None  # the worst value that passes, whatever the baseline has
    missed: bool = False
    winner: Winner | None = None  # None unless the difference's interval leaves out 0


class ModelSummary(Struct, frozen=True):
    name: str
    fingerprints: dict[str, int]  # how many requests each answered, those for the loss included
    cut_replies: int
    classes: list[Classes]


class Attempt(Struct, frozen=True):
    reply: str
    scores: dict[Metric, float]


class Example(Struct, frozen=True):
    line: int
    measures: list[Metric]  # those that changed, or that the reply fails
    question: str
    expected: str
    model: Attempt
    baseline: Attempt | None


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
    trained_lines: list[int]
    regressions: list[Example]
    improvements: list[Example]
    wrong: list[Example]


class Criteria(Struct, frozen=True):
    margin: float
    metrics: list[Metric]  # to compare with the baseline; by default, see `_gates`
    thresholds: dict[Metric, float]


def build(cases: list[Case], runs: list[ModelResults], criteria: Criteria, trained_lines: list[int]) -> EvalReport:
    """`runs` holds the model's results, then the baseline's if there is one."""
    rows = {metric: row for metric in Metric if (row := _row(metric, cases, runs))}
    models, margin = [_summary(cases, run) for run in runs], criteria.margin
    no_loss, compared = _why_no_loss(cases, runs), len(runs) > 1
    for option, named in ("--metric", criteria.metrics), ("--threshold", criteria.thresholds):
        if missing := [metric for metric in named if metric not in rows]:
            why = no_loss if missing[0] is Metric.LOSS else f"it applies to no case; the file has {format_names(rows)}"
            raise LtserveError(f"{option} {missing[0]} cannot be compared, because {why}")
    gates = (criteria.metrics or _gates(rows, margin, no_loss)) if compared else []
    for metric, row in rows.items():
        if row.difference and metric in gates:
            row.gates, row.worse = True, metric.decline(row.difference.value) > margin + ROUNDING
        if (threshold := criteria.thresholds.get(metric)) is not None:
            row.threshold, row.missed = threshold, metric.decline(row.model.value - threshold) > ROUNDING
    failed, judged = any(row.worse or row.missed for row in rows.values()), compared or criteria.thresholds
    warnings = [no_loss] * bool(no_loss) + [warning for model in models for warning in _warnings(model)]
    return EvalReport(
        verdict="worse" if failed else "passed" if judged else "measured",
        margin=margin,
        lines=len({case.line for case in cases}),
        cases=len(cases),
        model=models[0],
        baseline=models[1] if compared else None,
        measures=rows,
        warnings=[*warnings, *_flattery(models[0], trained_lines)],
        trained_lines=trained_lines,
        regressions=_changes(cases, runs, gates, 1) if compared else [],
        improvements=_changes(cases, runs, gates, -1) if compared else [],
        wrong=_wrong(cases, runs),
    )


def _summary(cases: list[Case], run: ModelResults) -> ModelSummary:
    replies = [run.outcomes[i].reply for i in range(len(cases))]
    tallies = list(classes.tally(cases, [reply.answer for reply in replies]))
    return ModelSummary(run.client.model, dict(run.client.fingerprints), sum(r.truncated for r in replies), tallies)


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
    row = MetricRow(len(indices), model, baseline[0], difference := estimate(differences, is_rate=False))
    differing = {line for line, each in zip(lines, differences, strict=True) if each}
    if difference.interval and math.prod(difference.interval) > 0 and len(differing) >= MIN_DIFFERING:
        row.winner = "baseline" if metric.decline(difference.value) > 0 else "model"
    return row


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


def _gates(rows: dict[Metric, MetricRow], margin: float, no_loss: str) -> list[Metric]:
    """The metrics that decide the verdict by default."""
    others = {metric: row for metric, row in rows.items() if metric not in (Metric.LOSS, Metric.PREFERENCE)}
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


def _flattery(model: ModelSummary, trained_lines: list[int]) -> Iterator[str]:
    """Reasons why the model's scores may look better than it is."""
    for each in model.classes:
        if each.rate <= each.majority_rate:
            always = f"always answering {each.majority!r}, which scores {each.majority_rate:.1%}"
            yield f"on its {each.kind}, {model.name} does no better than {always}"
    if trained_lines:
        count, first = len(trained_lines), trained_lines[0]
        yield f"{count} of the test lines ask what the training data of {model.name} asks; the first is line {first}"


def _example(case: Case, index: int, runs: list[ModelResults], measures: list[Metric]) -> Example:
    ours, *theirs = (Attempt(str(run.outcomes[index].reply.answer), run.outcomes[index].scores) for run in runs)
    return Example(case.line, measures, case.question, str(case.expected), ours, theirs[0] if theirs else None)


def _changes(cases: list[Case], runs: list[ModelResults], gates: list[Metric], sign: int) -> list[Example]:
    """The cases that got worse, or with a negative `sign` better, by the most first.

    Loss nearly always moves, so it counts only if it decides the verdict.
    """
    found = []
    for i, case in enumerate(cases):
        ours, theirs = (run.outcomes[i].scores for run in runs)
        changes = {
            metric: change
            for metric in Metric
            if metric in ours and metric in theirs and (metric is not Metric.LOSS or metric in gates)
            if (change := sign * metric.decline(ours[metric] - theirs[metric])) > 0
        }
        if changes:
            found.append((sum(changes.get(metric, 0) for metric in gates), _example(case, i, runs, list(changes))))
    return [example for _, example in sorted(found, key=lambda pair: -pair[0])]


def _wrong(cases: list[Case], runs: list[ModelResults]) -> list[Example]:
    """The cases that the model fails. With a scorer or a preference to go by, an answer need not be exact."""
    found = []
    for i, case in enumerate(cases):
        scores = runs[0].outcomes[i].scores
        excused = {Metric.LOSS, *[Metric.EXACT] * (Metric.SCORER in scores or Metric.PREFERENCE in scores)}
        if failed := [metric for metric, score in scores.items() if score <= 0 and metric not in excused]:
            found.append(_example(case, i, runs, failed))
    return found
