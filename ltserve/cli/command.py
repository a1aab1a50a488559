"""What all commands share: the model argument, `LT_*` variables, logging and how errors are shown."""

import logging
import select
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import typer

from ltserve.package.manifest import MAX_ADAPTERS, MAX_LORA_RANK
from ltserve.spec import layout, options, target
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import MAX_RANK

S = TypeVar("S", bound=msgspec.Struct)

Url = Annotated[str, typer.Argument(metavar="URL", help="The server's URL, such as http://127.0.0.1:8000.")]
ApiKey = Annotated[str | None, typer.Option(help="The server's API key, sent as a bearer token.")]
AdminKey = Annotated[str | None, typer.Option(envvar=["LT_ADMIN_KEY", "LT_API_KEY"], help="The server's admin key.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a checkpoint folder, a model.py or a .pt2.")]
ModelOrUrl = Annotated[
    str, typer.Argument(metavar="MODEL|URL", help="A hub id, a folder, a model.py, a .pt2, or a server's URL.")
]
Columns = Annotated[
    str | None,
    typer.Option(metavar="ROLE=NAME,...", help="Which columns are which, such as prompt=Question,completion=Answer."),
]
Subset = Annotated[str | None, typer.Option(metavar="NAME", help="The hub dataset's subset, if it has several.")]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit to use when MODEL is a hub id.")]
Quant = Annotated[options.Quant | None, typer.Option(help="The format to store weights in. [default: the model's]")]
KvDtype = Annotated[options.KvDtype | None, typer.Option(help="The data type of the KV cache; auto means f16.")]
TextOnly = Annotated[bool, typer.Option("--text-only", help="Leave out the vision tower of a model that has one.")]
Calibrate = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, metavar="TEXT_FILE", help="Calibrate 4-bit weights on this text (GPTQ)."),
]
Merge = Annotated[
    Path | None,
    typer.Option(exists=True, file_okay=False, metavar="ADAPTER", help="Merge this adapter before quantizing."),
]
AllowBaseMismatch = Annotated[
    bool, typer.Option("--allow-base-mismatch", help="Accept adapters that were trained on a different base model.")
]
MaxAdapters = Annotated[
    int | None, typer.Option(min=0, max=256, help=f"Slots for adapters in memory. [default: {MAX_ADAPTERS}]")
]
MaxLoraRank = Annotated[
    int | None,
    typer.Option(
        min=1, max=MAX_RANK, help=f"The rank that a slot holds; a higher rank takes several. [default: {MAX_LORA_RANK}]"
    ),
]
Tp = Annotated[int | None, typer.Option(min=1, help="Tensor parallelism: the number of ranks that split each layer.")]
Pp = Annotated[int | None, typer.Option(min=1, help="Pipeline parallelism: the number of stages, each of --tp ranks.")]
Ep = Annotated[bool | None, typer.Option(help="Expert parallelism: give each rank whole experts.")]
Dp = Annotated[int | None, typer.Option(min=1, help="Data parallelism: the number of model copies that split a batch.")]
Cp = Annotated[int | None, typer.Option(min=1, help="Context parallelism: the number of ranks that split a sequence.")]
Shard = Annotated[layout.Shard | None, typer.Option(help="What to shard over the --dp and --cp ranks (ZeRO 1 to 3).")]
CpMode = Annotated[
    layout.CpMode | None, typer.Option(help="How --cp mixes tokens. [default: ring; ulysses for a hybrid model]")
]
Wire = Annotated[layout.Wire | None, typer.Option(help="Round gradients and gathered weights to this as they travel.")]
Full = Annotated[bool, typer.Option("--full", help="Train every weight instead of a LoRA adapter.")]
Device = Annotated[target.DeviceChoice, typer.Option(help="Where to run: auto prefers a GPU, and cuda includes ROCm.")]
CudaArch = Annotated[str | None, typer.Option(metavar="ARCH", help="The GPU architecture, such as sm_90 or gfx942.")]
TrainPrecision = Annotated[
    target.Precision, typer.Option(help="The type for a GPU's backward matmuls; auto is bf16 if supported, else fp16.")
]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="Compute threads, shared by a host's ranks. [default: available cores]"),
]
ChatTemplate = Annotated[Path | None, typer.Option(help="A Jinja file that replaces the model's chat template.")]
TemplateDate = Annotated[str | None, typer.Option(help="The date that the chat template sees as today (YYYY-MM-DD).")]


def size_option(help: str, minimum: int = 1) -> typer.models.OptionInfo:
    def parse(text: str) -> int:
        from pydantic import ByteSize, TypeAdapter, ValidationError

        with suppress(ValidationError):
            if (count := int(TypeAdapter(ByteSize).validate_python(text))) >= minimum:
                return count
        raise typer.BadParameter(f"{text!r} is not a size such as 4GiB or 900MB")

    option: typer.models.OptionInfo = typer.Option(parser=parse, metavar="SIZE", help=help)
    return option


TrainMemory = Annotated[int | None, size_option("Memory to reserve for training jobs' activations and optimizer.", 0)]
Memory = Annotated[int | None, size_option("The memory limit for a host's processes, or for each GPU, such as 4GiB.")]
HostMemory = Annotated[int | None, size_option("Host RAM in which to keep evicted KV blocks and adapters.", 0)]
MaxModelLen = Annotated[int | None, typer.Option(min=2, help="The most tokens in a request, prompt plus output.")]
MaxNumSeqs = Annotated[int | None, typer.Option(min=1, help="The most requests that run at once.")]
Speculate = Annotated[
    options.Speculation, typer.Option(help="When to use speculative decoding. It never changes the output.")
]
DraftModel = Annotated[
    str | None, typer.Option(metavar="MODEL", help="A smaller model with the same tokenizer, to draft tokens with.")
]


def is_url(model: str) -> bool:
    return model.lower().startswith(("http://", "https://"))


def collect(kind: type[S], given: Mapping[str, Any], **overrides: object) -> S:
    """Fills the fields of `kind` from the command's `given` options of the same names. None leaves the default."""
    values = {name: given.get(name) for name in kind.__struct_fields__} | overrides
    return kind(**{name: value for name, value in values.items() if value is not None})


def build_spec(model: str, given: Mapping[str, Any]) -> options.BuildSpec:
    """What to compile. The adapter limits are left out, since a server can change them without a new package."""
    if given.get("calibrate") and given["quant"] not in options.FOUR_BIT:
        raise LtserveError("--calibrate is for the 4-bit formats; add --quant nvfp4 or --quant mxfp4")
    paths = {name: str(given[name].absolute()) for name in ("calibrate", "merge") if given.get(name)}
    unused = ["max_adapters", "max_lora_rank", *([] if "merge" in paths else ["allow_base_mismatch"])]
    return collect(options.BuildSpec, given, model=model, **paths, **dict.fromkeys(unused))


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value).decode()))


def _writable(record: logging.LogRecord) -> bool:
    """Drops a log line if stderr stays full, so that it cannot block a server. Request logs do not wait at all."""
    return bool(select.select([], [sys.stderr], [], 0 if record.name == "ltserve.requests" else 1)[1])


def run(*commands: Callable[..., None], help: str | None = None) -> None:
    """Runs a command-line program. Several `commands` become its subcommands."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    handler = logging.StreamHandler()
    handler.addFilter(_writable)
    logging.getLogger("ltserve").addHandler(handler)
    logging.getLogger("ltserve").setLevel(logging.INFO)
    settings = {"auto_envvar_prefix": "LT", "help_option_names": ["-h", "--help"]}
    app = typer.Typer(
        help=help,
        context_settings=settings,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in commands:
        app.command(context_settings=settings)(command)
    try:
        app()
    except (LtserveError, OSError) as error:
        sys.exit(f"error: {error}")
