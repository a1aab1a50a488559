"""The one layer in which tokens meet."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ltserve.kernels import ops
from ltserve.layers.dense import Linear
from ltserve.layers.weight import Weight, data
from ltserve.spec.errors import LtserveError


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens stand. A block may read `positions`; the rest is for `Attention`."""

    positions: Tensor  # [tokens]
    rows: Tensor  # [tokens]: each token's row of `tables`
    tables: Tensor  # [sequences, blocks]
    pages: dict["Attention", Tensor]  # of the layers that have yet to run


def rotary_frequencies(head_dim: int, theta: float) -> Tensor:
    """Radians a position, for each pair of a head's dimensions."""
    frequencies: Tensor = 1.0 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    return frequencies


class Attention(nn.Module):
    """Causal attention with grouped queries and rotary positions, from `q_proj`, `k_proj`, `v_proj` and `o_proj`
    under `name`. With `qk_norm_eps`, each query and key head first goes through `q_norm` or `k_norm`.
    """

    frequencies: Tensor

    def __init__(
        self,
        name: str,
        width: int,
        *,
        heads: int,
        kv_heads: int,
        frequencies: Tensor,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,
    ) -> None:
        super().__init__()
        if heads % kv_heads:
            raise LtserveError(f"{name} has {heads} query heads, which {kv_heads} KV heads cannot share evenly")
        dim = 2 * len(frequencies)
        self.heads, self.kv_heads, self.eps = heads, kv_heads, qk_norm_eps or 0.0
        self.head_dim, self.kv_dtype = dim, "auto"
        self.register_buffer("frequencies", frequencies.float().contiguous())
        sizes = {f"{name}.q_proj": heads * dim, f"{name}.k_proj": kv_heads * dim, f"{name}.v_proj": kv_heads * dim}
        self.qkv = Linear(width, sizes, bias=qkv_bias)
        self.query_norm = None if qk_norm_eps is None else Weight.vector({f"{name}.q_norm": dim}, "weight")
        self.key_norm = None if qk_norm_eps is None else Weight.vector({f"{name}.k_norm": dim}, "weight")
        self.out = Linear(heads * dim, {f"{name}.o_proj": width}, bias=out_bias)

    @property
    def page(self) -> tuple[torch.dtype, tuple[int, ...]]:
        return ops.page(self.kv_heads, self.head_dim, self.kv_dtype)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if (pages := batch.pages.pop(self, None)) is None:
            raise LtserveError("an Attention layer runs twice and would overwrite its own cache; make one for each use")
        norms = data(self.query_norm), data(self.key_norm)
        qkv = ops.rope(self.qkv(x), batch.positions, self.frequencies, *norms, self.heads, self.kv_heads, self.eps)
        mixed = ops.attention(qkv, pages, batch.positions, batch.rows, batch.tables, self.heads, self.kv_heads)
        out: Tensor = self.out(mixed)
        return out
