"""Loads the model that a `MODEL` argument names: a checkpoint, a package or a `model.py`."""

import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ltserve.layers.weight import weights_of
from ltserve.models.checkpoint import PackageStore, overriding_store
from ltserve.models.language_model import LanguageModel
from ltserve.models.pretrained import from_pretrained
from ltserve.models.tensor_model import TensorModel
from ltserve.package import sources
from ltserve.package.manifest import PROGRAM
from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec

_MODULE = "ltserve_model"


@dataclass(frozen=True)
class Program:
    model: LanguageModel
    source: bytes | None = None  # of the model.py that built it


def load(spec: BuildSpec) -> Program | TensorModel:
    path = Path(spec.model)
    match sources.kind_of(spec):
        case "program":
            return _execute(path.read_bytes(), path.absolute())
        case "package":
            return from_package(Package.open(path))
        case _:
            return Program(from_pretrained(spec.model, revision=spec.revision))


def from_package(package: Package) -> Program:
    """Builds the model that a package holds, with each matrix in the format that it is stored in."""
    with overriding_store(store := PackageStore(package)):
        if PROGRAM in package.manifest.checksums:
            program = _execute(package.read(PROGRAM), Path(package.name).absolute() / "model.py")
            assert isinstance(program, Program)
        else:
            program = Program(from_pretrained(package.name))
    for weight in weights_of(program.model):
        if weight.spec.layout == "packed":
            format = store.formats().get(weight.spec.parts[0].name, store.sixteen_bit_format)
            weight.spec = replace(weight.spec, format=format)
    return program


def user_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """Returns the frames that are in the user's model.py."""
    return [frame for frame in stack if frame.filename == getattr(sys.modules.get(_MODULE), "__file__", None)]


def wrap_error(error: Exception, doing: str) -> LtserveError:
    """Wraps an exception in one message, which names the line of the user's model.py if there is one."""
    frames = user_frames(traceback.extract_tb(error.__traceback__))
    place = f" at line {frames[-1].lineno} of {frames[-1].filename}" if frames else ""
    return LtserveError(f"{doing} failed{place}: {type(error).__name__}: {error}")


@contextmanager
def wrapping_errors(doing: str, kinds: tuple[type[Exception], ...] = (Exception,)) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise wrap_error(error, doing) from None


def _execute(source: bytes, path: Path) -> Program | TensorModel:
    # Its folder is not put on the import path: a package must be able to rebuild itself from this one file.
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
        if not callable(getattr(module, "build", None)):
            raise LtserveError(f"{path} must define build(), which returns the model")
        model = module.build()
    except LtserveError:
        raise
    except Exception as error:
        raise wrap_error(error, f"running {path.name}") from None
    if isinstance(model, TensorModel):
        return model
    if not isinstance(model, LanguageModel):
        raise LtserveError(
            f"build() in {path} returned a {type(model).__name__}; "
            "it must return ltserve.from_pretrained(...), an ltserve.LanguageModel or an ltserve.TensorModel"
        )
    return Program(model, source)
