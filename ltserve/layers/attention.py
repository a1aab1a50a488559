"""Attention, which mixes information between tokens through the KV cache."""

from typing import Protocol

import torch
from torch import Tensor, nn

from ltserve.kernels import ops
from ltserve.layers.dense import Linear
from ltserve.layers.images import ImageInputs
from ltserve.layers.rope import Rope
from ltserve.layers.weight import Weight, data, rows_of
from ltserve.parallel import partition
from ltserve.spec.errors import LtserveError
from ltserve.spec.state import StateSpec


class AttentionBackend(Protocol):
    """The part of `Batch` that attention layers use."""

    positions: Tensor
    rope_positions: Tensor
    images: ImageInputs | None

    def attend(self, layer: "PagedAttention", qkv: Tensor) -> Tensor: ...


class PagedAttention(nn.Module):
    """What every attention layer has: heads, RoPE, and pages in the KV cache. Subclasses add the projections."""

    frequencies: Tensor | None
    axis_frequencies: Tensor | None  # [3, pairs], for multi-axis RoPE

    def __init__(self, head_config: ops.Heads, head_dim: int, rope: Rope | None) -> None:
        super().__init__()
        self.head_config, self.head_dim, self.kv_dtype, self.causal = head_config, head_dim, "auto", True
        self.cache_group = 0  # the model assigns it
        self.shared_cache: str | None = None  # layers that give the same name here hold the same keys and values
        self.macs = head_config.queries * head_dim  # multiply-accumulates for one query and one key
        self.register_buffer("frequencies", rope.frequencies.float().contiguous() if rope else None)
        self.register_buffer("axis_frequencies", None)
        self.sees_whole_images = False  # whether an image's token also sees the later ones of that image
        self.rope_scale, self.long_rope_after = (float(rope.scale), rope.long_after) if rope else (1.0, 0)
        self.eps = 0.0  # of the two norms below
        self.query_norm: Weight | None = None
        self.key_norm: Weight | None = None
        self.sinks: Weight | None = None

    @property
    def page(self) -> tuple[torch.dtype, tuple[int, ...]]:
        return ops.page(self.head_config.kv, self.head_dim, self.kv_dtype, self.head_config.latent)

    @property
    def state(self) -> StateSpec:
        dtype, shape = self.page
        return StateSpec(str(dtype).removeprefix("torch."), shape, self.head_config.window)

    def add_qk_norms(self, query_name: str, key_name: str, eps: float) -> None:
        norms = (
            Weight.vector({name: self.head_dim}, "weight", shared_by_heads=True) for name in (query_name, key_name)
        )
        (self.query_norm, self.key_norm), self.eps = norms, eps

    def rotate(self, qkv: Tensor, batch: AttentionBackend) -> Tensor:
        """Applies the norms and RoPE to the query heads, and to the key heads if `qkv` has any."""
        if self.frequencies is None:
            return qkv
        heads, dim, sets = self.head_config, self.head_dim, self.frequencies.view(-1, self.frequencies.shape[-1])
        positions = batch.rope_positions if self.long_rope_after else batch.positions
        if self.axis_frequencies is not None and batch.images:
            positions, sets = batch.images.rope_positions, self.axis_frequencies
        key_heads = heads.kv if qkv.shape[1] > heads.queries * dim else 0
        norms = data(self.query_norm), data(self.key_norm)
        return ops.rope(qkv, positions, sets, *norms, heads.queries, key_heads, dim, self.eps, self.rope_scale)

    def reach(self, batch: AttentionBackend) -> Tensor | None:
        """The last position that each token sees, if that may be after its own."""
        return batch.images.reach if self.sees_whole_images and batch.images else None

    def with_heads(self, queries: range, kv: range) -> "PagedAttention":
        """A layer that attends as this one does, with only some of its heads."""
        part = PagedAttention(self.head_config._replace(queries=len(queries), kv=len(kv)), self.head_dim, None)
        part.kv_dtype, part.sinks = self.kv_dtype, rows_of(self.sinks, queries)
        return part

    def keep_heads(self, tp_rank: int, tp_size: int) -> tuple[range, range]:
        """Keeps a tensor-parallel rank's heads. Returns the indices of its query heads and of its KV heads."""
        queries, kv = partition.of_heads(self.head_config.queries, self.head_config.kv, tp_rank, tp_size)
        self.head_config = self.head_config._replace(queries=len(queries), kv=len(kv))
        self.macs //= tp_size
        if self.sinks:
            self.sinks.keep("rows", [queries])
        return queries, kv


class Attention(PagedAttention):
    """Causal grouped-query attention with RoPE, from `q_proj`, `k_proj`, `v_proj` and `o_proj` under `name`.

    With `qk_norm_eps`, each query and key head first goes through `q_norm` or `k_norm`. Without `frequencies` there is
    no RoPE. `head_dim` defaults to the dimensions that RoPE rotates, or else to `width / heads`. With a sliding
    `window`, a token sees only that many positions, including its own. `scale` multiplies the scores, and defaults to
    1 / sqrt(head size); `softcap` then bounds them with a tanh. With `sinks`, each head's softmax has one more score,
    which is learnt and has no value.
    """

    def __init__(
        self,
        name: str,
        width: int,
        *,
        heads: int,
        kv_heads: int,
        frequencies: Tensor | Rope | None = None,
        head_dim: int | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: bool = False,
    ) -> None:
        rope = Rope(frequencies) if isinstance(frequencies, Tensor) else frequencies
        if heads % kv_heads:
            raise LtserveError(f"{name} has {heads} query heads, which {kv_heads} KV heads cannot share evenly")
        if not rope and ((width % heads and not head_dim) or qk_norm_eps is not None):
            raise LtserveError(f"{name} has no frequencies, so it needs heads that divide its width, and no QK norm")
        for setting, value in ("window", window), ("scale", scale), ("softcap", softcap):
            if value is not None and not value > 0:
                raise LtserveError(f"{name} has the {setting} {value}; it must be above 0, or None")
        dim = head_dim or (2 * rope.frequencies.shape[-1] if rope else width // heads)
        super().__init__(ops.Heads(heads, kv_heads, window or 0, float(scale or 0), float(softcap or 0)), dim, rope)
        sizes = {f"{name}.q_proj": heads * dim, f"{name}.k_proj": kv_heads * dim, f"{name}.v_proj": kv_heads * dim}
        self.qkv = Linear(width, sizes, bias=qkv_bias)
        if qk_norm_eps is not None:
            self.add_qk_norms(f"{name}.q_norm", f"{name}.k_norm", qk_norm_eps)
        self.sinks = Weight.vector({name: heads}, "sinks") if sinks else None
        self.out = Linear(heads * dim, {f"{name}.o_proj": width}, bias=out_bias)

    def forward(self, x: Tensor, batch: AttentionBackend) -> Tensor:
        out: Tensor = self.out(batch.attend(self, self.project(x, batch)))
        return out

    def project(self, x: Tensor, batch: AttentionBackend) -> Tensor:
        """Returns each token's queries, keys and values, ready to attend with."""
        return self.rotate(self.qkv(x), batch)

    def keep_shard(self, tp_rank: int, tp_size: int, tag: int) -> None:
        queries, kv = (columns_of(heads, self.head_dim) for heads in self.keep_heads(tp_rank, tp_size))
        self.qkv.keep_outputs([queries, kv, kv][: len(self.qkv.weight.spec.parts)], tp_size)
        self.out.keep_inputs(queries, tp_size, tag)


def columns_of(heads: range, dim: int) -> range:
    return range(heads.start * dim, heads.stop * dim)
