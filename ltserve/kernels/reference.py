"""What each op computes, in plain PyTorch on plain tensors. The kernels are tested against these."""

import torch
from torch import Tensor
from torch.nn import functional


def embed(ids: Tensor, table: Tensor) -> Tensor:
    return table[ids].float()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight.to(x.dtype), bias)


def lora(x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """What an adapter adds to one projection."""
    return scale * functional.linear(functional.linear(x, a), b)


def route(logits: Tensor, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :k]
    weights = logits.gather(1, chosen).softmax(1) if normalize else logits.softmax(1).gather(1, chosen)
    return weights, chosen.int()


def balancing_loss(logits: Tensor, chosen: Tensor) -> Tensor:
    """The Switch Transformer's load-balancing loss for one layer. With an even load it equals top-k."""
    load = functional.one_hot(chosen.long(), logits.shape[1]).sum(1).to(logits.dtype).mean(0)
    return logits.shape[1] * (load * logits.softmax(1).mean(0)).sum()


def expert_linear(x: Tensor, chosen: Tensor, matrices: Tensor) -> Tensor:
    """`matrices` is `[experts, outputs, inputs]`."""
    rows = x.view(len(x), -1, matrices.shape[2], 1)
    return (matrices.to(x.dtype)[chosen.long()] @ rows).flatten(1)


def combine(y: Tensor, weights: Tensor) -> Tensor:
    return (y.view(*weights.shape, -1) * weights[:, :, None]).sum(1)


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    if bias is None:
        return functional.rms_norm(total, weight.shape, weight, eps), total
    return functional.layer_norm(total, weight.shape, weight, bias, eps), total


def gated_act(gate_up: Tensor, kind: str = "swiglu") -> Tensor:
    if kind == "gelu":
        return functional.gelu(gate_up, approximate="tanh")
    gate, up = gate_up.chunk(2, dim=-1)
    return (functional.silu(gate) if kind == "swiglu" else gated_act(gate, "gelu")) * up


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
    """Normalizes each query and key head if there are norms, and rotates its two halves against each other."""
    q, k, v = _split(qkv, heads, kv_heads)
    angles = (positions.float()[:, None, None] * frequencies.float()).to(qkv.dtype)

    def rotate(x: Tensor, norm: Tensor | None) -> Tensor:
        a, b = (x if norm is None else functional.rms_norm(x, norm.shape, norm, eps)).chunk(2, dim=-1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=-1)

    return torch.cat([rotate(q, query_norm), rotate(k, key_norm), v], dim=1).flatten(1)


def attention(
    qkv: Tensor,
    heads: int,
    kv_heads: int,
    kv_dtype: str = "auto",
    *,
    causal: bool = True,
    window: int = 0,
    scale: float = 0,
) -> Tensor:
    """Attention over one whole sequence, with keys and values rounded as the cache rounds them.

    Gradients pass straight through that rounding.
    """
    q, k, v = (x.transpose(0, 1) for x in _split(qkv, heads, kv_heads))
    k, v = (as_cached(x.detach().float(), kv_dtype).to(q.dtype) + (x - x.detach()) for x in (k, v))
    mask = torch.ones(len(qkv), len(qkv), dtype=torch.bool, device=qkv.device).tril().triu(1 - (window or len(qkv)))
    out = functional.scaled_dot_product_attention(
        q, k, v, mask if causal else None, scale=scale or None, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1)


def token_probabilities(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The distribution that `sample` draws from, for one row. Tokens that tie are kept or dropped together."""
    weights = ((logits - logits.max()) / temperature).exp()
    if top_k:
        weights = weights * (weights >= weights.topk(min(top_k, len(weights))).values[-1])
    if top_p < 1:
        ranked = weights.sort(descending=True).values
        weights = weights * (weights >= ranked[ranked.cumsum(0) >= top_p * ranked.sum()][0])
    weights = weights * (weights >= min_p)
    return weights / weights.sum()


def as_cached(x: Tensor, kv_dtype: str) -> Tensor:
    """Rounds keys or values as the KV cache does."""
    if kv_dtype != "fp8":
        return x.half()
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scale).to(torch.float8_e4m3fn).double() * scale


def _split(qkv: Tensor, heads: int, kv_heads: int) -> tuple[Tensor, ...]:
    return tuple(qkv.unflatten(1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], dim=1))
