"""Getting a package for a `MODEL`: from the cache, or from a compiler process."""

import subprocess
from pathlib import Path

import msgspec

import ltserve
from ltserve.host import children
from ltserve.host.files import LOCK_SECONDS, cache_folder, digest, locked
from ltserve.package import platforms, sources
from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildJob, BuildSpec
from ltserve.spec.step import Refusal

_CLEAN_UP_SECONDS = 30
_ENVIRONMENT = {"AOT_INDUCTOR_ENABLE_LINE_TABLES": "0"}  # they take a fifth of a graph's compile time


def compile_to(spec: BuildSpec, output: Path) -> None:
    if output.suffix != ".pt2":
        raise LtserveError(f"the output's name must end in .pt2, and {output} does not")
    if not output.parent.is_dir() or output.is_dir():
        raise LtserveError(f"cannot write {output}: it must be a file in a folder that exists")
    sources.kind_of(spec)  # refuses a mistyped path before torch is imported
    _run(BuildJob(spec, str(output)))


def obtain(spec: BuildSpec) -> Package:
    """The package that `spec` is, or one compiled from its present contents."""
    kind = sources.kind_of(spec)
    if kind == "package":
        return Package.open(Path(spec.model))
    # A source keeps only its latest package, so retraining every week does not fill the disk.
    shelf = cache_folder("packages") / digest(
        spec.model if kind == "hub" else str(Path(spec.model).resolve()), repr(spec.revision)
    )
    if kind == "hub":
        contents = sources.hub_commit(spec.model, spec.revision)
        spec = msgspec.structs.replace(spec, revision=contents)
    elif kind == "folder":
        contents = sources.folder_digest(Path(spec.model))
    else:
        contents = _run(BuildJob(spec, None))  # only running a model.py shows what it reads
    path = shelf / f"{digest(contents, platforms.torch_version(), _release_digest())}.pt2"
    with locked(shelf):
        try:
            package = Package.open(path)
            package.native()
        except LtserveError:  # absent, damaged, or left by another kind of machine that shares the cache
            shelf.mkdir(exist_ok=True)
            built = _run(BuildJob(spec, str(path)))
            package = Package.open(path)
            for older in set(shelf.iterdir()) - {path}:
                older.unlink()
            if contents != (built if kind == "program" else package.manifest.origin.rpartition("@")[2]):
                path.unlink()  # the source changed meanwhile, so this is not what the key stands for
        return package


def _release_digest() -> str:
    """Of our own code, as a version number does not change between two commits."""
    root = Path(ltserve.__file__).parent
    folders = ("compile", "kernels", "layers", "models", "package")
    files = sorted(
        path for folder in folders for path in (root / folder).rglob("*") if path.suffix in (".py", ".h", ".cpp")
    )
    return digest(ltserve.__version__, *(path.read_bytes() for path in files))


def _run(job: BuildJob) -> str:
    process = children.spawn("ltserve.compile", job, stdout=subprocess.PIPE, env=_ENVIRONMENT)
    assert process.stdin and process.stdout
    try:
        status = process.wait(LOCK_SECONDS)
    except subprocess.TimeoutExpired:
        raise LtserveError(f"compiling {job.spec.model} took over {LOCK_SECONDS} s") from None
    finally:
        process.stdin.close()  # on Ctrl-C too: it then ends itself and its compilers, and removes its drafts
        process.wait(_CLEAN_UP_SECONDS)
    with process.stdout:
        if status or not (said := process.stdout.read()):
            raise LtserveError(f"the compiler process ended early, with status {status}")
        answer: str | Refusal = msgspec.json.decode(said, type=str | Refusal)
    if isinstance(answer, Refusal):
        raise LtserveError(answer.message)
    return answer
