from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ltserve.kernels import ops
from ltserve.layers import Attention, Batch, Embedding, Linear
from ltserve.layers.batch import PagedBatch
from ltserve.layers.experts import ExpertLinear, Experts
from ltserve.models.checkpoint import Checkpoint
from ltserve.package.manifest import Projection
from ltserve.spec.errors import LtserveError
from ltserve.spec.state import CacheLayout, assign_groups

State = tuple[Tensor | None, ...]  # the output and the residual that pass between two blocks


class LanguageModel(nn.Module):
    """A decoder: `embed`, then each of `blocks`, then `norm` and `head`.

    A block is called as `x, residual = block(x, residual, batch)`. Its output is added to the residual stream by the
    next norm, in the same op; the first block's `residual` is None.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        embed: nn.Module,
        blocks: Iterable[nn.Module],
        norm: nn.Module,
        head: nn.Module,
        context_length: int,
    ) -> None:
        super().__init__()
        self.checkpoint, self.context_length = checkpoint, context_length
        self.embed, self.blocks, self.norm, self.head = embed, nn.ModuleList(blocks), norm, head
        self.first = self.last = True  # whether this is the first or last pipeline stage
        for number, layer in enumerate(expert_layers(self)):
            layer.number = number
        layers = attention_layers(self)
        # A window that is as long as the context saves no memory, so it is cached like full attention.
        groups, self.windows = assign_groups([each.window * (each.window < context_length) for each in layers])
        for attention, group in zip(layers, groups, strict=True):
            attention.cache_group = group
        self._list_projections()

    def forward(
        self,
        inputs: Tensor,
        positions: Tensor,
        rows: Tensor,
        tables: list[Tensor],
        slots: Tensor,
        factors: Tensor,
        entries: Tensor,
        *pages: Tensor,
    ) -> Tensor:
        """Returns the hidden states. The head is a separate graph, since few tokens need logits."""
        by_layer = dict(zip(attention_layers(self), pages, strict=True))
        batch = PagedBatch(positions, rows, tables, by_layer, ops.Adapters(slots, factors, entries))
        with self.using_batch(batch):
            state = self.stage_input(inputs)
            for block in self.blocks:
                state = block(*state, batch)
            return self.stage_output(state)

    @property
    def cache_layout(self) -> CacheLayout:
        layers = attention_layers(self)
        return CacheLayout([layer.state for layer in layers], [layer.cache_group for layer in layers])

    def stage_input(self, inputs: Tensor) -> State:
        """Returns the first block's inputs, from token ids or from the previous pipeline stage's output."""
        return (self.embed(inputs), None) if self.first else inputs.chunk(2, dim=1)

    def stage_output(self, state: State) -> Tensor:
        x, residual = state
        if self.last:
            hidden: Tensor = self.norm(x, residual)[0]
            return hidden.contiguous()
        if x is None or residual is None or x.shape[1:] != residual.shape[1:] or x.ndim != 2:
            raise LtserveError("--pp needs blocks that return an output and a residual, both [tokens, width]")
        return torch.cat([x, residual], dim=1)

    def keep_blocks(self, span: range) -> None:
        self.first, self.last = span.start == 0, span.stop == len(self.blocks)
        self.blocks = self.blocks[span.start : span.stop]
        if not self.first:
            self.embed = nn.Identity()
        if not self.last:
            self.norm, self.head = nn.Identity(), nn.Identity()
        self._list_projections()

    def _list_projections(self) -> None:
        self.projections: list[Projection] = []
        for layer in linear_layers(self.blocks):
            first = len(self.projections)
            self.projections += layer.lora_targets()
            layer.projections = range(first, len(self.projections))

    @contextmanager
    def using_batch(self, batch: Batch) -> Iterator[None]:
        """Attaches `batch` to every layer with a matrix, so that a model's own code need not pass adapters around."""
        layers = [module for module in self.modules() if isinstance(module, Linear | ExpertLinear | Embedding)]
        for layer in layers:
            layer.batch = batch
        try:
            yield
        finally:
            for layer in layers:
                layer.batch = None


class Encoder(LanguageModel):
    """A bidirectional model with no head. Every token sees its whole text, so a text must fit in one step."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        embed: Embedding,
        blocks: Iterable[nn.Module],
        norm: nn.Module,
        context_length: int,
    ) -> None:
        super().__init__(
            checkpoint, embed=embed, blocks=blocks, norm=norm, head=nn.Identity(), context_length=context_length
        )
        self.vocab_size = embed.vocab_size
        for layer in attention_layers(self):
            layer.causal = False


def linear_layers(model: nn.Module) -> list[Linear | ExpertLinear]:
    return [module for module in model.modules() if isinstance(module, Linear | ExpertLinear)]


def expert_layers(model: nn.Module) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]


def attention_layers(model: nn.Module) -> list[Attention]:
    """Returns the attention layers, in the order of their KV cache tensors."""
    return [module for module in model.modules() if isinstance(module, Attention)]
