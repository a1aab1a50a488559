"""What all commands share: the model argument, `LT_*` variables, logging and how errors are shown."""

import logging
import select
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ltserve.package.manifest import MAX_ADAPTERS, MAX_LORA_RANK
from ltserve.spec import layout, options, target
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import MAX_RANK

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a checkpoint folder, a model.py or a .pt2.")]
Revision = Annotated[str | None, typer.Option(help="A hub id's branch, tag or commit.")]
Quant = Annotated[options.Quant | None, typer.Option(help="The weights' format. By default, as the model has it.")]
KvDtype = Annotated[options.KvDtype | None, typer.Option(help="The KV cache's type; auto is f16.")]
Calibrate = Annotated[
    Path | None,
    typer.Option(
        exists=True, dir_okay=False, metavar="TEXT_FILE", help="Round 4-bit weights to suit this text (GPTQ)."
    ),
]
Merge = Annotated[
    Path | None,
    typer.Option(exists=True, file_okay=False, metavar="ADAPTER", help="Bake this adapter in, before quantizing."),
]
AllowBaseMismatch = Annotated[
    bool, typer.Option("--allow-base-mismatch", help="Accept adapters that were trained on another base.")
]
MaxAdapters = Annotated[
    int | None, typer.Option(min=0, max=256, help=f"Different adapters in one batch; {MAX_ADAPTERS}.")
]
MaxLoraRank = Annotated[int | None, typer.Option(min=1, max=MAX_RANK, help=f"Of a served adapter; {MAX_LORA_RANK}.")]
Tp = Annotated[int | None, typer.Option(min=1, help="Ranks that split each layer.")]
Pp = Annotated[int | None, typer.Option(min=1, help="Stages of a pipeline, each with --tp ranks.")]
Ep = Annotated[bool | None, typer.Option(help="Give each of the --tp ranks whole experts.")]
Dp = Annotated[int | None, typer.Option(min=1, help="Copies of the model, each with its share of a step's examples.")]
Cp = Annotated[int | None, typer.Option(min=1, help="Ranks that split each sequence, by ring attention.")]
Shard = Annotated[layout.Shard | None, typer.Option(help="What those copies split among them: ZeRO's stages 1 to 3.")]
Full = Annotated[bool, typer.Option("--full", help="Train every weight, in place of an adapter.")]
Device = Annotated[target.DeviceChoice, typer.Option(help="auto takes a GPU if there is one. cuda means ROCm too.")]
CudaArch = Annotated[str | None, typer.Option(metavar="ARCH", help="Which kind of GPU, such as sm_90 or gfx942.")]
TrainPrecision = Annotated[
    target.Precision, typer.Option(help="Of a GPU's backward products: bf16 if it has that, or else fp16.")
]
Threads = Annotated[int | None, typer.Option(min=1, max=1024, help="For all of a host's ranks; its container's cores.")]
ChatTemplate = Annotated[Path | None, typer.Option(help="A Jinja file to use in place of the model's.")]
TemplateDate = Annotated[str | None, typer.Option(help="What the template sees as today: YYYY-MM-DD.")]


def size(text: str, least: int = 1) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    with suppress(ValidationError):
        if (count := int(TypeAdapter(ByteSize).validate_python(text))) >= least:
            return count
    raise typer.BadParameter(f"{text!r} is not a size such as 4GiB or 900MB")


TrainMemory = Annotated[
    int | None,
    typer.Option(parser=lambda text: size(text, 0), metavar="SIZE", help="For a job's activations and optimizer."),
]
Memory = Annotated[
    int | None,
    typer.Option(parser=size, metavar="SIZE", help="For a host's processes together, or each GPU, such as 4GiB."),
]
HostMemory = Annotated[
    int | None,
    typer.Option(parser=lambda text: size(text, 0), metavar="SIZE", help="Keeps evicted KV blocks and adapters."),
]
MaxModelLen = Annotated[int | None, typer.Option(min=2, help="Prompt and output tokens together.")]
MaxNumSeqs = Annotated[int, typer.Option(min=1, help="Requests that run at once.")]
Speculate = Annotated[
    options.Speculation | None, typer.Option(help="Guess tokens from the text so far. The output stays the same.")
]


def build_spec(
    model: Model,
    revision: Revision,
    quant: Quant,
    kv_dtype: KvDtype,
    calibrate: Calibrate,
    merge: Merge = None,
    allow_base_mismatch: AllowBaseMismatch = False,
    *,
    tp: Tp,
    pp: Pp,
    ep: Ep,
    device: Device,
    cuda_arch: CudaArch,
) -> options.BuildSpec:
    if calibrate and quant not in options.FOUR_BIT:
        raise LtserveError("--calibrate is for the 4-bit formats; add --quant nvfp4 or --quant mxfp4")
    text, adapter = (str(path.absolute()) if path else None for path in (calibrate, merge))
    return options.BuildSpec(
        model,
        revision,
        quant,
        kv_dtype,
        text,
        adapter,
        allow_base_mismatch and bool(merge),
        tp=tp,
        pp=pp,
        ep=ep,
        device=device,
        cuda_arch=cuda_arch,
    )


def _writable(record: logging.LogRecord) -> bool:
    """A log that nobody reads must not stop a server, so its lines are dropped. Those for requests do not even wait."""
    return bool(select.select([], [sys.stderr], [], 0 if record.name == "ltserve.requests" else 1)[1])


def run(*commands: Callable[..., None], help: str | None = None) -> None:
    """Several become subcommands."""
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
