"""The ops that a graph is made of, with the shape rules that export needs. `reference` says what each computes.

Activations are contiguous float32, `[tokens, width]`; indices are int32. A packed weight is bytes in an order that
only the device's kernels know.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from ltserve.kernels import backward, device
from ltserve.kernels.library import BLOCK_SIZE
from ltserve.kernels.triton import layout

# `kGeometries` in cpu/kernels.h, in its order: bits of a code, inputs in a round and in a block, bytes of a scale, and
# bytes more for each output. A plan needs sizes before any kernel is built, and each kernel checks them.
_GEOMETRIES = {
    "bf16": (16, 4, 1, 0, 0),
    "fp8": (8, 8, 1, 0, 4),
    "fp8-block": (8, 8, 128, 4, 4),
    "int8": (8, 32, 32, 2, 0),
    "nvfp4": (4, 16, 16, 1, 4),
    "mxfp4": (4, 16, 32, 1, 0),
    "f16": (16, 4, 1, 0, 0),
}
_FORMATS = {name: index for index, name in enumerate(_GEOMETRIES)}

Activation = Literal["swiglu", "geglu", "gelu"]
ACTIVATIONS = get_args(Activation)  # as in cpu/kernels.h

# `LoraEntry` in cpu/kernels.h.
LORA_ENTRY = np.dtype([("offset", "i4"), ("rank", "i4"), ("column", "i4"), ("outputs", "i4"), ("scale", "f4")])
LORA_WORDS = LORA_ENTRY.itemsize // 4


class Adapters(NamedTuple):
    slots: Tensor  # [tokens]: each token's, or -1
    factors: Tensor  # [slots, floats]
    entries: Tensor  # [slots, projections, LORA_WORDS]


class Heads(NamedTuple):
    """As `attention` takes them."""

    queries: int
    kv: int
    window: int = 0
    scale: float = 0.0


class Stack(NamedTuple):
    """Experts' matrices of one shape, each packed on its own, at even distances."""

    packed: Tensor
    format: str
    outputs: int
    inputs: int
    held: range  # which of the layer's experts they are


def packed_bytes(format: str, outputs: int, inputs: int) -> int:
    if device.current().gpu:
        return layout.packed_bytes(format, outputs, inputs)
    bits, each_round, block, scale_bytes, output_bytes = _GEOMETRIES[format]
    rows, columns = -(-outputs // BLOCK_SIZE) * BLOCK_SIZE, -(-inputs // each_round) * each_round
    scale_rows = outputs // 128 + 16 if format == "fp8-block" else rows
    return rows * (columns * bits // 8 + output_bytes) + scale_rows * -(-inputs // block) * scale_bytes


def pack(codes: Tensor, scales: Tensor | None, factors: Tensor | None, format: str, inputs: int, out: Tensor) -> None:
    """Each of the three has a row for each output."""
    if device.current().gpu:
        layout.pack(codes, scales, factors, format, inputs, out)
        return
    scale_bytes = None if scales is None else scales.view(torch.uint8)
    device.ops().pack(codes.view(torch.uint8), scale_bytes, factors, _FORMATS[format], inputs, out)


def _code(format: str) -> int | str:
    return format if device.current().gpu else _FORMATS[format]


def embed(ids: Tensor, packed: Tensor, format: str, vocab: int, width: int) -> Tensor:
    out: Tensor = device.ops().lt_embed(ids, packed, _code(format), vocab, width)
    return out


def linear(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    format: str,
    outputs: int,
    adapters: Adapters | None = None,
    projections: range = range(0),
    thinned: Tensor | None = None,
) -> Tensor:
    """`projections` are this layer's, among the adapters' entries. Their factors read `thinned`, or else `x`."""
    lora = *(adapters or (None, None, None)), projections.start, len(projections), thinned
    out: Tensor = device.ops().lt_linear(x.contiguous(), packed, bias, _code(format), outputs, *lora)
    return out


def linear_backward(d_out: Tensor, packed: Tensor, format: str, inputs: int) -> Tensor:
    """The base's part of the gradient with respect to `x`."""
    d_x: Tensor = device.ops().linear_backward(d_out, packed, _code(format), inputs)
    return d_x


def lora_backward(
    d_out: Tensor, x: Tensor, adapters: Adapters, projections: range, d_factors: Tensor, d_x: Tensor | None
) -> None:
    """For tokens that are all in slot 0, with entries that lie on the host.

    Adds to `d_factors`, which is laid out like a slot, and to `d_x`.
    """
    device.ops().lora_backward(
        d_out, x, adapters.factors, adapters.entries, projections.start, len(projections), d_factors, d_x
    )


def route(logits: Tensor, k: int, normalize: bool, layer: int = 0, balance: float = 0) -> tuple[Tensor, Tensor]:
    """Each token's `k` best experts: their weights, and their indices. A served token counts towards `layer`'s load.

    The gradient also has that of the load-balancing loss, times `balance`.
    """
    if logits.requires_grad:
        weights, chosen = backward.Route.apply(logits, k, normalize, balance)  # type: ignore[no-untyped-call]
    else:
        weights, chosen = device.ops().lt_route(logits, k, int(normalize), layer)
    return weights, chosen


def expert_linear(
    x: Tensor, chosen: Tensor, stack: Stack, adapters: Adapters | None = None, projection: int = 0
) -> Tensor:
    """The outputs of each token's experts, side by side; zeros for one that is not held. `x` has one input for them
    all, or one for each.
    """
    shape = _code(stack.format), stack.outputs, stack.inputs, stack.held.start, len(stack.held)
    lora = *(adapters or (None, None, None)), projection
    out: Tensor = device.ops().lt_expert_linear(x.contiguous(), chosen, stack.packed, *shape, *lora)
    return out


def combine(y: Tensor, weights: Tensor) -> Tensor:
    op: Any = backward.Combine.apply if y.requires_grad or weights.requires_grad else device.ops().lt_combine
    out: Tensor = op(y, weights)
    return out


def expert_linear_backward(d_out: Tensor, chosen: Tensor, stack: Stack) -> Tensor:
    """As `linear_backward`, with an input for each expert."""
    shape = _code(stack.format), stack.inputs, stack.held.start, len(stack.held)
    d_x: Tensor = device.ops().expert_linear_backward(d_out, chosen, stack.packed, *shape)
    return d_x


def expert_lora_backward(
    d_out: Tensor,
    x: Tensor,
    chosen: Tensor,
    stack: Stack,
    adapters: Adapters,
    projection: int,
    d_factors: Tensor,
    d_x: Tensor | None,
) -> None:
    shape, lora = (stack.inputs, stack.held.start, len(stack.held)), (adapters.factors, adapters.entries, projection)
    device.ops().expert_lora_backward(d_out, x, chosen, *shape, *lora, d_factors, d_x)


def all_reduce(x: Tensor, tag: int) -> Tensor:
    """The sum over the ranks of a stage, which must all give the same `tag`."""
    op: Any = backward.AllReduce.apply if x.requires_grad else device.ops().lt_all_reduce
    out: Tensor = op(x.contiguous(), tag)
    if torch.compiler.is_exporting():
        # For `add_norm`. If nothing else reads `out`, the compiler drops this call.
        out.summed_from = x.contiguous(), tag, out._version  # type: ignore[attr-defined]
    return out


def fan_out(x: Tensor) -> Tensor:
    """Marks an input that each rank uses for its own outputs, so that its gradient is the sum of theirs."""
    out: Tensor = backward.FanOut.apply(x) if x.requires_grad else x  # type: ignore[no-untyped-call]
    return out


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """RMSNorm, or with a bias LayerNorm."""
    residual = None if residual is None else residual.contiguous()
    if (source := getattr(x, "summed_from", None)) and source[2] == x._version:
        normed, total = device.ops().lt_reduce_add_norm(*source[:2], residual, weight, eps, bias)
        return normed, total
    training = x.requires_grad or (residual is not None and residual.requires_grad)
    op: Any = backward.AddNorm.apply if training else device.ops().lt_add_norm
    normed, total = op(x.contiguous(), residual, weight, eps, bias)
    return normed, total


def gated_act(gate_up: Tensor, kind: Activation = "swiglu") -> Tensor:
    op: Any = backward.GatedAct.apply if gate_up.requires_grad else device.ops().lt_gated_act
    out: Tensor = op(gate_up, ACTIVATIONS.index(kind))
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
    op: Any = backward.Rope.apply if qkv.requires_grad else device.ops().lt_rope
    out: Tensor = op(qkv, positions, frequencies, query_norm, key_norm, heads, kv_heads, eps)
    return out


def attention(
    qkv: Tensor,
    pages: Tensor,
    positions: Tensor,
    rows: Tensor,
    tables: Tensor,
    heads: int,
    kv_heads: int,
    window: int = 0,
    scale: float = 0.0,
    *,
    causal: bool = True,
) -> Tensor:
    """Writes each token's key and value into `pages`, then attends. `tables[rows[t]]` lists token t's blocks.

    Unless it is `causal`, a token sees its sequence up to the last position in this call. With a `window`, it sees
    only so many positions. Without a `scale`, scores are divided by the root of a head's size.
    """
    out: Tensor = device.ops().lt_attention(
        qkv, pages, positions, rows, tables, heads, kv_heads, int(causal), window, scale
    )
    return out


def attention_backward(
    qkv: Tensor, d_out: Tensor, path: Tensor, queries: range, heads: Heads, kv_dtype: str, d_qkv: Tensor
) -> None:
    """Adds to `d_qkv` what flows from the positions `queries` of one sequence, whose tokens are the rows `path`."""
    device.ops().attention_backward(qkv, d_out, path, queries.start, queries.stop, *heads, kv_dtype == "fp8", d_qkv)


def tree_attention_backward(
    qkv: Tensor, out: Tensor, d_out: Tensor, roots: Tensor, ends: Tensor, positions: Tensor, heads: Heads, kv_dtype: str
) -> Tensor:
    """A GPU's, which takes a whole pack at once."""
    tree = roots, ends, positions
    d_qkv: Tensor = device.ops().tree_attention_backward(qkv, out, d_out, *tree, *heads, kv_dtype == "fp8")
    return d_qkv


def log_softmax(logits: Tensor) -> Tensor:
    out: Tensor = device.ops().log_softmax(logits.contiguous())
    return out


def label_gradients(logprobs: Tensor, places: Tensor, held: Tensor) -> Tensor:
    """Turns `logprobs` into the gradient of each row's label's, by the logits. `held` is 0 if another rank has it."""
    if not device.current().gpu:
        return logprobs.exp_().neg_().scatter_add_(1, places, held)
    device.ops().label_gradients(logprobs, places.contiguous(), held.contiguous())
    return logprobs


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
        "lt_linear": lambda x, packed, bias, format, outputs, *_: rows_like(x, outputs),
        "lt_add_norm": lambda x, *_: (rows_like(x, x.shape[1]), rows_like(x, x.shape[1])),
        "lt_all_reduce": lambda x, tag: rows_like(x, x.shape[1]),
        "lt_reduce_add_norm": lambda x, *_: (rows_like(x, x.shape[1]), rows_like(x, x.shape[1])),
        "lt_gated_act": lambda x, kind: rows_like(x, x.shape[1] // (1 if ACTIVATIONS[kind] == "gelu" else 2)),
        "lt_rope": lambda qkv, *_: rows_like(qkv, qkv.shape[1]),
        "lt_attention": lambda qkv, pages, positions, rows, tables, heads, kv_heads, *_: rows_like(
            qkv, qkv.shape[1] // (heads + 2 * kv_heads) * heads
        ),
        "lt_route": lambda logits, k, *_: (rows_like(logits, k), rows_like(logits, k).int()),
        "lt_expert_linear": lambda x, chosen, packed, format, outputs, *_: rows_like(x, chosen.shape[1] * outputs),
        "lt_combine": lambda y, weights: rows_like(y, y.shape[1] // weights.shape[1]),
    }
    for name, rule in rules.items():
        torch.library.register_fake(f"ltserve::{name}", rule)
    return [getattr(torch.ops.ltserve, name).default for name in rules]
