"""`lt-compile`."""

from pathlib import Path
from typing import Annotated

import typer

from ltserve.cli import command
from ltserve.engine import builds
from ltserve.package import sources
from ltserve.package.reader import Package
from ltserve.package.summary import summary
from ltserve.spec.options import BuildSpec


def lt_compile(
    model: command.Model,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="By default NAME.pt2 here; a .pt2 is rebuilt in place."),
    ] = None,
    revision: command.Revision = None,
    inspect: Annotated[bool, typer.Option("--inspect", help="Check a package and print what it holds.")] = False,
) -> None:
    """Compile MODEL into one self-contained .pt2 package."""
    spec = BuildSpec(model, revision)
    if inspect and not output:
        print(summary(builds.obtain(spec)))
        return
    output = output or _default_output(spec)
    builds.compile_to(spec, output)
    print(summary(Package.open(output)) if inspect else f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB)")


def _default_output(spec: BuildSpec) -> Path:
    path = Path(spec.model)
    match sources.kind_of(spec):
        case "package":
            return path
        case "program":
            return Path(f"{path.stem}.pt2")
        case _:
            return Path(f"{path.resolve().name}.pt2")


def main() -> None:
    command.run(lt_compile)
