"""`lt-eval`: scores a model, and optionally compares it with a baseline."""

import functools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ltserve.cli import command
from ltserve.clients.evaluation import cases, overlap, report, views
from ltserve.clients.evaluation.measures import Metric
from ltserve.clients.evaluation.run import EvalTarget, run
from ltserve.clients.terminal import escape_controls
from ltserve.data.shapes import parse_columns
from ltserve.host.files import write_file
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import DataSource
from ltserve.text.scorer import Scorer

WORSE, UNMEASURED, INTERRUPTED = 1, 2, 130


def lt_eval(
    url: command.Url,
    data: Annotated[str, typer.Option(metavar="FILE|DIR|ID", help="Test data, in any form that lt-tune takes.")],
    model: Annotated[str, typer.Option(help="The model to score.")],
    baseline: Annotated[str | None, typer.Option(help="A model to compare with. Scoring worse than it fails.")] = None,
    baseline_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The baseline's server, if it is another. [default: URL]")
    ] = None,
    baseline_api_key: Annotated[
        str | None, typer.Option(envvar="LT_BASELINE_API_KEY", help="That server's key.")
    ] = None,
    threshold: Annotated[
        list[str] | None,
        typer.Option(
            metavar="METRIC=VALUE", help="Fail below this value, or for loss above it. Repeat it for several."
        ),
    ] = None,
    trained_on: Annotated[
        str | None, typer.Option(metavar="FILE|DIR|ID", help="The model's training data, to warn of test lines in it.")
    ] = None,
    columns: command.Columns = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="The dataset's split. [default: test]")] = None,
    subset: command.Subset = None,
    margin: Annotated[float, typer.Option(min=0, help="The allowed drop from the baseline in each metric.")] = 0.02,
    metric: Annotated[
        list[Metric] | None,
        typer.Option(
            help="A metric that decides pass or fail. Repeat it for several. [default: all but loss and preference]"
        ),
    ] = None,
    scorer: Annotated[
        str | None,
        typer.Option(metavar="FILE.py[:FUNCTION]", help="Your own metric, score(line, reply). Higher is better."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in a reply. [default: enough for the expected answer]")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="The number of concurrent requests.")] = 8,
    timeout: Annotated[float, typer.Option(min=0.001, max=86400, help="Seconds allowed per request or score.")] = 600,
    api_key: command.ApiKey = None,
    json: command.Json = False,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the report as an HTML page.")] = None,
) -> None:
    """Score a model on a training file, through any OpenAI-style server.

    Exits with 1 if it is behind the baseline or misses a threshold, and with 2 if it could not be measured.
    """
    with _exit_codes():
        if "" in (model, baseline, baseline_url):  # an unset variable in a CI script must not skip the comparison
            raise LtserveError("--model, --baseline and --baseline-url cannot be empty")
        baseline = baseline or (model if baseline_url else None)
        criteria = report.Criteria(margin, metric or [], dict(map(_threshold, threshold or ())))
        if not math.isfinite(margin + timeout):
            raise LtserveError(f"--margin and --timeout must be finite, not {margin} and {timeout}")
        if metric and not baseline:
            raise LtserveError("--metric chooses the metrics to compare, so it cannot be used without --baseline")
        if Metric.SCORER in (*criteria.metrics, *criteria.thresholds) and not scorer:
            raise LtserveError("--metric scorer needs --scorer FILE.py, and so does its --threshold")
        if html and not (html.parent.is_dir() and os.access(html.parent, os.W_OK)):
            raise LtserveError(f"--html {html} must be in a folder that exists and can be written")
        source = DataSource(data, split=split, subset=subset, default_split="test", may_name_files=True)
        target = EvalTarget(url, api_key, max_tokens, concurrency, timeout)
        other = replace(target, url=baseline_url, api_key=baseline_api_key) if baseline_url else target
        models = [(target, model), *([(other, baseline)] if baseline else [])]
        named = None if columns is None else parse_columns(columns)
        asked = cases.read(source, named, target.reads_images)
        seen = overlap.lines_in(DataSource(trained_on, may_name_files=True), target, named, asked) if trained_on else []
        function = None if scorer is None else Scorer(scorer, timeout)

        parts = *Progress.get_default_columns(), MofNCompleteColumn()
        # Redrawn rarely, since the server may share our cores.
        with Progress(*parts, console=Console(stderr=True), transient=True, refresh_per_second=1) as progress:
            done = functools.partial(progress.advance, progress.add_task("Asking", total=len(asked) * len(models)))
            runs = run(models, asked, function, done)

        if not trained_on:
            seen = overlap.lines_on_server(target, runs[0].client, named, asked)
        result = report.build(asked, runs, criteria, seen)
        if html:
            write_file(html, views.page(result).encode())
        text = views.as_json(result) if json else views.terminal(result)
        print(text.rstrip("\n"), flush=True)
    if result.verdict == "worse":
        sys.exit(WORSE)


def _threshold(text: str) -> tuple[Metric, float]:
    name, _, number = text.partition("=")
    with suppress(ValueError):
        metric, value = Metric(name.strip().lower()), float(number)
        if 0 <= value <= 1 if metric.is_rate else math.isfinite(value):
            return metric, value
    raise LtserveError(
        f"--threshold is {text!r}; give one of {', '.join(Metric)} and a number, such as exact=0.9. A rate is 0 to 1"
    )


@contextmanager
def _exit_codes() -> Iterator[None]:
    """Makes errors exit with 2. Python, Click and Rich would exit with 1, which here means that the model is worse."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BaseException as error:
        message = str(error) if isinstance(error, LtserveError | OSError) else f"unexpected {error!r}"
        with suppress(OSError):
            print("error:", escape_controls(message, keep="\n"), file=sys.stderr)
        sys.exit(UNMEASURED)


def main() -> None:
    command.run(lt_eval)
