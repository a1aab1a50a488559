import os
from pathlib import Path

import pytest
import torch

from ltserve.kernels import build, library
from tests.checkpoints import make_checkpoint
from tests.harness import compile_package, serving

ROOT = Path(__file__).parent.parent

# Tests leave the user's cache alone, and keep their own between runs, since the kernels take a while to build.
os.environ["LT_CACHE_DIR"] = str(ROOT / ".test_cache")
os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("checkpoint") / "tiny")


@pytest.fixture(scope="session")
def tiny_package(tiny_folder):
    return compile_package(tiny_folder, tiny_folder.parent / "tiny.pt2")


@pytest.fixture(scope="session")
def grid_package(tiny_package):
    return compile_package(tiny_package, tiny_package.with_name("grid.pt2"), "--tp", 2, "--pp", 2)


@pytest.fixture(scope="session")
def smol_package(tmp_path_factory):
    return compile_package(ROOT / "examples/model.py", tmp_path_factory.mktemp("smol") / "smol.pt2")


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
