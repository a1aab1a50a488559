"""Whose kernels multiply these tensors. In a process that has no C++ kernels, the first product loads them."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ltserve.kernels import build, device, library

_lock = threading.Lock()  # the pool must not be replaced under another thread's product
_loaded: tuple[str, int] | None = None  # the variant and the threads, if the library is ours to configure


def _after_fork() -> None:
    """The child has lost the pool, and any thread that held the lock."""
    global _lock, _loaded
    _lock, _loaded = threading.Lock(), _loaded and (_loaded[0], 1)


os.register_at_fork(after_in_child=_after_fork)


def dtypes(like: Tensor) -> tuple[torch.dtype, ...]:
    return (torch.float16, torch.bfloat16, torch.float32) if _is_for_triton(like) else (torch.float32,)


@contextmanager
def kernels(like: Tensor) -> Iterator[Any]:
    """They have `dsd` and `sdd`, as in cpu/sparse_ops.h."""
    global _loaded
    if _is_for_triton(like):
        from ltserve.kernels.triton import sparse

        with torch.cuda.device_of(like):
            yield sparse
        return
    with _lock:
        threads = torch.get_num_threads()
        if not hasattr(torch.ops.ltserve, "configure"):
            _loaded = library.load(build.library(), threads), threads
        elif _loaded and _loaded[1] != threads:
            _loaded = _loaded[0], threads
            torch.ops.ltserve.configure(*_loaded)
        yield torch.ops.ltserve


def _is_for_triton(tensor: Tensor) -> bool:
    ours = device.current()
    return tensor.is_cuda or (ours.gpu and not ours.cuda)  # the interpreter takes the CPU's tensors
