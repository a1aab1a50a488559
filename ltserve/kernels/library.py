"""Loading the kernel library, which registers `torch.ops.ltserve`. A process can hold only one."""

import ctypes
import os
from pathlib import Path

import torch

from ltserve.spec.errors import LtserveError

BLOCK_SIZE = 32
"""Positions in a KV block: the width of the kernels' panels."""


def load(path: Path, threads: int) -> str:
    """Returns the variant in use: the widest that this CPU runs, or `LT_CPU_ISA`."""
    try:
        ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)  # graphs find the ops' entry points by name
    except OSError as error:
        raise LtserveError(
            f"cannot load the kernels: {error}; if that folder forbids native code, set LT_CACHE_DIR to another"
        ) from None
    variants: list[str] = torch.ops.ltserve.variants()
    variant = os.environ.get("LT_CPU_ISA") or variants[-1]
    if variant not in variants:
        raise LtserveError(f"LT_CPU_ISA is {variant!r}, and this CPU runs {', '.join(variants)}")
    torch.ops.ltserve.configure(variant, threads)
    return variant
