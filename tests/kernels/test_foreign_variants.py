"""The variants that this CPU may not have: NEON under qemu-user, and AVX-512 and AMX through SIMDe.

They need Debian's g++-aarch64-linux-gnu, qemu-user and libsimde-dev.
"""

import subprocess
from pathlib import Path

import pytest
import torch

from ltserve.kernels.build import ARM_VARIANTS, FLAGS, SOURCES, X86_VARIANTS

HERE = Path(__file__).parent
COMMON = [*FLAGS, "-O1", "-w", "-I", SOURCES, "-isystem", Path(torch.__file__).parent / "include"]

pytestmark = pytest.mark.slow


def passes(cxx, name, flags, tmp_path, runner=()):
    def call(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr[-4000:]
        return done.stdout

    call(cxx, *COMMON, "-DLT_VARIANT=portable", "-c", SOURCES / "variant.cpp", "-o", "portable.o")
    call(cxx, *COMMON, f"-DLT_VARIANT={name}", *flags, "-c", SOURCES / "variant.cpp", "-o", "variant.o")
    sources = HERE / "foreign.cpp", SOURCES / "threads.cpp"
    rounding = [flag for flag in flags if flag == "-DLT_BF16_DOT"]
    call(
        cxx,
        *COMMON,
        *rounding,
        f"-DLT_VARIANT={name}",
        "portable.o",
        "variant.o",
        *sources,
        "-static",
        "-pthread",
        "-o",
        "check",
    )
    return call(*runner, "./check") == f"{name}: 276 checks, 0 failed\n"


def test_neon(tmp_path):
    assert passes(
        "aarch64-linux-gnu-g++", "neon", ARM_VARIANTS["neon"], tmp_path, ["qemu-aarch64", "-cpu", "neoverse-n1"]
    )


@pytest.mark.parametrize("name", [name for name in X86_VARIANTS if name != "avx2"])
def test_avx512(name, tmp_path):
    defines = [flag for flag in X86_VARIANTS[name] if flag.startswith("-D")]
    assert passes("g++", name, [*defines, "-DLT_EMULATED", "-I", HERE / "emulated"], tmp_path)
