"""What all commands share: the model argument, `LT_*` variables, logging and how errors are shown."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from ltserve.spec import options
from ltserve.spec.errors import LtserveError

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


def build_spec(
    model: Model, revision: Revision, quant: Quant, kv_dtype: KvDtype, calibrate: Calibrate
) -> options.BuildSpec:
    if calibrate and quant not in options.FOUR_BIT:
        raise LtserveError("--calibrate is for the 4-bit formats; add --quant nvfp4 or --quant mxfp4")
    return options.BuildSpec(model, revision, quant, kv_dtype, str(calibrate.absolute()) if calibrate else None)


def run(command: Callable[..., None]) -> None:
    handler = logging.StreamHandler()
    logging.getLogger("ltserve").addHandler(handler)
    logging.getLogger("ltserve").setLevel(logging.INFO)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(context_settings={"auto_envvar_prefix": "LT", "help_option_names": ["-h", "--help"]})(command)
    try:
        app()
    except (LtserveError, OSError) as error:
        sys.exit(f"error: {error}")
