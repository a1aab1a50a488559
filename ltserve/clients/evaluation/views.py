"""Renders a report for a terminal, as an HTML page or as JSON."""

import json
from importlib.resources import files

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ltserve.clients.evaluation.measures import Metric
from ltserve.clients.evaluation.report import Estimate, EvalReport, Regression
from ltserve.clients.terminal import escape_controls
from ltserve.monitoring import pages

TERMINAL_EXAMPLES, TERMINAL_CHARACTERS = 5, 200
PAGE_EXAMPLES, PAGE_CHARACTERS = 500, 4000


def as_json(report: EvalReport) -> str:
    """Encodes the report in ASCII, so that it is valid in any locale and has no control characters."""
    return json.dumps(msgspec.to_builtins(report), indent=2)


def terminal(report: EvalReport) -> str:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160  # a CI log has no width limit
    header, *rows = _table(report)
    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD)
    for cells, row in zip(rows, report.measures.values(), strict=True):
        table.add_row(*cells, style="red" if row.worse else None)
    with console.capture() as captured:
        if report.regressions:
            console.print(_heading(report, TERMINAL_EXAMPLES), style="bold")
        for regression in report.regressions[:TERMINAL_EXAMPLES]:
            console.print("\n" + _title(regression))
            for label, text in _texts(regression, TERMINAL_CHARACTERS):
                console.print(f"  {label:<9} {text}", soft_wrap=True)
        console.print(table)
        for note in _notes(report):
            console.print(note, soft_wrap=True)
        for warning in report.warnings:
            console.print(f"warning: {escape_controls(warning)}", style="yellow", soft_wrap=True)
        console.print(_verdict(report), style="bold red" if report.verdict == "worse" else "bold", soft_wrap=True)
    return captured.get()


def page(report: EvalReport) -> str:
    header, *rows = _table(report)
    return pages.static_page(
        (files("ltserve.clients.evaluation") / "report.html").read_text("utf-8"),
        verdict=_verdict(report),
        worse=report.verdict == "worse",
        notes=_notes(report),
        warnings=map(escape_controls, report.warnings),
        header=header,
        rows=zip(rows, report.measures.values(), strict=True),
        heading=_heading(report, PAGE_EXAMPLES),
        examples=[(_title(each), _texts(each, PAGE_CHARACTERS, "\n\t")) for each in report.regressions[:PAGE_EXAMPLES]],
    )


def _verdict(report: EvalReport) -> str:
    name = escape_controls(report.model.name)
    if not report.baseline:
        return f"Measured {name}. Give --baseline to compare it with another model and pass or fail it."
    baseline, margin = escape_controls(report.baseline.name), f"the margin of {report.margin:g}"
    if worse := [metric for metric, row in report.measures.items() if row.worse]:
        return f"Worse: {name} is behind {baseline} by more than {margin} on {', '.join(worse)}."
    gates = [metric for metric, row in report.measures.items() if row.gates]
    return f"Passed: {name} is not behind {baseline} by more than {margin} on {', '.join(gates)}."


def _notes(report: EvalReport) -> list[str]:
    notes = [f"Lines: {report.lines}. Cases: {report.cases}. In brackets, 95% confidence intervals."]
    for model in filter(None, (report.model, report.baseline)):
        if versions := ", ".join(f"{name} ({count} requests)" for name, count in model.fingerprints.items()):
            notes.append(escape_controls(f"{model.name} answered as {versions}."))
    return notes


def _table(report: EvalReport) -> list[list[str]]:
    """The header and rows. The header omits the models' names, which are long and appear in the verdict."""
    rows = [["Metric", "Cases", "Model"] + (["Baseline", "Difference", "Gate"] if report.baseline else [])]
    for metric, row in report.measures.items():
        rows.append([metric, str(row.cases), _estimate(row.model)])
        if row.baseline and row.difference:
            gate = "worse" if row.worse else "passed" if row.gates else ""
            rows[-1] += [_estimate(row.baseline), _estimate(row.difference, "+"), gate]
    return rows


def _estimate(estimate: Estimate, sign: str = "") -> str:
    value, *ends = (f"{number:{sign}z.3f}" for number in (estimate.value, *(estimate.interval or ())))
    return f"{value} [{', '.join(ends)}]" if ends else value


def _heading(report: EvalReport, shown: int) -> str:
    count = len(report.regressions)
    return f"{count} of the {report.cases} cases got worse" + f"; --json has more than these {shown}" * (count > shown)


def _title(regression: Regression) -> str:
    def change(metric: Metric) -> str:
        return f"{metric} from {regression.baseline.scores[metric]:.4g} to {regression.model.scores[metric]:.4g}"

    return f"Line {regression.line}: {', '.join(map(change, regression.measures))}"


def _texts(regression: Regression, limit: int, keep: str = "") -> list[tuple[str, str]]:
    texts = {
        "Asked": regression.question,
        "Expected": regression.expected,
        "Model": regression.model.reply,
        "Baseline": regression.baseline.reply,
    }
    return [(label, escape_controls(text[:limit], keep) + "..." * (len(text) > limit)) for label, text in texts.items()]
