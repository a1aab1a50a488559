"""Gets a package for a `MODEL` argument, from the cache or from a compiler process."""

import logging
import os
import subprocess
import tempfile
from pathlib import Path

import msgspec

import ltserve
from ltserve.host import accelerators, children
from ltserve.host.files import LOCK_SECONDS, cache_folder, digest, locked
from ltserve.package import platforms, sources
from ltserve.package.manifest import satisfies
from ltserve.package.reader import AnyPackage, Package, language_model, open_any
from ltserve.profiling.shape import ModelShape
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildJob, BuildSpec, CheckJob, ExportJob, OutlineJob
from ltserve.spec.step import FatalError
from ltserve.spec.target import CPU, Target
from ltserve.text.files import read_model_config

_CLEAN_UP_SECONDS = 30
_ENVIRONMENT = {
    "AOT_INDUCTOR_ENABLE_LINE_TABLES": "0",  # they take a fifth of a graph's compile time
    **children.SHORT_SPIN_ENV,
    **accelerators.ENVIRONMENT,
}

log = logging.getLogger("ltserve")


class _Context(msgspec.Struct):
    """The keys under which a config.json gives its context length."""

    max_position_embeddings: int = 2**31
    n_positions: int = 2**31  # GPT-2's


def compile_to(spec: BuildSpec, output: Path) -> None:
    if output.suffix != ".pt2":
        raise LtserveError(f"the output's name must end in .pt2, and {output} does not")
    if not output.parent.is_dir() or output.is_dir():
        raise LtserveError(f"cannot write {output}: it must be a file in a folder that exists")
    sources.kind_of(spec)  # refuses a mistyped path before torch is imported
    _run(BuildJob(spec, str(output)))


def export_to(spec: BuildSpec, output: Path) -> None:
    """Writes the merged model as a checkpoint. The folder appears whole or not at all."""
    folder = Path(os.path.realpath(output))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise LtserveError(f"{output} exists and is not an empty folder; give --export a new one")
    if not folder.parent.is_dir():
        raise LtserveError(f"cannot write {output}: {folder.parent} is not a folder")
    if folder.is_mount() or folder == Path.cwd():  # a rename cannot take their place
        raise LtserveError(f"{output} is a mount point or the current folder; give --export a new folder inside it")
    sources.kind_of(spec)  # refuses a mistyped path before torch is imported
    _run(ExportJob(spec, str(folder)))


def check(package: Path, source: BuildSpec, text: Path) -> str:
    """Returns a report of the package's size and quality."""
    return _run(CheckJob(str(package), source, str(text)))


def prebuilt(spec: BuildSpec) -> AnyPackage | None:
    """Returns the package that `spec` names, if it names one and needs no rebuild."""
    if sources.kind_of(spec) != "package" or spec.calibrate or spec.merge:
        return None
    package = open_any(Path(spec.model))
    if not isinstance(package, Package):
        changes = spec.quant or spec.kv_dtype or spec.device == "cuda" or spec.cuda_arch or spec.ep
        return None if changes or (spec.tp or 1) * (spec.pp or 1) > 1 else package
    same = satisfies(package.manifest.quant, spec.quant) and spec.kv_dtype in (None, package.manifest.kv_dtype)
    same = same and not (spec.text_only and package.manifest.tower_tensors)
    same = same and package.manifest.layout == spec.layout(package.manifest.layout)
    built, gpus = package.manifest.target, accelerators.detect()[0] if spec.device == "cuda" else []
    same = same and spec.device in ("auto", built.device) and (not gpus or bool(accelerators.usable(built)))
    return package if same and (not spec.cuda_arch or accelerators.parse_arch(spec.cuda_arch) == built) else None


def log_device(spec: BuildSpec, package: AnyPackage) -> None:
    """Logs which device the package is for, and why."""
    if not isinstance(package, Package) or package.manifest.kind != "language":
        built, reason = CPU, "only language models run on a GPU"
    else:
        chosen, reason = accelerators.choose(spec.device, spec.cuda_arch)
        if (built := package.manifest.target) != chosen:
            reason = f"the package was built for it; give --device {chosen.device} for {chosen}"
    log.info("Device: %s, as %s", built, reason)


def get_or_build(spec: BuildSpec) -> AnyPackage:
    """Returns the package that `spec` names, or one compiled from the source's current contents and cached."""
    if package := prebuilt(spec):
        return package
    kind = sources.kind_of(spec)
    # A source keeps only its latest package for each set of options, so retraining every week does not fill the disk.
    source = spec.model if kind == "hub" else str(Path(spec.model).resolve())
    options = (
        spec.revision,
        spec.quant,
        spec.kv_dtype,
        spec.calibrate,
        spec.merge,
        spec.allow_base_mismatch,
        spec.text_only,
    )
    target = accelerators.choose(spec.device, spec.cuda_arch)[0]
    placement = spec.tp, spec.pp, spec.ep, spec.device == "cuda", target
    folder = cache_folder("packages") / digest(source, repr((options, *placement)))
    if kind == "hub":
        contents = sources.hub_commit(spec.model, spec.revision)
        spec = msgspec.structs.replace(spec, revision=contents)
    elif kind == "folder":
        contents = sources.folder_digest(Path(spec.model))
    elif kind == "package":
        contents = open_any(Path(spec.model)).digest
    else:
        contents = _run(BuildJob(spec, None))  # only running a model.py shows what it reads
    text = sources.file_digest(Path(spec.calibrate)) if spec.calibrate else ""
    adapter = sources.folder_digest(Path(spec.merge)) if spec.merge else ""
    path = folder / f"{digest(contents, text, adapter, platforms.torch_version(target), source_digest())}.pt2"
    with locked(folder):
        try:
            package = open_any(path)
            package.native()
        except LtserveError:  # absent, damaged, or left by another kind of machine that shares the cache
            folder.mkdir(exist_ok=True)
            built = _run(BuildJob(spec, str(path)))
            package = open_any(path)
            for older in set(folder.iterdir()) - {path}:
                older.unlink()
            origin = package.manifest.origin if isinstance(package, Package) else ""
            seen = {"package": contents, "program": built}.get(kind, origin.rpartition("@")[2])
            if seen != contents or (spec.merge and adapter != sources.folder_digest(Path(spec.merge))):
                path.unlink()  # the source changed meanwhile, so this is not what the key stands for
        return package


def draft_package(model: str | None, served: BuildSpec, packages: list[AnyPackage]) -> Package | None:
    """Returns the draft model, if one is named, for the first language model among `packages`."""
    if not model:
        return None
    language = (each for each in packages if isinstance(each, Package) and each.manifest.kind == "language")
    target = language_model(next(language, packages[0]), "--draft-model").manifest.target
    return language_model(get_or_build(draft_spec(model, served, target)), "--draft-model")


def draft_spec(model: str, served: BuildSpec, target: Target) -> BuildSpec:
    """What to build for a draft model: one rank on the served model's device. A package keeps its number format."""
    spec = BuildSpec(
        model, tp=1, pp=1, ep=False, device=target.device, cuda_arch=served.cuda_arch if target.arch else None
    )
    if sources.kind_of(spec) == "package":
        return spec
    return msgspec.structs.replace(spec, quant=served.quant, text_only=True)


def shape(spec: BuildSpec) -> ModelShape:
    """Returns the shape of the package that `spec` names or would compile to."""
    if found := prebuilt(spec):
        package = language_model(found, "a plan")
        return ModelShape.of(package.manifest, package.native())
    (outlined,) = outline([spec])
    if isinstance(outlined, str):
        raise LtserveError(outlined)
    return outlined


def outline(specs: list[BuildSpec]) -> list[ModelShape | str]:
    """Returns each spec's shape, or an error message, without compiling it."""
    with tempfile.NamedTemporaryFile() as file:
        _run(OutlineJob(specs, file.name))
        return msgspec.msgpack.decode(file.read(), type=list[ModelShape | str])


def text_files(spec: BuildSpec) -> tuple[dict[str, bytes], int]:
    """Returns the config, tokenizer and template files, and the context length. Only a `model.py` is compiled first."""
    kind = sources.kind_of(spec)
    if kind in ("package", "program"):
        package = language_model(open_any(Path(spec.model)) if kind == "package" else get_or_build(spec), "fine-tuning")
        return package.text_files(), package.manifest.context_length
    folder = Path(spec.model)
    if kind == "hub":
        folder = sources.hub_folder(spec.model, sources.hub_commit(spec.model, spec.revision), [*sources.TEXT_FILES])
    files = {name: (folder / name).read_bytes() for name in sources.TEXT_FILES if (folder / name).is_file()}
    config = read_model_config(files, _Context)
    return files, min(config.max_position_embeddings, config.n_positions)


def source_digest() -> str:
    """Hashes all our source files, since the version number does not change between two commits.

    A list of the folders that a compile uses would go stale with the next import.
    """
    root = Path(ltserve.__file__).parent
    files = sorted(path for path in root.rglob("*") if path.suffix in (".py", ".h", ".cpp") and path.is_file())
    return digest(*(part for path in files for part in (str(path.relative_to(root)), path.read_bytes())))


def _run(job: BuildJob | CheckJob | ExportJob | OutlineJob) -> str:
    process = children.spawn("ltserve.compile", job, stdout=subprocess.PIPE, env=_ENVIRONMENT)
    assert process.stdin and process.stdout
    try:
        status = process.wait(LOCK_SECONDS)
    except subprocess.TimeoutExpired:
        raise LtserveError(f"the compiler process took over {LOCK_SECONDS} s") from None
    finally:
        process.stdin.close()  # also on Ctrl-C: the child then stops its compilers and removes its temporary files
        process.wait(_CLEAN_UP_SECONDS)
    with process.stdout:
        if status or not (output := process.stdout.read()):
            raise LtserveError(f"the compiler process ended early, with status {status}")
        answer: str | FatalError = msgspec.json.decode(output, type=str | FatalError)
    if isinstance(answer, FatalError):
        raise LtserveError(answer.message)
    return answer
