"""`lt-tune`."""

import re
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec import Struct
from msgspec.structs import replace

from ltserve.cli import command
from ltserve.compile import builds
from ltserve.engine.engine import Engine
from ltserve.executor import launch
from ltserve.finetuning import local, recipes
from ltserve.finetuning.driver import JobDriver
from ltserve.finetuning.grpo import GrpoDriver
from ltserve.finetuning.plan import BaseModelInfo, JobPlan, JobRequest
from ltserve.package.adapter import AdapterFiles
from ltserve.package.reader import language_model
from ltserve.profiling import capacity
from ltserve.profiling.shape import ModelShape
from ltserve.spec.distributed import RankJob, Replication, TuningTask
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import SIXTEEN_BIT, EngineOptions
from ltserve.spec.request import Adapter
from ltserve.spec.training import MAX_RANK, GrpoSettings, Method, Optimizer, Schedule, Settings
from ltserve.text.compatibility import check_adapter
from ltserve.text.files import read_json
from ltserve.text.model import TemplateChoice, TextModel
from ltserve.text.scorer import Scorer

SAMPLES, MAX_TOKENS, CLIP = 8, 128, 0.2
REWARD_SECONDS = 600  # for one call


class _Sizes(Struct):
    """Enough of a config.json to check data before anything is compiled."""

    vocab_size: int = 2**31


def _file(help: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(exists=True, dir_okay=False, metavar="FILE", help=help)
    return option


def _auto(help: str, *names: str) -> typer.models.OptionInfo:
    """Takes a number or `auto`, as the API does."""
    option: typer.models.OptionInfo = typer.Option(*names, metavar="N|auto", help=help)
    return option


def lt_tune(
    model: command.Model,
    data: Annotated[Path, _file("JSONL: chats, prompt/completion pairs, or preference pairs.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Gets the result. The same command resumes there."),
    ] = None,
    validation: Annotated[Path | None, _file("Held-out examples, scored at each checkpoint.")] = None,
    method: Annotated[Method | None, typer.Option(help="By default, what the data calls for.")] = None,
    adapter: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, metavar="DIR", help="Start from this adapter.")
    ] = None,
    epochs: Annotated[str | None, _auto("Passes over the data.")] = None,
    batch_size: Annotated[str | None, _auto("Examples in a step.")] = None,
    lr: Annotated[str | None, _auto("The peak learning rate.", "--lr", "--learning-rate")] = None,
    learning_rate_multiplier: Annotated[str | None, _auto("Scales it, as in OpenAI's API.")] = None,
    rank: Annotated[str | None, _auto("8.")] = None,
    alpha: Annotated[str | None, _auto("Twice the rank.")] = None,
    dropout: Annotated[str | None, _auto("0.")] = None,
    target_modules: Annotated[str | None, typer.Option(metavar="A,B", help="By default all but routers.")] = None,
    max_length: Annotated[str | None, _auto("Cut longer examples to this many tokens. By default none is cut.")] = None,
    allow_empty_answers: Annotated[
        bool, typer.Option("--allow-empty-answers", help="Train on empty answers, in place of refusing them.")
    ] = False,
    warmup_steps: Annotated[str | None, _auto("A twentieth of the steps.")] = None,
    schedule: Annotated[Schedule | None, typer.Option(help="By default linear.")] = None,
    optimizer: Annotated[Optimizer | None, typer.Option(help="By default adamw.")] = None,
    weight_decay: Annotated[str | None, _auto("0.")] = None,
    max_grad_norm: Annotated[str | None, _auto("1; 0 does not clip.")] = None,
    beta: Annotated[str | None, _auto("DPO's; 0.1.")] = None,
    router_aux_loss_coef: Annotated[str | None, _auto("Of the load-balancing loss; the model's own.")] = None,
    checkpoint_steps: Annotated[str | None, _auto("Between two checkpoints; an epoch.")] = None,
    early_stopping_patience: Annotated[str | None, _auto("Checkpoints without a better validation loss; off.")] = None,
    gradient_checkpointing: Annotated[bool | None, typer.Option(help="By default, as far as memory demands.")] = None,
    seed: Annotated[int, typer.Option(min=-(2**63), max=2**63 - 1)] = 0,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check the data, and show what is masked.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start afresh, whatever DIR holds.")] = False,
    full: command.Full = False,
    reward: Annotated[str | None, typer.Option(metavar="FILE.py", help="GRPO's: defines reward(line, reply).")] = None,
    samples: Annotated[int | None, typer.Option(min=2, max=256, help=f"GRPO's replies to a prompt; {SAMPLES}.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help=f"In each of those; {MAX_TOKENS}.")] = None,
    updates: Annotated[int | None, typer.Option(min=1, max=256, help="That share out a step's samples; 1.")] = None,
    dp: command.Dp = None,
    cp: command.Cp = None,
    shard: command.Shard = None,
    lighthouse: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Be one of the replicas that meet at torchft's lighthouse.")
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
    """Fine-tune MODEL, and leave in DIR a LoRA adapter in PEFT's format, or with --full a whole checkpoint."""
    if not output and not dry_run:
        raise LtserveError("give a folder for the result with -o, or --dry-run to only check the data")
    given = locals() | {"n_epochs": epochs, "learning_rate": lr}
    if target_modules and target_modules != "auto":
        given["target_modules"] = [name.strip() for name in target_modules.split(",")]
    settings = _settings({name: given[name] for name in Settings.__struct_fields__})
    method = method or ("grpo" if reward else None)
    is_distributed = bool(dp or cp or shard or full or lighthouse or launch.under_torchrun())
    _check_together(given | msgspec.structs.asdict(settings) | {"method": method}, is_distributed)
    spec = command.build_spec(
        model, revision, quant, kv_dtype, calibrate, tp=tp, pp=pp, ep=ep, device=device, cuda_arch=cuda_arch
    )
    start_files = AdapterFiles.read(adapter) if adapter else None
    start = Adapter(start_files.digest, str(adapter.absolute())) if adapter and start_files else None
    began = local.began(None if overwrite else output)
    source = adapter or ((full or (output and output.resolve() == Path(model).resolve())) and Path(model))
    if output and source and source.exists() and source.resolve().is_relative_to(output.resolve()):
        raise LtserveError(f"the result could replace {source}, which it starts from; choose another folder for -o")

    if is_distributed and output and not dry_run:
        paths = str(data), str(validation) if validation else None
        template = str(chat_template) if chat_template else None, template_date
        task = TuningTask(
            *paths, method, settings, seed, began, start, allow_base_mismatch, *template, str(output), overwrite
        )
        replication = Replication(lighthouse.removeprefix("http://"), replica_timeout) if lighthouse else None
        parallelism = launch.data_parallelism(launch.layout_of(spec), dp, cp, shard)
        options = EngineOptions(threads, train_memory=train_memory, train_precision=train_precision)
        if summary := launch.run(RankJob(spec, task, parallelism, full, options, replication)):
            print(summary)
        return

    scorer = Scorer(reward, REWARD_SECONDS, "reward") if reward else None
    sampling = samples or SAMPLES, max_tokens or MAX_TOKENS, updates or 1, CLIP
    rewards = GrpoSettings(scorer.digest, *sampling) if scorer else None
    own = start_files.templates if start_files and not chat_template else {}
    job_request = JobRequest(data, validation, method, settings, seed, began, start, rewards=rewards, templates=own)
    files, context = builds.text_files(spec)
    sizes = read_json(files, "config.json", _Sizes)
    text = TextModel(files, sizes.vocab_size, TemplateChoice.read(chat_template, template_date))
    examples = local.read(job_request, text, context)
    if dry_run or not output:
        local.show_masks(examples, text)
        return

    package = language_model(builds.obtain(spec), "fine-tuning")
    native = package.native()
    builds.announce(spec, package)
    lora = start_files.decode(native.projections) if start_files else None
    if start_files and lora and not allow_base_mismatch:
        lora.check_base(package.manifest.weights_digest)
        check_adapter(start_files, package.manifest.name, files)
    if package.manifest.context_length != context:  # a config.json may leave it to the architecture's default
        examples = local.read(job_request, text, package.manifest.context_length)
    memory = (
        capacity.for_training_alone(ModelShape.of(package.manifest, native)) if train_memory is None else train_memory
    )
    options = EngineOptions(threads, train_memory=memory, train_precision=train_precision)
    if rewards:
        slot = {"max_adapters": 1, "max_lora_rank": lora.rank if lora else settings.rank or recipes.RANK}
        engine = Engine(package, replace(options, max_model_len=examples.longest(rewards), **slot))
    else:
        engine = Engine(package, replace(options, max_model_len=2, max_num_seqs=1, max_adapters=0))
    plan = JobPlan(job_request, examples, BaseModelInfo.of(engine), MAX_RANK)

    def begin(folder: Path) -> JobDriver:
        return GrpoDriver(engine, plan, folder, text, scorer) if scorer else JobDriver(engine.trainers, plan, folder)

    print(local.tune(plan, begin, output.absolute(), overwrite=overwrite, engine=engine))


def _check_together(given: dict[str, Any], is_distributed: bool) -> None:
    def refuse(names: Iterable[str], reason: str) -> None:
        if name := next((name for name in names if given[name]), None):
            raise LtserveError(f"--{name.replace('_', '-')} {reason}")

    if given["method"] != "grpo":
        refuse(("reward", "samples", "max_tokens", "updates"), "is for --method grpo")
    elif not given["reward"]:
        raise LtserveError("--method grpo needs --reward FILE.py")
    elif is_distributed:
        raise LtserveError("GRPO trains an adapter in the engine that samples, so it scales by --tp and --pp alone")
    else:
        refuse(["dropout"], "would make GRPO's trainer differ from its sampler")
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


def _settings(given: dict[str, object]) -> Settings:
    try:
        return msgspec.convert(
            {name: value for name, value in given.items() if value != "auto"}, Settings, strict=False
        )
    except msgspec.ValidationError as error:
        reason, _, name = str(error).partition(" - at `$.")
        name = name.rstrip("`").partition("[")[0]
        flag = {"n_epochs": "epochs", "learning_rate": "lr"}.get(name, name).replace("_", "-")
        raise LtserveError(f"--{flag} cannot be {given[name]}: {reason}") from None


def main() -> None:
    command.run(lt_tune)
