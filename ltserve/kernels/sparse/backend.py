"""Chooses C++ or Triton kernels for a sparse matmul. The first CPU matmul loads the C++ library if nothing has yet."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ltserve.kernels import build, device, library

_lock = threading.Lock()  # the thread pool must not be replaced during another thread's matmul
_loaded: tuple[str, int] | None = None  # the variant and thread count, if this module loaded the library


def _after_fork() -> None:
    """Resets the lock and the thread count, since a forked child has none of its parent's other threads."""
    global _lock, _loaded
    _lock, _loaded = threading.Lock(), _loaded and (_loaded[0], 1)


os.register_at_fork(after_in_child=_after_fork)


def dtypes(like: Tensor) -> tuple[torch.dtype, ...]:
    return (torch.float16, torch.bfloat16, torch.float32) if _is_for_triton(like) else (torch.float32,)


@contextmanager
def kernels(like: Tensor) -> Iterator[Any]:
    """Yields the `dsd` and `sdd` kernels for `like`'s device. Both take the arguments of cpu/sparse_ops.h."""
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
    current = device.current()
    return tensor.is_cuda or (current.gpu and not current.cuda)  # Triton's interpreter runs on CPU tensors
