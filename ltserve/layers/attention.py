"""Attention, the only layer that mixes information between tokens."""

from typing import Protocol

import torch
from torch import Tensor, nn

from ltserve.kernels import ops
from ltserve.layers.dense import Linear
from ltserve.layers.weight import Weight, data
from ltserve.parallel import partition
from ltserve.spec.errors import LtserveError
from ltserve.spec.state import StateSpec


class AttentionBackend(Protocol):
    """The part of `Batch` that `Attention` uses."""

    positions: Tensor

    def attend(self, layer: "Attention", qkv: Tensor) -> Tensor: ...


def rotary_frequencies(head_dim: int, theta: float) -> Tensor:
    """Returns RoPE's inverse frequencies: radians per position, for each pair of a head's dimensions."""
    frequencies: Tensor = 1.0 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    return frequencies


class Attention(nn.Module):
    """Causal grouped-query attention with RoPE, from `q_proj`, `k_proj`, `v_proj` and `o_proj` under `name`.

    With `qk_norm_eps`, each query and key head first goes through `q_norm` or `k_norm`. Without `frequencies` there is
    no RoPE, and the head size is `width / heads`. With a sliding `window`, a token sees only that many positions,
    including its own. `scale` multiplies the scores, and defaults to 1 / sqrt(head size).
    """

    frequencies: Tensor | None

    def __init__(
        self,
        name: str,
        width: int,
        *,
        heads: int,
        kv_heads: int,
        frequencies: Tensor | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,
        window: int | None = None,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        if heads % kv_heads:
            raise LtserveError(f"{name} has {heads} query heads, which {kv_heads} KV heads cannot share evenly")
        if frequencies is None and (width % heads or qk_norm_eps is not None):
            raise LtserveError(f"{name} has no frequencies, so it needs heads that divide its width, and no QK norm")
        if any(value is not None and not value > 0 for value in (window, scale)):
            raise LtserveError(f"{name} has the window {window} and the scale {scale}; each must be above 0, or None")
        self.window, self.scale = window or 0, float(scale or 0)
        dim = width // heads if frequencies is None else 2 * len(frequencies)
        self.heads, self.kv_heads, self.eps = heads, kv_heads, qk_norm_eps or 0.0
        self.head_dim, self.kv_dtype, self.causal = dim, "auto", True
        self.cache_group = 0  # the model assigns it
        self.macs = heads * dim  # multiply-accumulates for one query and one key
        self.register_buffer("frequencies", None if frequencies is None else frequencies.float().contiguous())
        sizes = {f"{name}.q_proj": heads * dim, f"{name}.k_proj": kv_heads * dim, f"{name}.v_proj": kv_heads * dim}
        self.qkv = Linear(width, sizes, bias=qkv_bias)
        self.query_norm = None if qk_norm_eps is None else Weight.vector({f"{name}.q_norm": dim}, "weight")
        self.key_norm = None if qk_norm_eps is None else Weight.vector({f"{name}.k_norm": dim}, "weight")
        self.out = Linear(heads * dim, {f"{name}.o_proj": width}, bias=out_bias)

    @property
    def head_config(self) -> ops.Heads:
        return ops.Heads(self.heads, self.kv_heads, self.window, self.scale)

    @property
    def page(self) -> tuple[torch.dtype, tuple[int, ...]]:
        return ops.page(self.kv_heads, self.head_dim, self.kv_dtype)

    @property
    def state(self) -> StateSpec:
        dtype, shape = self.page
        return StateSpec(str(dtype).removeprefix("torch."), shape, self.window)

    def forward(self, x: Tensor, batch: AttentionBackend) -> Tensor:
        qkv, norms = self.qkv(x), (data(self.query_norm), data(self.key_norm))
        if self.frequencies is not None:
            qkv = ops.rope(qkv, batch.positions, self.frequencies, *norms, self.heads, self.kv_heads, self.eps)
        out: Tensor = self.out(batch.attend(self, qkv))
        return out

    def keep_shard(self, tp_rank: int, tp_size: int, tag: int) -> None:
        heads = partition.of_heads(self.heads, self.kv_heads, tp_rank, tp_size)
        queries, kv = (range(span.start * self.head_dim, span.stop * self.head_dim) for span in heads)
        self.heads, self.kv_heads = map(len, heads)
        self.macs //= tp_size
        self.qkv.keep_outputs([queries, kv, kv], tp_size)
        self.out.keep_inputs(queries, tp_size, tag)
