"""The Triton kernels, with the same names and arguments as the CPU ops.

Export sees each as a custom op, which Inductor decomposes to compile its kernels into the graph's library. Training
calls the functions directly.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from ltserve.kernels import aoti
from ltserve.kernels.triton import (
    attention,
    conv,
    expert_lora,
    experts,
    linear,
    logits,
    lora,
    routing,
    rowwise,
    scan,
    weights,
)
from ltserve.kernels.triton.attention_backward import tree_attention_backward as tree_attention_backward
from ltserve.kernels.triton.collective import lt_all_reduce
from ltserve.kernels.triton.launch import INTERPRETED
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


lt_embed, lt_add_norm, lt_gated_act = _op(weights.embed), _op(rowwise.add_norm), _op(rowwise.gated_act)
lt_rope, sample, log_softmax = _op(rowwise.rope), _op(logits.sample), _op(logits.log_softmax)
_linear, _attention = _op(linear.linear), _op(attention.attention, "pages")
_route, _expert_linear, lt_combine = _op(routing.route), _op(experts.expert_linear), _op(routing.combine)
lt_conv, lt_scan, lt_gated_norm = _op(conv.conv, "pages"), _op(scan.scan, "pages"), _op(rowwise.gated_norm)

# No graph calls the backward ops, so they are plain functions.
add_norm_backward, gated_act_backward = rowwise.add_norm_backward, rowwise.gated_act_backward
rope_backward, label_gradients = rowwise.rope_backward, logits.label_gradients
linear_backward, expert_linear_backward = linear.linear_backward, experts.expert_linear_backward
lora_backward, expert_lora_backward = lora.lora_backward, expert_lora.expert_lora_backward
conv_backward, scan_backward = conv.conv_backward, scan.scan_backward


def lt_linear(x: Tensor, *arguments: Any) -> Any:
    return _linear(x, *arguments, aoti.at_most(x.shape[0], FEW_TOKENS))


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


def lt_expert_linear(x: Tensor, *arguments: Any) -> Any:
    return _expert_linear(x, *arguments, aoti.at_most(x.shape[0], FEW_TOKENS))


def lt_attention(
    qkv: Tensor, pages: Tensor, positions: Tensor, rows: Tensor, tables: Tensor,
    heads: int, kv_heads: int, window: int, scale: float, softcap: float, latent: int, sinks: Tensor | None,
    causal: int, reach: Tensor | None,
) -> Any:  # fmt: skip
    if not causal or reach is not None:
        raise LtserveError("a GPU runs only causal attention, and the model's is not causal; use --device cpu")
    settings, few = (heads, kv_heads, window, scale, softcap, latent, sinks), aoti.at_most(qkv.shape[0], FEW_TOKENS)
    return _attention(qkv.contiguous(), pages, positions, rows, tables, *settings, few)


def lt_reduce_add_norm(x: Tensor, tag: int, *norm: Any) -> Any:
    return lt_add_norm(lt_all_reduce(x, tag), *norm)
