"""Tuning glibc's allocator, which would hand activations back to the system only to fault them in again."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_BYTES, _M_TRIM_THRESHOLD = 64 << 20, -1

ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(_TRIM_BYTES)}
"""Enough for a serving step."""


@contextmanager
def keeping_freed() -> Iterator[None]:
    """For a job, each of whose passes frees far more than a step. It all goes back at the end."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
        libc.malloc_trim(0)
