"""The kernels build with both compilers, and a missing one is named."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.harness import refusal


@pytest.mark.slow
def test_the_kernel_tests_pass_when_built_by_clang():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels"]
    done = subprocess.run(command, env=os.environ | {"CXX": "clang++"}, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]


def test_a_missing_compiler_is_named(tiny_folder, tmp_path):
    message = refusal("lt-compile", tiny_folder, "-o", tmp_path / "out.pt2", env={"PATH": "", "CXX": ""})
    assert "needs a C++ compiler" in message
    assert not list(tmp_path.iterdir())
