"""Patches Triton 3.6's interpreter to compute what a GPU would.

Unpatched, it multiplies bfloat16's bits as integers, truncates where a GPU rounds to nearest, sums a matmul in an order
that depends on the tile's shape, gives zeros for a masked load that names no other value, where a GPU gives anything,
and under NumPy 2.4 cannot loop to a computed bound.
"""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# NumPy lacks these dtypes, so the interpreter stores them as unsigned integers.
_NARROW = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


def apply_patches() -> None:
    builder, patch_tensor = interpreter.InterpreterBuilder, interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def load(self: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        # Triton tests `other` for truth, so here a single zero is lost on the way, and looks like no value.
        unnamed = other is None and pointers.data.size > 1
        return masked_load(self, pointers, mask, _poison(pointers) if unnamed else other, *rest)

    masked_load, builder.create_masked_load = builder.create_masked_load, load
    interpreter._patch_lang_tensor = patch
    builder.cast_impl = builder.create_fp_to_fp = _cast
    builder.create_dot, builder.create_fmul = _dot, _multiply


def _poison(pointers: Any) -> Any:
    """Values of the pointers' type with all bits but the top one set: NaN, or the largest integer."""
    dtype = np.dtype(interpreter._get_np_dtype(element := pointers.get_element_ty()))
    bits = np.full(pointers.data.shape, (1 << 8 * dtype.itemsize - 1) - 1, f"u{dtype.itemsize}")
    return interpreter.TensorHandle(bits.view(dtype), element)


def _values(handle: Any) -> Any:
    if (types := _NARROW.get(handle.dtype.scalar)) is None:
        return handle.data
    return torch.from_numpy(handle.data.copy()).view(types[0]).float().numpy()


def _cast(_: object, handle: Any, to: Any, *rounding: object) -> Any:
    if (types := _NARROW.get(to.scalar)) is None:
        return interpreter.TensorHandle(_values(handle).astype(interpreter._get_np_dtype(to)), to.scalar)
    rounded = torch.from_numpy(np.array(_values(handle), np.float32)).to(types[0])
    return interpreter.TensorHandle(rounded.view(types[1]).numpy(), to.scalar)


def _multiply(builder: object, a: Any, b: Any) -> Any:
    product, dtype = np.asarray(_values(a) * _values(b)), a.dtype.scalar
    return _cast(builder, interpreter.TensorHandle(product, tl.float32 if dtype in _NARROW else dtype), dtype)


def _dot(_: object, a: Any, b: Any, total: Any, *precision: object) -> Any:
    exact = np.matmul(_values(a), _values(b), dtype=np.float64) + total.data
    return interpreter.TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)
