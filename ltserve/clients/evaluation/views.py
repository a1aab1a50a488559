"""Renders a report for a terminal, as an HTML page or as JSON."""

import json
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import combinations, zip_longest
from os.path import commonprefix

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ltserve.clients.evaluation.measures import Metric
from ltserve.clients.evaluation.report import Estimate, EvalReport, Example
from ltserve.clients.terminal import escape_controls
from ltserve.monitoring import pages

TERMINAL_EXAMPLES, TERMINAL_CHARACTERS = 5, 200
PAGE_EXAMPLES, PAGE_CHARACTERS = 500, 4000
TERMINAL_CLASSES = 20  # columns of a confusion matrix

Rows = list[list[str]]  # the header first


def as_json(report: EvalReport) -> str:
    """Encodes the report in ASCII, so that it is valid in any locale and has no control characters."""
    return json.dumps(msgspec.to_builtins(report), indent=2)


def terminal(report: EvalReport) -> str:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160  # a CI log has no width limit
    with console.capture() as captured:
        for heading, examples in _lists(report, TERMINAL_EXAMPLES):
            console.print(heading, style="bold")
            for example in examples:
                console.print("\n" + _title(example))
                for label, text in _texts(example, TERMINAL_CHARACTERS):
                    console.print(f"  {label:<9} {text}", soft_wrap=True)
            console.print()
        for title, rows in _class_tables(report, numbered=True):
            console.print(title, style="bold", soft_wrap=True)
            console.print(_drawn(rows))
        console.print(_drawn(_table(report), [row.worse or row.missed for row in report.measures.values()]))
        for note in _notes(report):
            console.print(note, soft_wrap=True)
        for warning in report.warnings:
            console.print(f"warning: {escape_controls(warning)}", style="yellow", soft_wrap=True)
        for line in _winners(report):
            console.print(line, soft_wrap=True)
        console.print(_verdict(report), style="bold red" if report.verdict == "worse" else "bold", soft_wrap=True)
    return captured.get()


def _drawn(rows: Rows, failed: Sequence[bool] = ()) -> Table:
    table = Table(*(Column(name, overflow="fold") for name in rows[0]), box=box.SIMPLE_HEAD)
    for cells, is_failed in zip_longest(rows[1:], failed):
        table.add_row(*cells, style="red" if is_failed else None)
    return table


def page(report: EvalReport) -> str:
    header, *rows = _table(report)
    return pages.static_page(
        (files("ltserve.clients.evaluation") / "report.html").read_text("utf-8"),
        verdict=_verdict(report),
        worse=report.verdict == "worse",
        winners=_winners(report),
        notes=_notes(report),
        warnings=map(escape_controls, report.warnings),
        header=header,
        rows=zip(rows, report.measures.values(), strict=True),
        tables=_class_tables(report, numbered=False),
        lists=[
            (heading, [(_title(each), _texts(each, PAGE_CHARACTERS, "\n\t")) for each in examples])
            for heading, examples in _lists(report, PAGE_EXAMPLES)
        ],
    )


def _verdict(report: EvalReport) -> str:
    name, rows = escape_controls(report.model.name), report.measures.items()
    if report.verdict == "measured":
        return f"Measured {name}. Give --baseline or --threshold to pass or fail it."
    failed, reasons = report.verdict == "worse", []
    compared = [metric for metric, row in rows if (row.worse if failed else row.gates)]
    if report.baseline and compared:
        behind = f"behind {escape_controls(report.baseline.name)} by more than the margin of {report.margin:g}"
        reasons.append(f"is {'' if failed else 'not '}{behind} on {', '.join(compared)}")
    for metric, row in rows:
        if row.threshold is not None and row.missed == failed:
            reasons.append(f"{'misses' if failed else 'meets'} the threshold of {row.threshold:g} on {metric}")
    return f"{'Worse' if failed else 'Passed'}: {name} {', and '.join(reasons)}."


def _winners(report: EvalReport) -> Iterator[str]:
    if not report.baseline:
        return
    names = {"model": report.model.name, "baseline": report.baseline.name}
    if report.model.name == report.baseline.name:  # on two servers
        names = {"model": "The model", "baseline": "The baseline"}
    for side, name in names.items():
        wins = []
        for metric, row in report.measures.items():
            if row.winner == side and row.baseline:
                ours, theirs = (row.model, row.baseline) if side == "model" else (row.baseline, row.model)
                wins.append(f"{metric} ({ours.value:z.3f} against {theirs.value:z.3f})")
        if wins:
            yield f"{escape_controls(name)} wins on {', '.join(wins)}."
    if not any(row.winner for row in report.measures.values()):
        yield "Neither model wins: on these cases, each difference could be chance."


def _class_tables(report: EvalReport, *, numbered: bool) -> Iterator[tuple[str, Rows]]:
    """If they are `numbered`, the confusion matrix's columns take little room."""
    for i, classes in enumerate(report.model.classes):
        theirs = report.baseline.classes[i].rows if report.baseline else {}
        rows = [["Class", "Cases", "Precision", "Recall", "F1", *["Baseline's F1"] * bool(theirs)]]
        for name, row in classes.rows.items():
            figures = row.precision, row.recall, row.f1, *([theirs[name].f1] if theirs else [])
            rows.append([escape_controls(name), str(row.cases), *("" if x is None else f"{x:.3f}" for x in figures)])
        always = f"Always answering {escape_controls(classes.majority)} would score {classes.majority_rate:.3f}"
        yield f"The {classes.kind}. {always}, and the model scores {classes.rate:.3f}", rows

        given = list(dict.fromkeys([*classes.rows, *(name for row in classes.confusion.values() for name in row)]))
        if numbered and len(given) > TERMINAL_CLASSES:
            continue
        short = {name: str(k) if numbered and name in classes.rows else name for k, name in enumerate(given, 1)}
        rows = [["Expected", *map(escape_controls, short.values())]]
        for name, counts in classes.confusion.items():
            label = f"{short[name]} {name}" if numbered else name
            rows.append([escape_controls(label), *(str(counts.get(each, "")) for each in given)])
        yield "Confusion matrix, with the model's answers across", rows


def _notes(report: EvalReport) -> list[str]:
    notes = [f"Lines: {report.lines}. Cases: {report.cases}. In brackets, 95% confidence intervals."]
    for model in filter(None, (report.model, report.baseline)):
        if versions := ", ".join(f"{name} ({count} requests)" for name, count in model.fingerprints.items()):
            notes.append(escape_controls(f"{model.name} answered as {versions}."))
    return notes


def _table(report: EvalReport) -> Rows:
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


def _lists(report: EvalReport, shown: int) -> Iterator[tuple[str, list[Example]]]:
    """Each list of cases under its heading. A case that got worse is not shown again as wrong."""
    seen = {(each.line, each.question) for each in report.regressions}
    still = [each for each in report.wrong if (each.line, each.question) not in seen]
    wrong = "are wrong, and no worse" if report.baseline else "are wrong"
    for what, examples in ("got worse", report.regressions), ("got better", report.improvements), (wrong, still):
        if count := len(examples):
            more = f"; --json has more than these {shown}" * (count > shown)
            yield f"{count} of the {report.cases} cases {what}{more}", examples[:shown]


def _title(example: Example) -> str:
    def change(metric: Metric) -> str:
        after = example.model.scores[metric]
        before = example.baseline.scores.get(metric, after) if example.baseline else after
        return f"{metric} {after:.4g}" if before == after else f"{metric} from {before:.4g} to {after:.4g}"

    return f"Line {example.line}: {', '.join(map(change, example.measures))}"


def _texts(example: Example, limit: int, keep: str = "") -> list[tuple[str, str]]:
    """A long answer is shown around the places where any two first differ."""
    answers = {"Expected": example.expected, "Model": example.model.reply}
    answers |= {"Baseline": example.baseline.reply} if example.baseline else {}
    forks = sorted(len(commonprefix(pair)) for pair in combinations(set(answers.values()), 2))  # noqa: RUF071
    shown = [(name, _excerpt(text, forks, limit, keep)) for name, text in answers.items()]
    return [("Asked", _excerpt(example.question, [], limit, keep)), *shown]


def _excerpt(text: str, places: list[int], limit: int, keep: str) -> str:
    """All of a short text, or else `limit` characters around each of `places`, or at its start."""
    spans: list[list[int]] = []
    for place in places if places and len(text) > limit else [0]:
        start = max(0, min(place - limit // 4, len(text) - limit))
        if spans and start <= spans[-1][1]:
            spans[-1][1] = start + limit
        else:
            spans.append([start, start + limit])
    shown = "...".join(escape_controls(text[start:end], keep) for start, end in spans)
    return "..." * (spans[0][0] > 0) + shown + "..." * (spans[-1][1] < len(text))
