"""Choosing between bf16 and f16 for the matrices that are not quantized.

f16 has three more bits of precision than bf16, and a far narrower range. So it is the better format for any values
that bf16 would round, as long as they fit that range.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ltserve.models.checkpoint import PackageStore
from ltserve.models.store import TensorStore
from ltserve.quant.formats import FLOATS

_F16_MAX = torch.finfo(torch.float16).max
_BF16_ERROR = 2**-9  # about what rounding to bf16 costs a matrix, as a share of its norm
_CHUNK = 1 << 18  # values that are examined at once, so that no matrix is copied whole


def choose(store: TensorStore, names: Sequence[str]) -> tuple[str, str | None]:
    """Returns the format that best keeps these matrices, and the reason if f16 was wanted but cannot hold them."""
    if isinstance(store, PackageStore):
        return store.sixteen_bit_format, None
    if all(matrix.dtype != torch.float16 and _exact_in_bf16(matrix) for _, matrix in _matrices(store, names)):
        return "bf16", None
    reason = f16_range_error(store, names)
    return "bf16" if reason else "f16", reason


def f16_range_error(store: TensorStore, names: Sequence[str]) -> str | None:
    """Describes the first of these matrices that f16 cannot hold, if there is one.

    Every real model has a few values among f16's subnormals, where the error is at most 2^-25 and does no harm. A
    matrix is too small only if, as a whole, it would lose more than rounding to bf16 costs.
    """
    for name, matrix in _matrices(store, names):
        if matrix.dtype == torch.float16:
            continue
        low, high = matrix.aminmax()
        if not math.isfinite(peak := float(torch.maximum(-low, high))):
            continue  # no format holds it, and it is refused when it is read
        if peak > _F16_MAX:
            return f"the tensor {name} has a value of magnitude {peak:g}, and the largest in f16 is {_F16_MAX:g}"
        if (error := _f16_error(matrix)) > _BF16_ERROR:
            return f"the tensor {name} has values so small (at most {peak:.2g}) that f16 would change it by {error:.1%}"
    return None


def _matrices(store: TensorStore, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    """Skips a tensor that is missing, empty or of an unsupported type. `tensors` refuses those by name."""
    present = set(store.names())
    for name in dict.fromkeys(names):
        if name in present and (matrix := store.tensor(name)).dtype in FLOATS and matrix.numel():
            yield name, matrix


def _exact_in_bf16(matrix: Tensor) -> bool:
    return matrix.dtype == torch.bfloat16 or all(
        torch.equal(chunk, chunk.bfloat16().float()) for chunk in matrix.flatten().split(_CHUNK)
    )


def _f16_error(matrix: Tensor) -> float:
    """The norm of what rounding to f16 changes, as a share of the matrix's norm."""
    error = total = 0.0
    for chunk in matrix.flatten().split(_CHUNK):
        exact = chunk.double()  # the square of a tiny value would underflow in float32
        error += float((exact - chunk.half()).square().sum())
        total += float(exact.square().sum())
    return math.sqrt(error / total) if total else 0.0
