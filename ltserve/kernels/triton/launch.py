"""Launches kernels, eagerly or under tracing, and chooses their tile sizes and operand dtypes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels import aoti
from ltserve.kernels.triton import config, interpreter
from ltserve.spec.target import INTERPRETER

INTERPRETED: bool = triton.knobs.runtime.interpret
if INTERPRETED:
    interpreter.apply_patches()


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **constants: Any) -> None:
    if not aoti.is_traced(first):
        kernel[grid](first, *arguments, **constants)
    elif not INTERPRETED:  # an interpreted graph calls whole ops, so tracing needs only their shapes
        torch.library.wrap_triton(kernel)[grid](first, *arguments, **constants)


def cdiv(count: int, size: int) -> int:
    return (count + size - 1) // size


def next_power_of_2(count: int, minimum: int = 1) -> int:
    return max(minimum, 1 << (count - 1).bit_length())


def row_constants(width: int) -> dict[str, int]:
    """The constants of a kernel in which a program holds one token's whole row."""
    columns = next_power_of_2(width)
    return {"WIDTH": width, "COLUMNS": columns, "num_warps": min(16, max(1, columns // 512))}


def stages(wanted: int) -> int:
    """Caps the pipeline depth. Only the large NVIDIA GPUs have the shared memory for more than two of our tiles."""
    return wanted if config.target.arch in ("sm_80", "sm_90", "sm_100") else min(wanted, 2)


def has_large_tiles() -> bool:
    """Whether a tile of 128 by 256 fits four times in shared memory. The interpreter takes it too, to test it."""
    return config.target.arch in ("sm_90", "sm_100", INTERPRETER)


def half_dtype() -> str:
    """The dtype that a forward matmul's operands are rounded to."""
    return "bfloat16" if config.target.has_bf16 else "float16"


@triton.jit
def to_half(x: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return x.to(tl.bfloat16) if HALF == "bfloat16" else x.to(tl.float16)


def gradient_dtype() -> torch.dtype:
    """The dtype of a backward matmul's operands, unless it runs in FP8. Tensor cores read float32 as TF32."""
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "fp8": torch.bfloat16}
    return dtypes[config.target.precision(config.precision)]


def cast_gradient(gradient: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Casts a gradient for a backward matmul. For float16, also returns the scale to multiply the result by.

    This is loss scaling, recomputed for each matmul, so it has no state to checkpoint and no step overflows.
    """
    if dtype != torch.float16:
        return gradient.to(dtype), None
    peak = torch.linalg.vector_norm(gradient, torch.inf)
    scale = (peak.clamp(min=1e-30).log2().ceil() - 4).exp2()  # the peak becomes 8 to 16
    return torch.div(gradient, scale, out=torch.empty_like(gradient, dtype=dtype)), scale
