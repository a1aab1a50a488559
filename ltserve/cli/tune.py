"""`lt-tune`: fine-tunes a model, by itself or in a running server."""

import asyncio
import inspect
import math
import re
from collections.abc import Iterable
from contextlib import aclosing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec import Struct
from msgspec.structs import replace

from ltserve.cli import command
from ltserve.clients import jobs
from ltserve.clients.http import IDLE_SECONDS, HttpClient
from ltserve.compile import builds
from ltserve.data.shapes import parse_columns
from ltserve.engine.engine import Engine
from ltserve.executor import launch
from ltserve.finetuning import local, recipes
from ltserve.finetuning.driver import JobDriver
from ltserve.finetuning.grpo import GrpoDriver
from ltserve.finetuning.plan import BaseModelInfo
from ltserve.package.adapter import AdapterFiles
from ltserve.package.reader import language_model
from ltserve.profiling import capacity
from ltserve.profiling.shape import ModelShape
from ltserve.spec.distributed import RankJob, Replication, TuningTask
from ltserve.spec.errors import LtserveError
from ltserve.spec.layout import DataParallelism
from ltserve.spec.options import SIXTEEN_BIT, BuildSpec, EngineOptions
from ltserve.spec.request import Adapter
from ltserve.spec.training import DataSource, GrpoSettings, Method, Optimizer, Schedule, Settings
from ltserve.text.files import read_model_config
from ltserve.text.scorer import Scorer

SAMPLES, MAX_TOKENS, CLIP = 8, 128, 0.2
REWARD_SECONDS = 600  # for one call
_FOR_A_SERVER = "base", "admin_key"
_FOR_BOTH = "model", "data", "validation", "method", "seed", "epochs", "lr", *Settings.__struct_fields__


class _Sizes(Struct):
    """Enough of a config.json to check data before anything is compiled."""

    vocab_size: int = 2**31


def _auto(help: str, *names: str) -> typer.models.OptionInfo:
    """An option that takes a number or `auto`, as the API does."""
    option: typer.models.OptionInfo = typer.Option(*names, metavar="N|auto", help=help)
    return option


def lt_tune(
    model: command.ModelOrUrl,
    data: Annotated[
        str,
        typer.Option(
            metavar="FILE|DIR|ID",
            help="Chats, pairs, preferences or text: a JSONL, JSON, CSV, TSV, Parquet, Arrow or .txt file, "
            "a saved dataset, or a dataset's id on the hub.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="The folder for the result. The same command resumes there."
        ),
    ] = None,
    columns: command.Columns = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="The dataset's split; train by default.")] = None,
    subset: command.Subset = None,
    validation: Annotated[
        str | None, typer.Option(metavar="FILE|DIR", help="Held-out examples, scored at each checkpoint.")
    ] = None,
    validation_split: Annotated[
        str | None,
        typer.Option(
            metavar="FRACTION|NAME", help="Hold out this fraction of --data, or validate on this split of it."
        ),
    ] = None,
    method: Annotated[
        Method | None, typer.Option(help="The training method. [default: the data's; with a URL, supervised]")
    ] = None,
    adapter: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, metavar="DIR", help="Start from this adapter.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="NAME", help="With a URL, start from this adapter, and not the base model.")
    ] = None,
    admin_key: command.AdminKey = None,
    epochs: Annotated[str | None, _auto("Passes over the data.")] = None,
    batch_size: Annotated[str | None, _auto("Examples in a step.")] = None,
    lr: Annotated[str | None, _auto("The peak learning rate.", "--lr", "--learning-rate")] = None,
    learning_rate_multiplier: Annotated[str | None, _auto("Scales the learning rate, as in OpenAI's API.")] = None,
    rank: Annotated[str | None, _auto("The LoRA rank; 8 by default.")] = None,
    alpha: Annotated[str | None, _auto("The LoRA alpha; twice the rank by default.")] = None,
    dropout: Annotated[str | None, _auto("The LoRA dropout; 0 by default.")] = None,
    target_modules: Annotated[
        str | None, typer.Option(metavar="A,B", help="The layers to adapt; all but routers by default.")
    ] = None,
    max_length: Annotated[str | None, _auto("Cut longer examples to this many tokens. By default none is cut.")] = None,
    allow_empty_answers: Annotated[
        bool, typer.Option("--allow-empty-answers", help="Train on empty answers, in place of refusing them.")
    ] = False,
    warmup_steps: Annotated[str | None, _auto("Warm-up steps; by default 5% of the steps, up to 100.")] = None,
    schedule: Annotated[Schedule | None, typer.Option(help="The learning rate schedule; linear by default.")] = None,
    optimizer: Annotated[Optimizer | None, typer.Option(help="The optimizer; adamw by default.")] = None,
    weight_decay: Annotated[str | None, _auto("The weight decay; 0 by default.")] = None,
    max_grad_norm: Annotated[str | None, _auto("Clip the gradient to this norm; 1 by default, 0 for never.")] = None,
    beta: Annotated[str | None, _auto("DPO's beta; 0.1 by default.")] = None,
    router_aux_loss_coef: Annotated[
        str | None, _auto("The load-balancing loss's weight; by default the model's.")
    ] = None,
    checkpoint_steps: Annotated[str | None, _auto("Steps between checkpoints; an epoch by default.")] = None,
    early_stopping_patience: Annotated[
        str | None, _auto("Stop after this many checkpoints without a better validation loss; off by default.")
    ] = None,
    gradient_checkpointing: Annotated[
        bool | None, typer.Option(help="Recompute activations. By default, only as many as memory demands.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=-(2**63), max=2**63 - 1, help="Seeds the adapter, shuffling and dropout.")
    ] = 0,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only check the data: show its masks, lengths and duplicates, and a time.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start afresh, whatever DIR holds.")] = False,
    full: command.Full = False,
    reward: Annotated[
        str | None, typer.Option(metavar="FILE.py", help="A Python file that defines GRPO's reward(line, reply).")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(min=2, max=256, help=f"GRPO samples for each prompt; {SAMPLES} by default.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"The most tokens in a GRPO sample; {MAX_TOKENS} by default.")
    ] = None,
    updates: Annotated[
        int | None, typer.Option(min=1, max=256, help="Optimizer updates for each batch of GRPO samples; 1 by default.")
    ] = None,
    kl_coef: Annotated[
        float | None,
        typer.Option(min=0, max=100, help="The weight of GRPO's KL divergence from the starting model; 0 by default."),
    ] = None,
    dp: command.Dp = None,
    cp: command.Cp = None,
    cp_mode: command.CpMode = None,
    shard: command.Shard = None,
    wire: command.Wire = None,
    lighthouse: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Run as one fault-tolerant replica, at this torchft lighthouse."),
    ] = None,
    replica_timeout: Annotated[
        int, typer.Option(min=1, max=1500, help="Seconds to wait for the other replicas.")
    ] = 120,
    revision: command.Revision = None,
    quant: command.Quant = None,
    kv_dtype: command.KvDtype = None,
    calibrate: command.Calibrate = None,
    tp: command.Tp = None,
    pp: command.Pp = None,
    ep: command.Ep = None,
    device: command.Device = "auto",
    cuda_arch: command.CudaArch = None,
    allow_base_mismatch: command.AllowBaseMismatch = False,
    threads: command.Threads = None,
    train_memory: command.TrainMemory = None,
    train_precision: command.TrainPrecision = "auto",
    chat_template: command.ChatTemplate = None,
    template_date: command.TemplateDate = None,
) -> None:
    """Fine-tune MODEL, and leave in DIR a LoRA adapter in PEFT's format, or with --full a whole checkpoint.

    With a URL, that server trains while it serves, and this prints the name of the model that it has made.
    """
    given = locals() | {"n_epochs": epochs, "learning_rate": lr}
    if target_modules and target_modules != "auto":
        given["target_modules"] = [name.strip() for name in target_modules.split(",")]
    given["columns"] = parse_columns(columns) if columns is not None else None
    if command.is_url(model):
        print(_run_on_server(given))
        return
    if base:
        raise LtserveError("--base names a model that a server has; give an adapter's folder with --adapter")
    if not output and not dry_run:
        raise LtserveError("give a folder for the result with -o, or --dry-run to only check the data")
    training = DataSource(data, split=split, subset=subset, may_name_files=True)
    held_out = None if validation is None else DataSource(validation, default_split="validation", may_name_files=True)
    if validation_split and validation_split[0].isalpha():
        if held_out:
            raise LtserveError("give either --validation or --validation-split, and not both")
        held_out, given["validation_split"] = replace(training, split=validation_split), None
    settings = _settings(given)
    method = method or ("grpo" if reward else None)
    needs_ranks = launch.needs_ranks(None if method == "grpo" else dp, cp, shard, full=full)
    is_distributed = needs_ranks or bool(lighthouse) or launch.under_torchrun()
    _check_together(given | msgspec.structs.asdict(settings) | {"method": method}, is_distributed)
    spec = command.build_spec(model, given)
    start = Adapter(AdapterFiles.read(adapter).digest, str(adapter.absolute())) if adapter else None
    began = local.began(None if overwrite else output)
    source = adapter or ((full or (output and output.resolve() == Path(model).resolve())) and Path(model))
    if output and source and source.exists() and source.resolve().is_relative_to(output.resolve()):
        raise LtserveError(f"the result could replace {source}, which it starts from; choose another folder for -o")

    scorer = Scorer(reward, REWARD_SECONDS, "reward") if reward else None
    sampling = samples or SAMPLES, max_tokens or MAX_TOKENS, updates or 1, CLIP, kl_coef or 0
    task = TuningTask(
        training=training,
        validation=held_out,
        method=method,
        settings=settings,
        seed=seed,
        began=began,
        start=start,
        allow_base_mismatch=allow_base_mismatch,
        chat_template=str(chat_template) if chat_template else None,
        template_date=template_date,
        output=str(output.absolute()) if output else "",
        overwrite=overwrite,
        full=full,
        rewards=GrpoSettings(scorer.digest, *sampling) if scorer else None,
    )
    options = command.collect(EngineOptions, given)
    if dry_run:
        _dry_run(task, spec, options)
    elif not is_distributed:
        print(_run_on_workers(task, spec, options, scorer, dp or 1))
    else:
        replication = Replication(lighthouse.removeprefix("http://"), replica_timeout) if lighthouse else None
        parallelism = launch.data_parallelism(launch.layout_of(spec), dp, cp, shard)
        parallelism = launch.with_modes(parallelism, cp_mode, wire)
        if summary := launch.run(RankJob(spec, task, parallelism, options, replication)):
            print(summary)


def _read(task: TuningTask, files: dict[str, bytes], context: int) -> local.LocalJob:
    return local.LocalJob(task, files, read_model_config(files, _Sizes).vocab_size, context)


def _dry_run(task: TuningTask, spec: BuildSpec, options: EngineOptions) -> None:
    files, context = builds.text_files(spec)
    job = _read(task, files, context)
    job.show_masks()
    job.show_statistics()
    job.show_estimate(BaseModelInfo(builds.shape(spec), "", None, files), options.threads)


def _run_on_workers(task: TuningTask, spec: BuildSpec, options: EngineOptions, scorer: Scorer | None, dp: int) -> str:
    """Trains in an engine's workers, as a server does."""
    files, context = builds.text_files(spec)
    job = _read(task, files, context)  # first, so that bad data is refused before a long compile
    package = language_model(builds.get_or_build(spec), "fine-tuning")
    shape = ModelShape.of(package.manifest, package.native())
    builds.log_device(spec, package)
    if shape.context_length != context:  # a config.json may leave it to the architecture's default
        job = _read(task, files, shape.context_length)
    launch.check_size(shape.layout, parallelism := DataParallelism(dp))
    options = capacity.training_options(options, shape, dp)
    if not (scorer and task.rewards):
        engine = Engine(package, replace(options, max_model_len=2, max_num_seqs=1, max_adapters=0))
        return job.run(BaseModelInfo.of(engine), partial(JobDriver, engine.trainers), [engine])
    rank = job.start.decode(shape.projections).rank if job.start else task.settings.rank or recipes.RANK
    length = job.data.longest(task.rewards)
    slots = 2 if job.start and task.rewards.kl_coef else 1  # the second holds the reference
    options = replace(options, max_model_len=length, max_adapters=slots, max_lora_rank=rank)
    engines = [Engine(package, options, replica) for replica in range(dp)]
    base = BaseModelInfo.of(engines[0], parallelism)
    return job.run(base, partial(GrpoDriver, engines, text=job.text, reward=scorer), engines)


def _run_on_server(given: dict[str, Any]) -> str:
    for name, option in inspect.signature(lt_tune).parameters.items():
        if name not in (*_FOR_BOTH, *_FOR_A_SERVER) and given[name] != option.default:
            raise LtserveError(
                f"--{name.replace('_', '-')} does not apply to a server's job; leave it out, and LT_{name.upper()} too"
            )
    if given["method"] == "grpo":
        raise LtserveError("a server does not run a reward function; give --method grpo a MODEL, and not a URL")
    training, validation = Path(given["data"]), given["validation"] and Path(given["validation"])
    if wrong := next((path for path in (training, validation) if path and not path.is_file()), None):
        raise LtserveError(f"{wrong} is not a file, and a server takes only files")
    settings = _settings(given)

    async def run() -> str:
        async with aclosing(HttpClient(given["model"], given["admin_key"], idle_timeout=IDLE_SECONDS)) as http:
            job = await jobs.start(http, given["base"], training, validation, given["method"], settings, given["seed"])
            typer.echo(f"Started {job}, which goes on if this command ends", err=True)
            return await jobs.follow(http, job)

    return asyncio.run(run())


def _check_together(given: dict[str, Any], is_distributed: bool) -> None:
    """Refuses options that cannot be combined."""

    def refuse(names: Iterable[str], reason: str) -> None:
        if name := next((name for name in names if given[name]), None):
            raise LtserveError(f"--{name.replace('_', '-')} {reason}")

    if given["method"] != "grpo":
        refuse(("reward", "samples", "max_tokens", "updates", "kl_coef"), "is for --method grpo")
    elif not given["reward"]:
        raise LtserveError("--method grpo needs --reward FILE.py")
    elif is_distributed:
        raise LtserveError(
            "GRPO trains an adapter in the engines that sample, so it scales by --dp, --tp and --pp on one host"
        )
    else:
        refuse(["kl_coef"] * math.isnan(given["kl_coef"] or 0), "must be a number")
        refuse(["dropout"], "would make GRPO's trainer differ from its sampler")
    if not is_distributed:
        refuse(("cp_mode", "wire"), "is for a job on several ranks of --dp or --cp, and not for GRPO")
    if given["full"]:
        refuse(("adapter", *recipes.ADAPTER_SETTINGS), "is for an adapter, and --full trains none")
        refuse(
            ["quant"] * (given["quant"] not in SIXTEEN_BIT),
            "cannot go with --full; quantize the result with lt-compile",
        )
    if lighthouse := given["lighthouse"]:
        refuse(["early_stopping_patience"], "needs every checkpoint, and a replica misses those made while it is away")
        if not re.fullmatch(r"(http://)?([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", lighthouse, re.ASCII):
            raise LtserveError(f"--lighthouse is {lighthouse!r}; give HOST:PORT")
        if not find_spec("torchft"):
            raise LtserveError("--lighthouse needs torchft; install ltserve with the extra [ft]")


def _settings(given: dict[str, Any]) -> Settings:
    try:
        chosen = {name: given[name] for name in Settings.__struct_fields__ if given[name] != "auto"}
        return msgspec.convert(chosen, Settings, strict=False)
    except msgspec.ValidationError as error:
        reason, _, name = str(error).partition(" - at `$.")
        name = name.rstrip("`").partition("[")[0]
        flag = {"n_epochs": "epochs", "learning_rate": "lr"}.get(name, name).replace("_", "-")
        raise LtserveError(f"--{flag} cannot be {given[name]}: {reason}") from None


def main() -> None:
    command.run(lt_tune)
