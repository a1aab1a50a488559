import contextlib
import mmap

import torch
from torch import Tensor

_ALIGNMENT = 64


def allocate(sizes: list[int]) -> list[Tensor]:
    """Byte tensors, one after another in one mapping that takes memory only as it is touched.

    It asks for huge pages: a decode step reads all of it once, and would otherwise miss the TLB every 4 KiB.
    """
    padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    region = mmap.mmap(-1, max(1, sum(padded)), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the kernel may be built without them
            region.madvise(mmap.MADV_HUGEPAGE)
    tensors, offset = [], 0
    for size, step in zip(sizes, padded, strict=True):
        tensors.append(torch.frombuffer(region, dtype=torch.uint8, count=size, offset=offset))
        offset += step
    return tensors
