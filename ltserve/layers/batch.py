"""The batch of one forward pass, which supplies the operations that differ between serving and training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ltserve.kernels import ops, recurrent
from ltserve.kernels.recurrent import ScanInputs, StateSlots
from ltserve.layers.attention import PagedAttention
from ltserve.layers.dense import Embedding, Linear
from ltserve.layers.experts import ExpertLinear, Experts
from ltserve.layers.images import ImageInputs
from ltserve.layers.recurrent import RecurrentLayer, Scan, ShortConv
from ltserve.layers.weight import data
from ltserve.spec.errors import LtserveError


class Batch(ABC):
    """Runs the layers' matmuls and token mixing. A block may read `positions`, and hands the batch on to its mixer."""

    positions: Tensor  # [tokens]
    rope_positions: Tensor  # the same, with LONG_ROPE added in the sequences that LongRoPE counts as long
    images: ImageInputs | None = None

    @abstractmethod
    def matmul(self, layer: Linear, x: Tensor) -> Tensor: ...

    @abstractmethod
    def expert_matmul(self, layer: ExpertLinear, x: Tensor, chosen: Tensor) -> Tensor: ...

    @abstractmethod
    def attend(self, layer: PagedAttention, qkv: Tensor) -> Tensor: ...

    @abstractmethod
    def convolve(self, layer: ShortConv, x: Tensor) -> Tensor: ...

    @abstractmethod
    def scan(self, layer: Scan, inputs: ScanInputs) -> Tensor: ...

    def parallel_matmul(self, layer: Linear, x: Tensor) -> Tensor:
        """Runs `matmul` along with the collectives that a tensor-parallel layer needs."""
        return layer.with_collectives(x, partial(self.matmul, layer))

    def run_experts(self, layer: Experts, x: Tensor, chosen: Tensor) -> Tensor:
        return layer.run(x, chosen)

    def look_up(self, layer: Embedding, ids: Tensor) -> Tensor:
        return layer.rows(ids)

    def sum_over_ranks(self, x: Tensor, tag: int) -> Tensor:
        """Sums `x` over the tensor-parallel ranks of a pipeline stage."""
        return ops.all_reduce(x, tag)

    def aux_loss_weight(self, router: Linear) -> float:
        """Returns the weight of the router's load-balancing loss."""
        return 0


@dataclass
class PagedBatch(Batch):
    """An inference batch, whose keys and values are in a paged KV cache."""

    positions: Tensor
    rope_positions: Tensor
    rows: Tensor  # [tokens]: each token's row of `tables`
    tables: Sequence[Tensor]  # for each cache group, [sequences, blocks]
    pages: dict[PagedAttention, Tensor]  # the KV cache of each layer that has yet to run
    slots: dict[RecurrentLayer, StateSlots]  # likewise, for the recurrent layers
    adapters: ops.Adapters | None = None
    images: ImageInputs | None = None

    def matmul(self, layer: Linear, x: Tensor) -> Tensor:
        return layer.matmul(x, self.adapters)

    def expert_matmul(self, layer: ExpertLinear, x: Tensor, chosen: Tensor) -> Tensor:
        return layer.matmul(x, chosen, self.adapters)

    def attend(self, layer: PagedAttention, qkv: Tensor) -> Tensor:
        if (pages := self.pages.pop(layer, None)) is None:
            raise LtserveError("an Attention layer runs twice and would overwrite its own cache; make one for each use")
        paging = pages, self.positions, self.rows, self.tables[layer.cache_group]
        return ops.attention(
            qkv, *paging, layer.head_config, data(layer.sinks), causal=layer.causal, reach=layer.reach(self)
        )

    def convolve(self, layer: ShortConv, x: Tensor) -> Tensor:
        return layer.run(x, self._take_slots(layer))

    def scan(self, layer: Scan, inputs: ScanInputs) -> Tensor:
        return recurrent.scan(inputs, layer.weights, self._take_slots(layer))

    def _take_slots(self, layer: RecurrentLayer) -> StateSlots:
        if (slots := self.slots.pop(layer, None)) is None:
            raise LtserveError("a recurrent layer runs twice and would overwrite its own state; make one for each use")
        return slots
