"""What all commands share: the model argument, `LT_*` variables, logging and how errors are shown."""

import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ltserve.spec.errors import LtserveError

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a checkpoint folder, a model.py or a .pt2.")]
Revision = Annotated[str | None, typer.Option(help="A hub id's branch, tag or commit.")]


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
