"""Compiles a traced graph to native code and caches it, so new weights for a known architecture reuse it."""

import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from ltserve.host.files import cache_folder, digest, locked, scratch_folder
from ltserve.kernels import aoti, build, device, ops
from ltserve.kernels.library import BLOCK_SIZE
from ltserve.kernels.triton import tiling
from ltserve.models.program import wrapping_errors
from ltserve.package import platforms
from ltserve.spec.target import FEW_TOKENS
from ltserve.spec.training import MAX_RANK


@dataclass(frozen=True)
class Cpu:
    """The CPU that Inductor's own code is built for. Our kernels hold every variant and choose at run time."""

    march: str | None
    features: list[str]


def cpu() -> Cpu:
    if platform.machine() != "x86_64" or not aoti.can_choose_cpu():
        return Cpu(None, sorted(platforms.cpu_features()))
    if os.environ.get("LT_CPU_ISA") == "portable" or not platforms.cpu_features() >= set(platforms.X86_64_V3):
        return Cpu("x86-64", [])
    return Cpu("x86-64-v3", platforms.X86_64_V3)


@contextmanager
def lowering_in_background(program: torch.export.ExportedProgram, key: str, cxx: str, cpu: Cpu) -> Iterator[None]:
    """Fills the cache from a fork, since Inductor is not thread-safe. If that fails, `lower` will show why."""
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            lower(program, key, cxx, cpu)
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.waitpid(child, 0)  # bounded by the deadline of the whole compile


def lower(program: torch.export.ExportedProgram, key: str, cxx: str, cpu: Cpu) -> dict[str, bytes]:
    """Returns the compiled graph's files by name. `key` is the digest of `program`."""
    current = device.current()
    called, rewrite = ([], current.ops.fuse) if current.gpu else (ops.register_shape_rules(), None)
    settings = [repr(cpu), build.toolchain(cxx), Path(aoti.__file__).read_text(), *map(aoti.declaration, called)]
    if current.gpu:  # on a GPU, the Triton kernels are compiled into the graph
        sources = sorted(Path(current.ops.__file__).parent.glob("*.py"))
        settings.append(repr((BLOCK_SIZE, FEW_TOKENS, MAX_RANK)))  # constants that those sources import
        settings.append(repr(tiling.choices(current.target)))
        settings += str(current.target), current.ops.TRITON_VERSION, *(path.read_text() for path in sources)
    folder = cache_folder("graphs") / digest(key, *settings)
    with locked(folder):
        if not folder.exists():
            if current.cuda:
                aoti.check_toolkit()
            with scratch_folder(folder.parent) as scratch:
                with wrapping_errors("compiling the graph"):
                    files = aoti.compile_graph(program, called, scratch, cxx=cxx, march=cpu.march, rewrite=rewrite)
                (staging := scratch / "staging").mkdir()
                for file in files:
                    shutil.move(file, staging)
                staging.rename(folder)
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
