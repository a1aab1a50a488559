"""`lt-tune`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec import Struct

from ltserve.cli import command
from ltserve.engine import builds
from ltserve.engine.engine import Engine
from ltserve.package.reader import language_model
from ltserve.profiling import capacity
from ltserve.profiling.shape import Shape
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import EngineOptions
from ltserve.spec.request import Adapter
from ltserve.spec.training import Method, Optimizer, Schedule, Settings


class _Sizes(Struct):
    """Enough of a config.json to check data before anything is compiled."""

    vocab_size: int = 2**31
    max_position_embeddings: int = 2**31
    n_positions: int = 2**31  # GPT-2's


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
        typer.Option("--output", "-o", metavar="DIR", help="Gets the adapter. The same command resumes there."),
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
    max_length: Annotated[str | None, _auto("Longer examples are cut to this many tokens.")] = None,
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
    """Fine-tune a LoRA adapter for MODEL, and leave it in DIR in PEFT's format."""
    from ltserve.jobs import local
    from ltserve.jobs.plan import Brief
    from ltserve.package.adapter import AdapterFiles
    from ltserve.text.files import read_json
    from ltserve.text.model import TemplateChoice, TextModel

    if not output and not dry_run:
        raise LtserveError("give a folder for the adapter with -o, or --dry-run to only check the data")
    given = locals() | {"n_epochs": epochs, "learning_rate": lr}
    if target_modules and target_modules != "auto":
        given["target_modules"] = [name.strip() for name in target_modules.split(",")]
    settings = _settings({name: given[name] for name in Settings.__struct_fields__})
    spec = command.build_spec(
        model, revision, quant, kv_dtype, calibrate, tp=tp, pp=pp, ep=ep, device=device, cuda_arch=cuda_arch
    )
    start_files = AdapterFiles.read(adapter) if adapter else None
    start = Adapter(start_files.digest, str(adapter.absolute())) if adapter and start_files else None
    brief = Brief(data, validation, method, settings, seed, local.began(None if overwrite else output), start)
    if adapter and output and adapter.resolve().is_relative_to(output.resolve()):
        raise LtserveError("the result could replace the adapter that it starts from; choose another folder for -o")

    files = builds.text_files(spec)
    sizes = read_json(files, "config.json", _Sizes)
    text = TextModel(files, sizes.vocab_size, TemplateChoice.read(chat_template, template_date))
    examples = local.read(brief, text, min(sizes.max_position_embeddings, sizes.n_positions))
    if dry_run or not output:
        local.show_masks(examples, text)
        return

    package = language_model(builds.obtain(spec), "fine-tuning")
    native = package.native()
    builds.announce(spec, package)
    if start_files and not allow_base_mismatch:
        start_files.decode(native.projections).check_base(package.manifest.weights_digest)
    memory = capacity.for_training_alone(Shape.of(package.manifest, native)) if train_memory is None else train_memory
    engine = Engine(
        package,
        EngineOptions(
            threads,
            max_model_len=2,
            max_num_seqs=1,
            max_adapters=0,
            train_memory=memory,
            train_precision=train_precision,
        ),
    )
    local.tune(engine, brief, examples, output.absolute(), overwrite=overwrite)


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
