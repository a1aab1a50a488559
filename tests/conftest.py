import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch

from ltserve.host.files import locked
from ltserve.kernels import build, library
from tests.checkpoints import make_checkpoint
from tests.harness import compile_package, serving
from tests.variants import EXACT

ROOT = Path(__file__).parent.parent

gc.set_threshold(100_000)  # each full collection walks all of torch and transformers

# Tests leave the user's cache alone, and keep their own between runs, since the kernels take a while to build.
os.environ["LT_CACHE_DIR"] = str(ROOT / ".test_cache")
os.environ["XDG_DATA_HOME"] = (_data_home := tempfile.TemporaryDirectory()).name
os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
# Float32 activations allow tolerances tight enough to show a small fault. test_variants.py covers the other variants.
os.environ.setdefault("LT_CPU_ISA", EXACT[-1])


@pytest.fixture(scope="session")
def once(tmp_path_factory, worker_id):
    """Makes a file or folder for all of this run's processes."""
    root = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def made(name, make):
        with locked(path := root / name):
            return path if path.exists() else make(path)

    return made


@pytest.fixture(scope="session")
def tiny_folder(once):
    return once("tiny", make_checkpoint)


@pytest.fixture(scope="session")
def tiny_package(once, tiny_folder):
    return once("tiny.pt2", lambda path: compile_package(tiny_folder, path))


@pytest.fixture(scope="session")
def grid_package(once, tiny_package):
    return once("grid.pt2", lambda path: compile_package(tiny_package, path, "--tp", 2, "--pp", 2))


@pytest.fixture(scope="session")
def smol_package(once):
    return once("smol.pt2", lambda path: compile_package(ROOT / "examples/model.py", path))


@pytest.fixture(scope="session")
def tiny_server(tiny_package):
    with serving(tiny_package) as server:
        yield server


@pytest.fixture(scope="session")
def smol_server(smol_package):
    with serving(smol_package) as server:
        yield server


@pytest.fixture(scope="session")
def kernels():
    """The kernel library, loaded into this process."""
    library.load(build.library(), threads=2)
    return torch.ops.ltserve
