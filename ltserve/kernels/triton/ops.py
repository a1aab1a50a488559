"""The Triton kernels, with the same names and arguments as the CPU ops.

Export sees each as one or more custom ops. `fusion` joins those, and Inductor decomposes them to compile their kernels
into the graph's library. Training calls the functions directly.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from ltserve.kernels import aoti
from ltserve.kernels.triton import (
    activation,
    attention,
    config,
    conv,
    expert_lora,
    experts,
    kv_cache,
    layout,
    linear,
    logits,
    norms,
    operands,
    rope,
    routing,
    scan,
    weights,
)
from ltserve.kernels.triton.attention_backward import tree_attention_backward as tree_attention_backward
from ltserve.kernels.triton.collective import lt_all_reduce
from ltserve.kernels.triton.fusion import fuse as fuse
from ltserve.kernels.triton.launch import INTERPRETED
from ltserve.kernels.triton.linear_backward import linear_backward as linear_backward
from ltserve.kernels.triton.linear_backward import linear_backward_fp8 as linear_backward_fp8
from ltserve.kernels.triton.lora_backward import lora_backward as lora_backward
from ltserve.spec.errors import LtserveError
from ltserve.spec.target import FEW_TOKENS

TRITON_VERSION: str = triton.__version__


def _op(function: Callable[..., Any], *mutated: str) -> Callable[..., Any]:
    name = f"ltserve_gpu::{function.__name__}"
    op: Any
    if INTERPRETED:
        op = torch.library.custom_op(name, function, mutates_args=mutated)
        op.register_fake(function)
    else:
        op = torch.library.triton_op(name, function, mutates_args=mutated)
    return lambda first, *arguments: (op if aoti.is_traced(first) else function)(first, *arguments)


lt_embed, lt_rope = _op(weights.embed), _op(rope.rope)
sample, log_softmax = _op(logits.sample), _op(logits.log_softmax)
_add_norm, _gated_act, lt_gated_norm = _op(norms.add_norm), _op(activation.gated_act), _op(norms.gated_norm)
_quantize, _matmul, _sum_pieces = _op(operands.quantize), _op(linear.matmul), _op(operands.sum_pieces)
_write_kv, _query_tiles = _op(kv_cache.write_kv, "pages"), _op(attention.query_tiles)
_attention, lt_conv, lt_scan = _op(attention.attention), _op(conv.conv, "pages"), _op(scan.scan, "pages")
_route, _expert_linear, lt_combine = _op(routing.route), _op(experts.expert_linear), _op(routing.combine)

# No graph calls the backward ops, so they are plain functions.
add_norm_backward, gated_act_backward = norms.add_norm_backward, activation.gated_act_backward
rope_backward, label_gradients = rope.rope_backward, logits.label_gradients
expert_linear_backward, expert_lora_backward = experts.expert_linear_backward, expert_lora.expert_lora_backward
conv_backward, scan_backward = conv.conv_backward, scan.scan_backward


def lt_add_norm(*arguments: Any) -> tuple[Tensor, Tensor]:
    normed, total, _, _ = _add_norm(*arguments, None, True)
    return normed, total


def lt_gated_act(*arguments: Any) -> Any:
    return _gated_act(*arguments, torch.float32)


def lt_linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, format: str, outputs: int,
    slots: Tensor | None, factors: Tensor | None, entries: Tensor | None, first: int, parts: int,
    thinned: Tensor | None,
) -> Any:  # fmt: skip
    """`thinned` is LoRA's input if that differs from `x`, as it does with dropout."""
    operand, scales = _round(x, format, x.shape[1])
    lora_input = None if slots is None else thinned if thinned is not None else operand if scales is None else x
    if (weight := layout.matrix(format, outputs, x.shape[1])).ORDER:
        operand = operand.index_select(1, layout.order_of(packed, weight))
    few, adapters = aoti.at_most(x.shape[0], FEW_TOKENS), (lora_input, slots, factors, entries, first, parts)
    out = _matmul(operand, scales, packed, bias, format, outputs, few, *adapters, None, 0.0, 0.0, torch.float32)
    return out if out.ndim == 2 else _sum_pieces(out, torch.float32)


def _round(x: Tensor, format: str, inputs: int) -> tuple[Tensor, Tensor | None]:
    """Returns a matmul's operand, and if it is scaled, the scale of each `inputs` of its values."""
    if (kind := operands.operand_kind(format)) not in operands.SCALED:
        return x.to(operands.operand_dtype(kind)), None
    operand, scales = _quantize(x if x.shape[1] == inputs else x.view(-1, inputs), kind)
    return operand, scales


def round_once(x: Tensor, format: str | None) -> Tensor:
    is_scaled = format is not None and operands.operand_kind(format) in operands.SCALED
    return x.bfloat16() if config.target.precision(config.precision) == "bf16" and not is_scaled else x


def lt_route(
    logits: Tensor, top_k: int, normalize: int, bias: Tensor | None, groups: int, top_groups: int, scale: float,
    layer: int,
) -> Any:  # fmt: skip
    """Ignores `layer`, since only the CPU op counts expert load."""
    experts = logits.shape[1]
    can_group = groups == 1 or (bias is not None and 0 < 2 * groups <= experts and experts % groups == 0)
    if not (can_group and 0 < top_groups <= groups and 0 < top_k <= experts // groups * top_groups):
        raise LtserveError(f"a token cannot choose {top_k} of {experts} experts from {top_groups} of {groups} groups")
    return _route(logits, top_k, bool(normalize), bias, groups, top_groups, scale)


def lt_expert_linear(
    x: Tensor, chosen: Tensor, packed: Tensor, format: str, outputs: int, inputs: int, first: int, count: int,
    slots: Tensor | None, *adapters: Any,
) -> Any:  # fmt: skip
    (operand, scales), few = _round(x, format, inputs), aoti.at_most(x.shape[0], FEW_TOKENS)
    stack, lora_input = (packed, format, outputs, inputs, first, count), operand if scales is None else x
    return _expert_linear(operand, scales, chosen, *stack, few, None if slots is None else lora_input, slots, *adapters)


def lt_attention(
    qkv: Tensor, pages: Tensor, positions: Tensor, rows: Tensor, tables: Tensor,
    heads: int, kv_heads: int, window: int, scale: float, softcap: float, latent: int, sinks: Tensor | None,
    causal: int, reach: Tensor | None,
) -> Any:  # fmt: skip
    if not causal or reach is not None:
        raise LtserveError("a GPU runs only causal attention, and the model's is not causal; use --device cpu")
    paging, dim = (pages, positions, rows, tables), qkv.shape[1] // (heads + (2 - latent) * kv_heads)
    queries = _write_kv(qkv, *paging, heads, kv_heads, dim, None, None, None, None, 0.0, 1.0)
    firsts = None if aoti.at_most(qkv.shape[0], FEW_TOKENS) else _query_tiles(positions, rows, heads // kv_heads)
    return _attention(queries, *paging, firsts, heads, window, scale, softcap, sinks, torch.float32)


def lt_reduce_add_norm(x: Tensor, tag: int, *norm: Any) -> Any:
    return lt_add_norm(lt_all_reduce(x, tag), *norm)
