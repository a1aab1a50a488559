"""The kernel tests pass under clang and AddressSanitizer, and a missing compiler gives a clear error."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.harness import refusal


@pytest.mark.slow
def test_the_kernel_tests_pass_when_built_by_clang():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels/cpu"]
    done = subprocess.run(command, env=os.environ | {"CXX": "clang++"}, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]


@pytest.mark.slow
def test_the_kernel_tests_pass_under_address_sanitizer(tmp_path):
    (compiler := tmp_path / "sanitizing").write_text(
        '#!/bin/sh\necho another toolchain\nexec g++ "$@" -O1 -g1 -fsanitize=address\n'
    )
    compiler.chmod(0o755)
    # The sanitizer needs libstdc++'s exception handling at start-up, and Python does not link to it.
    libraries = (
        subprocess.check_output(["g++", f"-print-file-name={name}"]) for name in ("libasan.so", "libstdc++.so")
    )
    sanitized = {"LD_PRELOAD": " ".join(path.decode().strip() for path in libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    program = "from ltserve.kernels import build; print(build.library())"
    env = os.environ | {"CXX": str(compiler)}
    library = subprocess.check_output([sys.executable, "-c", program], env=env, text=True).strip()
    assert b"__asan_report" in Path(library).read_bytes()
    tests = "tests/kernels/cpu", "tests/images/test_families.py"  # only images use attention's reach and RoPE's axes
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(command, env=env | sanitized, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:6000]


def test_a_missing_compiler_is_named(tiny_folder, tmp_path):
    message = refusal("lt-compile", tiny_folder, "-o", tmp_path / "out.pt2", env={"PATH": "", "CXX": ""})
    assert "needs a C++ compiler" in message
    assert not list(tmp_path.iterdir())
