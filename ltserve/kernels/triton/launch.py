"""What every kernel's caller needs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels import aoti, device
from ltserve.kernels.triton import interpreter

INTERPRETED: bool = triton.knobs.runtime.interpret
if INTERPRETED:
    interpreter.mend()


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **constants: Any) -> None:
    if not aoti.is_traced(first):
        kernel[grid](first, *arguments, **constants)
    elif not INTERPRETED:  # whose graphs call whole ops, and need only their shapes
        torch.library.wrap_triton(kernel)[grid](first, *arguments, **constants)


def tiles(count: int, size: int) -> int:
    return (count + size - 1) // size


def power_over(count: int, least: int = 1) -> int:
    """A tile's sides are powers of two."""
    return max(least, 1 << (count - 1).bit_length())


def stages(wanted: int) -> int:
    """Loads in flight. Only the large NVIDIA GPUs have the shared memory for more than two of our tiles."""
    return wanted if device.current().target.arch in ("sm_80", "sm_90", "sm_100") else min(wanted, 2)


def half() -> str:
    """The type that a forward product's operands are rounded to."""
    return "bfloat16" if device.current().target.has_bf16 else "float16"


@triton.jit
def halved(x: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return x.to(tl.bfloat16) if HALF == "bfloat16" else x.to(tl.float16)


def narrowed(gradient: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """As a backward product's operand, with what its result must be multiplied by.

    This is loss scaling, done afresh for each product. So it has no state to save, and no step overflows.
    """
    if dtype != torch.float16:
        return gradient.to(dtype), None
    scale = (gradient.abs().amax().clamp(min=1e-30).log2().ceil() - 4).exp2()  # the peak becomes 8 to 16
    return (gradient / scale).to(dtype), scale
