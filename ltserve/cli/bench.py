"""`lt-bench`: measures a server's throughput and latency."""

import asyncio
import functools
import sys
from contextlib import aclosing
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from ltserve.cli import command
from ltserve.clients.bench import report
from ltserve.clients.bench.client import BenchClient, BenchTarget, Timing
from ltserve.clients.bench.workload import MAX_REQUESTS, MAX_TOKENS, BenchRequest, read_trace
from ltserve.spec.errors import LtserveError


def lt_bench(
    url: command.Url,
    concurrency: Annotated[
        list[int] | None,
        typer.Option(min=1, max=10_000, help="Number of concurrent users. Repeat it for several runs. [default: 1]"),
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_REQUESTS, help="Requests in each run. [default: 4 per user, or the whole trace]"),
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, max=MAX_TOKENS, help="Prompt length, without --trace.")] = 128,
    output_tokens: Annotated[int, typer.Option(min=1, max=MAX_TOKENS, help="Output length, without --trace.")] = 64,
    trace: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A CSV file to replay.")] = None,
    time_scale: Annotated[float, typer.Option(min=0, max=1e6, help="Multiply the trace's times by this.")] = 1,
    length_scale: Annotated[float, typer.Option(min=0, max=100, help="Multiply the trace's lengths by this.")] = 1,
    model: Annotated[str | None, typer.Option(help="The model to call. [default: the server's first]")] = None,
    api_key: command.ApiKey = None,
    chat: Annotated[bool, typer.Option("--chat", help="Call /v1/chat/completions instead of /v1/completions.")] = False,
    ignore_eos: Annotated[bool, typer.Option(help="Generate past the end token. Some servers refuse this.")] = True,
    timeout: Annotated[float, typer.Option(min=0.001, max=86400, help="Seconds allowed for one request.")] = 600,
    json: command.Json = False,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Save plots to a .png, .svg or .pdf file.")] = None,
) -> None:
    """Measure the throughput and latency of any OpenAI-style server. Exits with 1 if a request failed."""
    if plot and (plot.suffix not in (".png", ".svg", ".pdf") or not plot.parent.is_dir()):
        raise LtserveError(f"--plot {plot} must be a .png, .svg or .pdf file in a folder that exists")
    if trace and concurrency:
        raise LtserveError("a trace sets its own concurrency; give --trace or --concurrency")
    levels = concurrency or [1]
    if requests and requests < max(levels):
        raise LtserveError(f"--requests {requests} cannot keep {max(levels)} users busy; give at least as many")
    loads: dict[int | None, list[BenchRequest]]
    if trace:
        loads = {None: read_trace(trace, limit=requests, time_scale=time_scale, length_scale=length_scale)}
    else:
        loads = {users: [BenchRequest(prompt_tokens, output_tokens)] * (requests or 4 * users) for users in levels}
    runs = asyncio.run(_measure(BenchTarget(url, model, api_key, chat, ignore_eos, timeout), loads))

    summaries = [report.summarize(load, timings) for load, timings in runs.items()]
    if json:
        command.print_json({"runs": summaries})
    else:
        Console(width=40 + 20 * len(summaries)).print(report.table(summaries))
    if plot:
        report.plot(runs, plot)
    if failures := [f"{count} failed: {error}" for summary in summaries for error, count in summary.errors.items()]:
        sys.exit("error: " + "\n".join(failures[:10]))


async def _measure(target: BenchTarget, loads: dict[int | None, list[BenchRequest]]) -> dict[str, list[Timing]]:
    client, runs = BenchClient(target), {}
    async with aclosing(client.http):
        await client.warm_up()
        # Redrawn rarely, since the server may share our cores.
        with Progress(console=Console(stderr=True), transient=True, refresh_per_second=1) as progress:
            for users, calls in loads.items():
                name = "trace" if users is None else f"{users} at once"
                done = functools.partial(progress.advance, progress.add_task(name, total=len(calls)))
                load = client.replay(calls, done) if users is None else client.closed_loop(calls, users, done)
                runs[name] = await load
    return runs


def main() -> None:
    command.run(lt_bench)
