"""How one step's tokens go through the layers that treat serving and training differently."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from ltserve.kernels import ops
from ltserve.spec.errors import LtserveError

if TYPE_CHECKING:
    from ltserve.layers.attention import Attention
    from ltserve.layers.dense import Embedding, Linear
    from ltserve.layers.experts import ExpertLinear


class Batch(ABC):
    """A block may read `positions`, and passes the rest on to `Attention`."""

    positions: Tensor  # [tokens]

    @abstractmethod
    def multiply(self, layer: "Linear", x: Tensor) -> Tensor: ...

    @abstractmethod
    def expert_matmul(self, layer: "ExpertLinear", x: Tensor, chosen: Tensor) -> Tensor: ...

    @abstractmethod
    def attend(self, layer: "Attention", qkv: Tensor) -> Tensor: ...

    def project(self, layer: "Linear", x: Tensor) -> Tensor:
        """`multiply`, and what the ranks that split the layer must exchange for it."""
        return layer.across_ranks(x, partial(self.multiply, layer))

    def look_up(self, layer: "Embedding", ids: Tensor) -> Tensor:
        return layer.rows(ids)

    def summed(self, x: Tensor, tag: int) -> Tensor:
        """Over the ranks of a stage."""
        return ops.all_reduce(x, tag)

    def balancing(self, router: "Linear") -> float:
        """The weight of its load-balancing loss."""
        return 0


@dataclass
class PagedBatch(Batch):
    positions: Tensor
    rows: Tensor  # [tokens]: each token's row of `tables`
    tables: Sequence[Tensor]  # for each cache group, [sequences, blocks]
    pages: dict["Attention", Tensor]  # of the layers that have yet to run
    adapters: ops.Adapters | None = None

    def multiply(self, layer: "Linear", x: Tensor) -> Tensor:
        return layer.product(x, self.adapters)

    def expert_matmul(self, layer: "ExpertLinear", x: Tensor, chosen: Tensor) -> Tensor:
        return layer.product(x, chosen, self.adapters)

    def attend(self, layer: "Attention", qkv: Tensor) -> Tensor:
        if (pages := self.pages.pop(layer, None)) is None:
            raise LtserveError("an Attention layer runs twice and would overwrite its own cache; make one for each use")
        table = self.tables[layer.cache_group]
        return ops.attention(qkv, pages, self.positions, self.rows, table, *layer.form, causal=layer.causal)
