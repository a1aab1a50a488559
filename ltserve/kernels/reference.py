"""What each op computes, in plain PyTorch on plain tensors. The kernels are tested against these."""

import torch
from torch import Tensor
from torch.nn import functional

from ltserve.kernels.ops import Heads, Routing
from ltserve.kernels.recurrent import ScanInputs, ScanWeights
from ltserve.spec.step import LONG_ROPE


def embed(ids: Tensor, table: Tensor) -> Tensor:
    return table[ids].float()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight.to(x.dtype), bias)


def lora(x: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """What an adapter adds to one projection."""
    return scale * functional.linear(functional.linear(x, a), b)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    def best_first(scores: Tensor) -> Tensor:
        return scores.argsort(dim=-1, descending=True, stable=True)

    scores, ranked = logits.softmax(1), logits
    if routing.bias is not None:
        scores = logits.sigmoid()
        ranked = (scores + routing.bias).unflatten(1, (routing.groups, -1))
        if routing.groups > 1:
            places = best_first(ranked.topk(2).values.sum(2)).argsort()
            ranked = ranked.masked_fill((places >= routing.top_groups)[:, :, None], -torch.inf)
    chosen = best_first(ranked.flatten(1))[:, : routing.k]
    weights = scores.gather(1, chosen)
    return routing.scale * (weights / weights.sum(1, keepdim=True) if routing.normalize else weights), chosen.int()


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


def gated_act(gate_up: Tensor, kind: str = "swiglu", alpha: float = 1, limit: float = 0) -> Tensor:
    if kind == "gelu":
        return functional.gelu(gate_up, approximate="tanh")
    if kind == "softcap":
        return limit * (gate_up / limit).tanh()
    if kind in ("sigmoid", "relu2"):
        return gate_up.sigmoid() if kind == "sigmoid" else gate_up.relu().square()
    gate, up = gate_up.chunk(2, dim=-1)
    if kind == "clamped_swiglu":
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    return (gated_act(gate, "gelu") if kind == "geglu" else gate * (alpha * gate).sigmoid()) * up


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
    scale: float = 1,
) -> Tensor:
    """Normalizes each query and key head if there are norms, and rotates the two halves of its leading dimensions.

    `frequencies` is `[sets, pairs]`. A position with LONG_ROPE added uses the second set.
    """
    q, k, v = qkv.unflatten(1, (-1, dim)).tensor_split([heads, heads + key_heads], dim=1)
    angles = ((positions % LONG_ROPE).float()[:, None] * frequencies[positions // LONG_ROPE]).to(qkv.dtype)[:, None]
    pairs, cos, sin = frequencies.shape[1], scale * angles.cos(), scale * angles.sin()

    def rotate(x: Tensor, norm: Tensor | None) -> Tensor:
        x = x if norm is None else functional.rms_norm(x, norm.shape, norm, eps)
        a, b, rest = x.tensor_split([pairs, 2 * pairs], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

    return torch.cat([rotate(q, query_norm), rotate(k, key_norm), v], dim=1).flatten(1)


def attention(
    qkv: Tensor, heads: Heads, sinks: Tensor | None = None, kv_dtype: str = "auto", *, causal: bool = True
) -> Tensor:
    """Attention over one whole sequence, with keys and values rounded as the cache rounds them."""
    q, k, v = (x.transpose(0, 1) for x in split_as_cached(qkv, heads, kv_dtype))
    k, v = (x.repeat_interleave(heads.queries // heads.kv, 0) for x in (k, v))
    scores = q @ k.mT * (heads.scale or q.shape[2] ** -0.5)
    if heads.softcap:
        scores = gated_act(scores, "softcap", limit=heads.softcap)
    if causal:
        visible = torch.ones_like(scores[0], dtype=torch.bool).tril().triu(1 - (heads.window or len(qkv)))
        scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(qkv), 1)], dim=2)
    return (scores.softmax(2)[:, :, : len(qkv)] @ v).transpose(0, 1).flatten(1)


def split_as_cached(qkv: Tensor, heads: Heads, kv_dtype: str) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the queries, keys and values by head. Gradients pass straight through the KV cache's rounding."""
    count = heads.queries + (1 if heads.latent else 2) * heads.kv
    q, kv = qkv.unflatten(1, (count, -1)).tensor_split([heads.queries], dim=1)
    kv = as_cached(kv.detach().float(), kv_dtype).to(q.dtype) + (kv - kv.detach())
    return q, kv[:, : heads.kv], kv[:, -heads.kv :]


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
    """A causal depthwise convolution over one whole sequence."""
    y = functional.conv1d(functional.pad(x.T, (weight.shape[2] - 1, 0)), weight, bias, groups=len(weight)).T
    return functional.silu(y) if silu else y


def scan(inputs: ScanInputs, weights: ScanWeights) -> Tensor:
    """Gated DeltaNet's recurrence over one whole sequence if the inputs have betas, and otherwise Mamba 2's."""
    heads = len(weights.log_rate)
    q, k = (x.unflatten(1, (weights.groups, -1)).repeat_interleave(heads // weights.groups, 1) for x in inputs[:2])
    v = inputs.values.unflatten(1, (heads, -1))
    step = functional.softplus(inputs.steps + weights.step_bias).clamp(weights.min_step, weights.max_step)
    if inputs.betas is not None:
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q = q / q.shape[2] ** 0.5
    state, outputs = v.new_zeros(heads, k.shape[2], v.shape[2]), []
    for t in range(len(v)):
        state = state * (-weights.log_rate.exp() * step[t]).exp()[:, None, None]
        if inputs.betas is None:
            written = step[t, :, None] * v[t]
        else:
            written = inputs.betas[t, :, None].sigmoid() * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t, :, :, None] * written[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state))
    return (torch.stack(outputs) + (0 if weights.skip is None else weights.skip[:, None] * v)).flatten(1)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, *, gate_first: bool) -> Tensor:
    before, after = (functional.silu(gate), 1) if gate_first else (1, functional.silu(gate))
    normed = functional.rms_norm((x * before).unflatten(1, (-1, group)), [group], eps=eps)
    return (normed * weight.view(-1, group)).flatten(1) * after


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


def gumbel_noise(key: int, vocab: int) -> Tensor:
    """What `sample` adds to the log of `token_probabilities` before it takes the largest."""

    def mix(x: Tensor) -> Tensor:
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
            x = (x ^ x >> shift) * factor % 2**32
        return x ^ x >> 16

    uniform = (mix(mix((torch.arange(vocab) + key) % 2**32) ^ key >> 32).double() + 0.5) / 2**32
    return -(-(-uniform).log1p()).log()


def as_cached(x: Tensor, kv_dtype: str) -> Tensor:
    """Rounds keys or values as the KV cache does."""
    if kv_dtype != "fp8":
        return x.half()
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scale).to(torch.float8_e4m3fn).double() * scale
