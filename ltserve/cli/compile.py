"""`lt-compile`: builds a package from a model."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from ltserve.cli import command
from ltserve.compile import builds
from ltserve.package import sources
from ltserve.package.reader import open_any
from ltserve.package.summary import summary
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec


def lt_compile(
    model: command.Model,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The package to write. [default: ./NAME.pt2; a .pt2 is rebuilt in place]"),
    ] = None,
    revision: command.Revision = None,
    quant: command.Quant = None,
    kv_dtype: command.KvDtype = None,
    calibrate: command.Calibrate = None,
    tp: command.Tp = None,
    pp: command.Pp = None,
    ep: command.Ep = None,
    device: command.Device = "auto",
    cuda_arch: command.CudaArch = None,
    merge: command.Merge = None,
    allow_base_mismatch: command.AllowBaseMismatch = False,
    max_adapters: command.MaxAdapters = None,
    max_lora_rank: command.MaxLoraRank = None,
    check: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, metavar="TEXT_FILE", help="Compare with 16 bits on this text."),
    ] = None,
    inspect: Annotated[bool, typer.Option("--inspect", help="Verify the package and print its contents.")] = False,
) -> None:
    """Compile MODEL into one self-contained .pt2 package."""
    spec = replace(command.build_spec(model, locals()), max_adapters=max_adapters, max_lora_rank=max_lora_rank)
    if check and (tp or 1) * (pp or 1) > 1:
        raise LtserveError("--check runs on a single rank; leave out --tp and --pp")
    if not output and (inspect or check) and builds.prebuilt(spec):
        output = Path(model)
    elif not output and inspect and not check:
        print(summary(builds.get_or_build(spec)))
        return
    else:
        output = output or _default_output(spec)
        builds.compile_to(spec, output)
        builds.log_device(spec, open_any(output))
        print(f"Wrote {output} ({output.stat().st_size / 1e6:.0f} MB)")
    if inspect:
        print(summary(open_any(output)))
    if check:
        print(builds.check(output, spec, check))


def _default_output(spec: BuildSpec) -> Path:
    path = Path(spec.model)
    if builds.prebuilt(spec):
        return path
    name = path.stem if sources.kind_of(spec) in ("package", "program") else path.resolve().name
    # The changes go into the name, so that a lossy conversion never overwrites its source.
    changes = [spec.merge and "merged", spec.quant, spec.kv_dtype and f"kv{spec.kv_dtype}"]
    changes += [spec.cuda_arch or spec.device.replace("auto", "")] if sources.kind_of(spec) == "package" else []
    changes += [f"{axis}{size}" for axis, size in (("tp", spec.tp), ("pp", spec.pp)) if size]
    changes += ["ep"] * bool(spec.ep)
    return Path("-".join(filter(None, [name, *changes])) + ".pt2")


def main() -> None:
    command.run(lt_compile)
