"""`lt-compile`: builds a package from a model, or exports a merged one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from ltserve.cli import command
from ltserve.compile import builds
from ltserve.host.files import size_on_disk
from ltserve.package import sources
from ltserve.package.reader import open_any
from ltserve.package.summary import summary
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import SIXTEEN_BIT, BuildSpec
from ltserve.spec.training import JOB_PREFIX

_PACKAGE_OPTIONS = (
    "output",
    "kv_dtype",
    "text_only",
    "tp",
    "pp",
    "ep",
    "cuda_arch",
    "max_adapters",
    "max_lora_rank",
    "check",
    "inspect",
)


def lt_compile(
    model: command.Model,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The package to write. [default: ./NAME.pt2; a .pt2 is rebuilt in place]"),
    ] = None,
    revision: command.Revision = None,
    quant: command.Quant = None,
    kv_dtype: command.KvDtype = None,
    text_only: command.TextOnly = False,
    calibrate: command.Calibrate = None,
    tp: command.Tp = None,
    pp: command.Pp = None,
    ep: command.Ep = None,
    device: command.Device = "auto",
    cuda_arch: command.CudaArch = None,
    merge: Annotated[
        str | None,
        typer.Option(metavar="ADAPTER", help="Merge this adapter before quantizing: a folder, or a job's ft: model."),
    ] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(
            file_okay=False, help="The server's data folder, for an ft: model. [default: user data directory]"
        ),
    ] = None,
    export: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the merged model as a checkpoint for transformers, not as a package."),
    ] = None,
    allow_base_mismatch: command.AllowBaseMismatch = False,
    max_adapters: command.MaxAdapters = None,
    max_lora_rank: command.MaxLoraRank = None,
    check: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, metavar="TEXT_FILE", help="Compare with 16 bits on this text."),
    ] = None,
    inspect: Annotated[bool, typer.Option("--inspect", help="Verify the package and print its contents.")] = False,
) -> None:
    """Compile MODEL into one self-contained .pt2 package, or with --export write a checkpoint."""
    given = locals() | {"merge": None if merge is None else _adapter_folder(merge, data_dir)}
    spec = replace(command.build_spec(model, given), max_adapters=max_adapters, max_lora_rank=max_lora_rank)
    if export:
        _check_export_options(given)
        builds.export_to(spec, export)
        print(f"Wrote {export} ({size_on_disk(export) / 1e6:.0f} MB)")
        return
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


def _adapter_folder(adapter: str, data_dir: Path | None) -> Path:
    if adapter and Path(adapter).is_dir():
        return Path(adapter)
    # These are slow to import, and a folder does not need them.
    from ltserve.package.adapter import AdapterFiles
    from ltserve.serving.storage.snapshot import find_adapter

    if not adapter.startswith(JOB_PREFIX):
        raise LtserveError(f"--merge needs a folder or a job's model ({JOB_PREFIX}...), and {adapter!r} is neither")
    if not AdapterFiles.intact(stored := find_adapter(adapter, data_dir)):
        raise LtserveError(
            f"the files of {adapter} in {stored.folder} are damaged or missing; restore them from a backup"
        )
    return Path(stored.folder)


def _check_export_options(given: Mapping[str, Any]) -> None:
    if not given["merge"]:
        raise LtserveError("--export writes a merged model; add --merge ADAPTER")
    if given["quant"] not in (None, *SIXTEEN_BIT):
        raise LtserveError(f"--export writes float32, or f16 or bf16 with --quant, and not {given['quant']}")
    for name in _PACKAGE_OPTIONS:
        if given[name] is not None and given[name] is not False:
            raise LtserveError(
                f"--{name.replace('_', '-')} applies to a package, and --export writes none; leave it out"
            )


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
