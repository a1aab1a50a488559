"""The ops that a graph is made of, with the shape rules that export needs. `reference.py` defines each one.

Activations are contiguous float32, `[tokens, features]`; indices are int32. A packed weight is a byte tensor in the
layout that the current device's kernels read.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltserve.kernels import backward, device
from ltserve.kernels.activations import ACTIVATIONS, Activation
from ltserve.kernels.library import BLOCK_SIZE
from ltserve.kernels.packing import format_id

# `LoraEntry` in cpu/kernels.h.
LORA_ENTRY = np.dtype([("offset", "i4"), ("rank", "i4"), ("column", "i4"), ("outputs", "i4"), ("scale", "f4")])
LORA_WORDS = LORA_ENTRY.itemsize // 4


class Adapters(NamedTuple):
    slots: Tensor  # [tokens]: each token's adapter slot, or -1 for none
    factors: Tensor  # [slots, floats]: the A and B matrices of each slot
    entries: Tensor  # [slots, projections, LORA_WORDS]


class Heads(NamedTuple):
    """The settings of an attention layer, as `Heads` in cpu/kernels.h describes them."""

    queries: int
    kv: int
    window: int = 0
    scale: float = 0.0
    softcap: float = 0.0
    latent: int = 0  # 1 if the keys serve as the values too


class Routing(NamedTuple):
    """How each token's experts are chosen and weighted, as `Routing` in cpu/kernels.h describes it."""

    k: int
    normalize: bool = True
    bias: Tensor | None = None  # with one, the scores are sigmoids, and otherwise a softmax
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0


class ExpertStack(NamedTuple):
    """The weights of several experts of one shape, each packed separately and stored at a fixed stride."""

    packed: Tensor
    format: str
    outputs: int
    inputs: int
    local: range  # the indices of this rank's experts within the layer


def embed(ids: Tensor, packed: Tensor, format: str, vocab: int, width: int) -> Tensor:
    out: Tensor = device.ops().lt_embed(ids, packed, format_id(format), vocab, width)
    return out


def linear(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    format: str,
    outputs: int,
    adapters: Adapters | None = None,
    projections: range = range(0),
    lora_input: Tensor | None = None,  # `x` after dropout
) -> Tensor:
    """Matmul with a packed weight, plus the LoRA entries `projections`, which read `lora_input` if given, else `x`."""
    lora = *(adapters or (None, None, None)), projections.start, len(projections), lora_input
    out: Tensor = device.ops().lt_linear(x.contiguous(), packed, bias, format_id(format), outputs, *lora)
    return out


def round_once(x: Tensor, format: str | None = None) -> Tensor:
    """Rounds a gradient, or the input of a `format` of weight, if every matmul that reads it would do the same."""
    return device.ops().round_once(x, format) if device.current().gpu else x


def linear_backward(d_out: Tensor, packed: Tensor, format: str, inputs: int, *, fp8: bool = False) -> Tensor:
    """The gradient with respect to `x` through the base weight, without LoRA's term. Only a GPU has `fp8`."""
    op = device.ops().linear_backward_fp8 if fp8 else device.ops().linear_backward
    d_x: Tensor = op(d_out, packed, format_id(format), inputs)
    return d_x


def lora_backward(
    d_out: Tensor, x: Tensor, adapters: Adapters, projections: range, d_factors: Tensor, d_x: Tensor | None
) -> None:
    """Adds slot 0's gradients to `d_factors`, laid out like a slot, and to `d_x`. The entries must be on the CPU."""
    lora = adapters.factors, adapters.entries, projections.start, len(projections)
    device.ops().lora_backward(d_out, x, *lora, d_factors, d_x)


def route(logits: Tensor, routing: Routing, layer: int = 0, aux_loss_weight: float = 0) -> tuple[Tensor, Tensor]:
    """Returns the weights and indices of each token's experts. Serving also counts them in `layer`'s load.

    The backward pass adds the gradient of the load-balancing loss, times `aux_loss_weight`.
    """
    if logits.requires_grad:
        weights, chosen = backward.Route.apply(logits, routing, aux_loss_weight)  # type: ignore[no-untyped-call]
    else:
        weights, chosen = device.ops().lt_route(logits, routing.k, int(routing.normalize), *routing[2:], layer)
    return weights, chosen


def expert_linear(
    x: Tensor, chosen: Tensor, stack: ExpertStack, adapters: Adapters | None = None, projection: int = 0
) -> Tensor:
    """Applies each token's chosen experts and concatenates the outputs, with zeros for experts on other ranks.

    A row of `x` is either one input for all the token's experts, or one input for each, concatenated.
    """
    shape = format_id(stack.format), stack.outputs, stack.inputs, stack.local.start, len(stack.local)
    lora = *(adapters or (None, None, None)), projection
    out: Tensor = device.ops().lt_expert_linear(x.contiguous(), chosen, stack.packed, *shape, *lora)
    return out


def combine(y: Tensor, weights: Tensor) -> Tensor:
    op: Any = backward.Combine.apply if y.requires_grad or weights.requires_grad else device.ops().lt_combine
    out: Tensor = op(y, weights)
    return out


def expert_linear_backward(d_out: Tensor, chosen: Tensor, stack: ExpertStack) -> Tensor:
    """Like `linear_backward`. Returns a separate input gradient for each of a token's experts."""
    shape = format_id(stack.format), stack.inputs, stack.local.start, len(stack.local)
    d_x: Tensor = device.ops().expert_linear_backward(d_out, chosen, stack.packed, *shape)
    return d_x


def expert_lora_backward(
    d_out: Tensor,
    x: Tensor,
    chosen: Tensor,
    stack: ExpertStack,
    adapters: Adapters,
    projection: int,
    d_factors: Tensor,
    d_x: Tensor | None,
) -> None:
    shape, lora = (stack.inputs, stack.local.start, len(stack.local)), (adapters.factors, adapters.entries, projection)
    device.ops().expert_lora_backward(d_out, x, chosen, *shape, *lora, d_factors, d_x)


def all_reduce(x: Tensor, tag: int) -> Tensor:
    """Sums `x` over the tensor-parallel ranks, which must pass the same `tag`: it identifies the layer."""
    op: Any = backward.AllReduce.apply if x.requires_grad else device.ops().lt_all_reduce
    out: Tensor = op(x.contiguous(), tag)
    if torch.compiler.is_exporting():
        # Lets `add_norm` fuse the all-reduce. If nothing else reads `out`, the compiler drops this call.
        out.summed_from = x.contiguous(), tag, out._version  # type: ignore[attr-defined]
    return out


def copy_to_tp_group(x: Tensor) -> Tensor:
    """Identity in the forward pass and all-reduce in the backward, for the input of a column-parallel layer."""
    out: Tensor = backward.CopyToTpGroup.apply(x) if x.requires_grad else x  # type: ignore[no-untyped-call]
    return out


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and that sum. The norm is RMSNorm, or LayerNorm if there is a bias."""
    residual = None if residual is None else residual.contiguous()
    if (source := getattr(x, "summed_from", None)) and source[2] == x._version:
        normed, total = device.ops().lt_reduce_add_norm(*source[:2], residual, weight, eps, bias)
        return normed, total
    training = x.requires_grad or (residual is not None and residual.requires_grad)
    op: Any = backward.AddNorm.apply if training else device.ops().lt_add_norm
    normed, total = op(x.contiguous(), residual, weight, eps, bias)
    return normed, total


def gated_act(gate_up: Tensor, kind: Activation = "swiglu", alpha: float = 1.0, limit: float = 0.0) -> Tensor:
    op: Any = backward.GatedAct.apply if gate_up.requires_grad else device.ops().lt_gated_act
    out: Tensor = op(gate_up, ACTIVATIONS.index(kind), alpha, limit)
    return out


def rope(
    qkv: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    heads: int,
    key_heads: int,
    dim: int,
    eps: float,
    scale: float = 1.0,
) -> Tensor:
    """`positions` is [tokens], or for multi-axis RoPE [tokens, axes], with a row of `frequencies` for each axis."""
    op: Any = backward.Rope.apply if qkv.requires_grad else device.ops().lt_rope
    out: Tensor = op(qkv, positions, frequencies, query_norm, key_norm, heads, key_heads, dim, eps, scale)
    return out


def attention(
    qkv: Tensor,
    pages: Tensor,
    positions: Tensor,
    rows: Tensor,
    tables: Tensor,
    heads: Heads,
    sinks: Tensor | None = None,
    *,
    causal: bool = True,
    reach: Tensor | None = None,
) -> Tensor:
    """Writes each token's key and value into `pages`, then attends. `tables[rows[t]]` lists token t's blocks.

    If not `causal`, a token sees its sequence up to the last position in this call. With `reach`, each sees up to its
    position there; keys that this call does not write must have been written before.
    """
    out: Tensor = device.ops().lt_attention(qkv, pages, positions, rows, tables, *heads, sinks, int(causal), reach)
    return out


def write_kv(qkv: Tensor, pages: Tensor, positions: Tensor, rows: Tensor, tables: Tensor, heads: Heads) -> None:
    """Writes keys and values as `attention` does, for earlier tokens that will see them. CPU only."""
    device.ops().write_kv(qkv, pages, positions, rows, tables, heads.queries, heads.kv)


def attention_backward(
    qkv: Tensor,
    d_out: Tensor,
    path: Tensor,
    queries: range,
    kv_heads: range,
    heads: Heads,
    sinks: Tensor | None,
    kv_dtype: str,
    d_qkv: Tensor,
    d_sinks: Tensor | None = None,
    reach: Tensor | None = None,
) -> None:
    """Adds to `d_qkv` the gradient from the positions `queries` of one sequence. `path` maps its positions to rows.

    Only the `kv_heads` and their query heads are computed. `d_sinks`, `[tokens, heads]`, receives those queries' terms
    of the sinks' gradient.
    """
    settings = *heads, sinks, kv_dtype == "fp8", kv_heads.start, kv_heads.stop
    device.ops().attention_backward(qkv, d_out, path, queries.start, queries.stop, *settings, d_qkv, d_sinks, reach)


def tree_attention_backward(
    qkv: Tensor,
    out: Tensor,
    d_out: Tensor,
    tree: tuple[Tensor, Tensor, Tensor],
    heads: Heads,
    sinks: Tensor | None,
    kv_dtype: str,
    d_sinks: Tensor | None = None,
) -> Tensor:
    """Attention's backward pass over all packed sequences at once. GPU only; see `triton/attention_backward.py`.

    `tree` has each token's root, end and position.
    """
    d_qkv: Tensor = device.ops().tree_attention_backward(
        qkv, out, d_out, *tree, *heads, sinks, kv_dtype == "fp8", d_sinks
    )
    return d_qkv


def log_softmax(logits: Tensor) -> Tensor:
    out: Tensor = device.ops().log_softmax(logits.contiguous())
    return out


def label_gradients(logprobs: Tensor, labels: Tensor, is_local: Tensor) -> Tensor:
    """Overwrites `logprobs` with d logprob(label) / d logits. `is_local` is 0 for a label in another rank's shard."""
    if not device.current().gpu:
        return logprobs.exp_().neg_().scatter_add_(1, labels, is_local)
    device.ops().label_gradients(logprobs, labels.contiguous(), is_local.contiguous())
    return logprobs


def page(kv_heads: int, head_dim: int, kv_dtype: str, latent: int = 0) -> tuple[torch.dtype, tuple[int, ...]]:
    """The dtype and shape of one KV cache block, as `attention` reads it."""
    padded_dim, sides = -(-head_dim // BLOCK_SIZE) * BLOCK_SIZE, 1 if latent else 2
    if kv_dtype == "fp8":
        return torch.uint8, (kv_heads, sides, padded_dim + 4, BLOCK_SIZE)  # the 4 hold each position's float32 scale
    return torch.float16, (kv_heads, sides, padded_dim, BLOCK_SIZE)


@functools.cache
def register_shape_rules() -> list[torch._ops.OpOverload]:
    """Registers the fake (shape-only) implementations and returns the ops. The library must be loaded first."""

    def rows_like(x: Tensor, width: int) -> Tensor:
        return x.new_empty(x.shape[0], width, dtype=torch.float32)

    rules: dict[str, Callable[..., object]] = {
        "lt_embed": lambda ids, packed, format, vocab, width: rows_like(ids, width),
        "lt_linear": lambda x, packed, bias, format, outputs, *_: rows_like(x, outputs),
        "lt_add_norm": lambda x, *_: (rows_like(x, x.shape[1]), rows_like(x, x.shape[1])),
        "lt_all_reduce": lambda x, tag: rows_like(x, x.shape[1]),
        "lt_reduce_add_norm": lambda x, *_: (rows_like(x, x.shape[1]), rows_like(x, x.shape[1])),
        "lt_gated_act": lambda x, kind, *_: rows_like(x, x.shape[1] // (2 if ACTIVATIONS[kind].endswith("glu") else 1)),
        "lt_rope": lambda qkv, *_: rows_like(qkv, qkv.shape[1]),
        "lt_attention": lambda qkv, pages, positions, rows, tables, heads, kv_heads, *_: rows_like(
            qkv, qkv.shape[1] // (heads + pages.shape[2] * kv_heads) * heads
        ),
        "lt_route": lambda logits, k, *_: (rows_like(logits, k), rows_like(logits, k).int()),
        "lt_expert_linear": lambda x, chosen, packed, format, outputs, *_: rows_like(x, chosen.shape[1] * outputs),
        "lt_conv": lambda x, *_: rows_like(x, x.shape[1]),
        "lt_scan": lambda queries, keys, values, *_: rows_like(values, values.shape[1]),
        "lt_gated_norm": lambda x, *_: rows_like(x, x.shape[1]),
        "lt_combine": lambda y, weights: rows_like(y, y.shape[1] // weights.shape[1]),
    }
    for name, rule in rules.items():
        torch.library.register_fake(f"ltserve::{name}", rule)
    return [getattr(torch.ops.ltserve, name).default for name in rules]
