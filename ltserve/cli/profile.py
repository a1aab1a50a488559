"""`lt-profile`: plans a model's memory, or measures a running server's."""

import asyncio
import signal
import sys
from itertools import product
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ltserve.cli import command
from ltserve.clients.bench import memory_probe, watch
from ltserve.compile import builds
from ltserve.executor import launch
from ltserve.finetuning.recipes import RANK
from ltserve.host import accelerators
from ltserve.host.files import write_file
from ltserve.monitoring import pages
from ltserve.package.reader import language_model
from ltserve.profiling import distributed
from ltserve.profiling.advice import advise
from ltserve.profiling.forecast import Forecast, Link, Workload, forecast
from ltserve.profiling.ledger import Ledger
from ltserve.profiling.recording import Recorder
from ltserve.profiling.report import Report
from ltserve.profiling.shape import ModelShape
from ltserve.spec.distributed import MemoryProbe, ProbeResult, RankJob
from ltserve.spec.errors import LtserveError
from ltserve.spec.layout import MAX_RANKS, DataParallelism
from ltserve.spec.options import SIXTEEN_BIT, BuildSpec, EngineOptions
from ltserve.spec.training import MAX_RANK

_JOB_OPTIONS = "--full, --dp, --cp, --shard and --ranks"


def lt_profile(
    model: command.ModelOrUrl,
    revision: command.Revision = None,
    quant: command.Quant = None,
    kv_dtype: command.KvDtype = None,
    text_only: command.TextOnly = False,
    tp: command.Tp = None,
    pp: command.Pp = None,
    ep: command.Ep = None,
    device: command.Device = "auto",
    cuda_arch: command.CudaArch = None,
    memory: command.Memory = None,
    host_memory: command.HostMemory = None,
    max_model_len: command.MaxModelLen = None,
    max_num_seqs: command.MaxNumSeqs = 1,
    max_adapters: command.MaxAdapters = None,
    max_lora_rank: command.MaxLoraRank = None,
    train_tokens: Annotated[int | None, typer.Option(min=16, help="Add a job with examples this long.")] = None,
    rank: Annotated[int, typer.Option(min=1, max=MAX_RANK, help="The LoRA rank of that job.")] = RANK,
    train_memory: command.TrainMemory = None,
    full: command.Full = False,
    dp: command.Dp = None,
    cp: command.Cp = None,
    cp_mode: command.CpMode = None,
    shard: command.Shard = None,
    wire: command.Wire = None,
    ranks: Annotated[
        int | None, typer.Option(min=2, max=MAX_RANKS, help="Compare a job's layouts on this many ranks.")
    ] = None,
    step_tokens: Annotated[
        int | None, typer.Option(min=16, help="The tokens in an optimizer step of that job.")
    ] = None,
    link_bandwidth: Annotated[
        int | None, command.size_option("What a rank can send in a second, such as 50GB.")
    ] = None,
    link_latency: Annotated[float, typer.Option(min=0, max=1e7, help="The link's latency, in microseconds.")] = 10,
    tflops: Annotated[
        float | None, typer.Option(min=1e-3, max=1e6, help="The TFLOP/s of a rank. [default: 400; on a CPU, 0.1]")
    ] = None,
    threads: command.Threads = None,
    speculate: command.Speculate = "auto",
    draft_model: command.DraftModel = None,
    measure: Annotated[bool, typer.Option("--measure", help="Also run the workload and measure it.")] = False,
    seconds: Annotated[float, typer.Option(min=0, max=86400, help="Seconds to watch the server at URL.")] = 2,
    api_key: command.ApiKey = None,
    admin_key: Annotated[str | None, typer.Option(help="The server's admin key, if it has one.")] = None,
    json: command.Json = False,
    html: Annotated[Path | None, typer.Option(dir_okay=False, metavar="FILE", help="Write an HTML report.")] = None,
    trace: Annotated[Path | None, typer.Option(dir_okay=False, metavar="FILE", help="Write a Perfetto trace.")] = None,
) -> None:
    """Plan MODEL's memory from its config, or look at the server at URL. Exits with 1 if the workload does not fit.

    The workload is --max-num-seqs requests of --max-model-len tokens, with any adapters and job, all at once.
    With --full, --dp, --cp, --shard or --ranks, it is only the job, as lt-tune runs it.
    """
    given = dict(locals())
    live = command.is_url(model)
    for path in html, trace:
        if path and not path.parent.is_dir():
            raise LtserveError(f"cannot write {path}: its folder does not exist")
    if trace and not (live or measure):
        raise LtserveError("a plan has nothing to trace; add --measure, or give a server's URL")
    if measure and live:
        raise LtserveError("--measure starts a server of its own, so it takes no URL")
    is_job = bool(ranks) or launch.needs_ranks(dp, cp, shard, full=full)
    parallelism = DataParallelism(dp or (ranks or 1), cp or 1, shard) if is_job else None
    if parallelism and (live or trace or not train_tokens):
        raise LtserveError(f"{_JOB_OPTIONS} need MODEL and --train-tokens, and cannot take --trace")
    if not parallelism and (cp_mode or wire or step_tokens or link_bandwidth or tflops):
        raise LtserveError(f"options of a job's traffic need one of {_JOB_OPTIONS}")
    if ranks and (dp or tp or pp or not link_bandwidth):
        raise LtserveError("--ranks chooses --dp, --tp and --pp itself, and needs --link-bandwidth to do so")
    if measure and (ranks or step_tokens):
        raise LtserveError("--measure runs a short step of one layout, so it takes neither --ranks nor --step-tokens")

    plan, recorder = None, None
    if live:
        recorder = asyncio.run(_watch(model, admin_key or api_key, seconds))
    else:
        spec = command.build_spec(model, given)
        options = command.collect(EngineOptions, given, max_model_len=None, max_num_seqs=None)  # the workload has those
        if measure:
            accelerators.choose(device, cuda_arch)  # fails early without the GPU, which only measuring needs
        work = Workload(max_num_seqs or 1, max_model_len or 0, max_adapters or 0, train_tokens, rank)
        if parallelism:
            shapes = _shapes(spec, ranks, cp or 1)
            flops = 1e12 * (tflops or (400 if shapes[0].target.arch else 0.1))
            link = Link(link_bandwidth, link_latency / 1e6, flops) if link_bandwidth else None
            parallelism = launch.with_modes(parallelism, cp_mode, wire)
            work = Workload(0, 0, 0, train_tokens, rank, parallelism, full, step_tokens, link)
            plan, recorder = _job(spec, shapes, options, work, ranks, measure)
        elif not (plan := _plan(spec, options, work)).fault and measure:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # raises, so that the server is stopped too
            package = language_model(builds.get_or_build(spec), "--measure")
            if draft := builds.draft_package(options.used_draft_model, spec, [package]):
                options = replace(options, draft_model=draft.name)
            recorder = asyncio.run(memory_probe.measure_workload(package, options, plan.workload))

    report = Report.of(plan, recorder.recording if recorder else None)
    if html:
        write_file(html, pages.report(report).encode(errors="replace"))
    if trace and recorder:
        write_file(trace, msgspec.json.encode(recorder.trace()))
    if json:
        command.print_json(report)
    else:
        _show(report)
    if plan and not report.fits:
        sys.exit(1)


def _plan(spec: BuildSpec, options: EngineOptions, work: Workload) -> Forecast:
    shape = builds.shape(spec)
    if model := options.used_draft_model:
        shape = replace(shape, draft=builds.shape(builds.draft_spec(model, spec, shape.target)))
    work = replace(work, tokens=work.tokens or shape.context_length)
    if work.train_tokens:
        if not (slots := shape.max_adapters if options.max_adapters is None else options.max_adapters):
            raise LtserveError("a server trains only if it has an adapter slot; raise --max-adapters")
        if work.train_tokens > shape.context_length:
            raise LtserveError(f"--train-tokens is {work.train_tokens}, and the context is {shape.context_length}")
        if work.train_rank > (most := slots * (options.max_lora_rank or shape.max_lora_rank)):
            raise LtserveError(f"--rank is {work.train_rank}, over the {most} that fit; raise --max-lora-rank")
    plan = forecast(shape, options, work)
    advised = dict(advise(spec, shape, options, work, builds.outline)) if plan.fault else {}
    return replace(plan, advice=list(advised), advised=advised)


def _shapes(spec: BuildSpec, ranks: int | None, cp: int) -> list[ModelShape]:
    """The model in the layout that was asked for, or else in each usual one that divides `ranks`."""
    if ranks and ranks % cp:
        raise LtserveError(f"--cp {cp} does not divide --ranks {ranks}")
    sizes = [(tp, pp) for tp, pp in product((1, 2, 4, 8), repeat=2) if ranks and ranks // cp % (tp * pp) == 0]
    found = builds.outline([replace(spec, tp=tp, pp=pp) for tp, pp in sizes] or [spec])
    if isinstance(found[0], str):
        raise LtserveError(found[0])
    return [shape for shape in found if not isinstance(shape, str)]


def _job(
    spec: BuildSpec, shapes: list[ModelShape], options: EngineOptions, work: Workload, ranks: int | None, measure: bool
) -> tuple[Forecast, Recorder | None]:
    shape, tokens = shapes[0], work.train_tokens or 0
    if tokens > shape.context_length:
        raise LtserveError(f"--train-tokens is {tokens}, and the context is {shape.context_length}")
    if work.full and shape.quant not in SIXTEEN_BIT:
        raise LtserveError(f"--full needs 16-bit weights, and these would be {shape.quant}")
    assert work.parallelism
    if ranks:
        return distributed.fastest(shapes, options, work, ranks), None
    launch.check_size(shape.layout, work.parallelism)
    plan = distributed.forecast(shape, options, work)
    if plan.fault or not measure:
        return plan, None
    answer = launch.run(RankJob(spec, MemoryProbe(tokens, work.train_rank, work.full), work.parallelism, options))
    readings, sent = msgspec.structs.astuple(msgspec.json.decode(answer, type=ProbeResult))
    if sent and not shape.target.arch:  # NCCL's traffic does not pass through the kernel
        plan = replace(plan, traffic=[replace(plan.traffic[0], counted=sent)])
    recorder = Recorder()
    recorder.note({f"rank {i}": Ledger.of(str(i), each) for i, each in enumerate(readings)}, plan.memory)
    return plan, recorder


async def _watch(url: str, key: str | None, seconds: float) -> Recorder:
    async with watch.connect(url, key) as server:
        return await watch.record(server, asyncio.sleep(seconds))


def _show(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False, width=10_000)  # so no number is truncated
    console.print(*report.verdict(), "", sep="\n")
    for table in report.tables():
        cells = zip(table.header, table.footer or [""] * len(table.header), strict=True)
        columns = (Column(*pair, justify="right" if i else "left") for i, pair in enumerate(cells))
        drawn = Table(*columns, box=box.SIMPLE, show_footer=bool(table.footer))
        for row in table.rows:
            drawn.add_row(*row)
        console.print(table.title, style="bold")
        console.print(drawn)


def main() -> None:
    command.run(lt_profile)
