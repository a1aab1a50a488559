"""The ops that a graph is made of, with the shape rules that export needs. `reference` says what each computes.

Activations are contiguous float32, `[tokens, width]`; indices are int32. A packed weight is bytes in an order that
only the kernel library knows.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ltserve.kernels.library import BLOCK_SIZE

_ops = torch.ops.ltserve
_FORMATS = {name: index for index, name in enumerate(["bf16", "fp8", "fp8-block", "int8", "nvfp4", "mxfp4"])}


def packed_bytes(format: str, outputs: int, inputs: int) -> int:
    size: int = _ops.packed_bytes(_FORMATS[format], outputs, inputs)
    return size


def pack(codes: Tensor, scales: Tensor | None, factors: Tensor | None, format: str, inputs: int, out: Tensor) -> None:
    """Each of the three has a row for each output."""
    scale_bytes = None if scales is None else scales.view(torch.uint8)
    _ops.pack(codes.view(torch.uint8), scale_bytes, factors, _FORMATS[format], inputs, out)


def embed(ids: Tensor, packed: Tensor, format: str, vocab: int, width: int) -> Tensor:
    out: Tensor = _ops.lt_embed(ids, packed, _FORMATS[format], vocab, width)
    return out


def linear(x: Tensor, packed: Tensor, bias: Tensor | None, format: str, outputs: int) -> Tensor:
    out: Tensor = _ops.lt_linear(x.contiguous(), packed, bias, _FORMATS[format], outputs)
    return out


def add_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed, total = _ops.lt_add_norm(x.contiguous(), None if residual is None else residual.contiguous(), weight, eps)
    return normed, total


def gated_act(gate_up: Tensor) -> Tensor:
    out: Tensor = _ops.lt_gated_act(gate_up)
    return out


def rope(
    qkv: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    heads: int,
    kv_heads: int,
    eps: float,
) -> Tensor:
    out: Tensor = _ops.lt_rope(qkv, positions, frequencies, query_norm, key_norm, heads, kv_heads, eps)
    return out


def attention(
    qkv: Tensor, pages: Tensor, positions: Tensor, rows: Tensor, tables: Tensor, heads: int, kv_heads: int
) -> Tensor:
    """Writes each token's key and value into `pages`, then attends. `tables[rows[t]]` lists token t's blocks."""
    out: Tensor = _ops.lt_attention(qkv, pages, positions, rows, tables, heads, kv_heads)
    return out


def page(kv_heads: int, head_dim: int, kv_dtype: str) -> tuple[torch.dtype, tuple[int, ...]]:
    """The type and shape of one block of `attention`'s pages."""
    lines = -(-head_dim // BLOCK_SIZE) * BLOCK_SIZE
    if kv_dtype == "fp8":
        return torch.uint8, (kv_heads, 2, lines + 4, BLOCK_SIZE)  # four lines hold a float scale for each position
    return torch.float16, (kv_heads, 2, lines, BLOCK_SIZE)


@functools.cache
def register_shape_rules() -> list[torch._ops.OpOverload]:
    """Call after the library is loaded. Returns the ops."""

    def rows_like(x: Tensor, width: int) -> Tensor:
        return x.new_empty(x.shape[0], width, dtype=torch.float32)

    rules: dict[str, Callable[..., object]] = {
        "lt_embed": lambda ids, packed, format, vocab, width: rows_like(ids, width),
        "lt_linear": lambda x, packed, bias, format, outputs: rows_like(x, outputs),
        "lt_add_norm": lambda x, *_: (rows_like(x, x.shape[1]), rows_like(x, x.shape[1])),
        "lt_gated_act": lambda gate_up: rows_like(gate_up, gate_up.shape[1] // 2),
        "lt_rope": lambda qkv, *_: rows_like(qkv, qkv.shape[1]),
        "lt_attention": lambda qkv, pages, positions, rows, tables, heads, kv_heads: rows_like(
            qkv, qkv.shape[1] // (heads + 2 * kv_heads) * heads
        ),
    }
    for name, rule in rules.items():
        torch.library.register_fake(f"ltserve::{name}", rule)
    return [getattr(_ops, name).default for name in rules]
