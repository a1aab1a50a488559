from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ltserve.kernels import ops
from ltserve.kernels.recurrent import StateSlots
from ltserve.layers import Batch, Embedding, Linear
from ltserve.layers.attention import PagedAttention
from ltserve.layers.batch import PagedBatch
from ltserve.layers.experts import ExpertLinear, Experts
from ltserve.layers.images import ImageInputs
from ltserve.layers.recurrent import RecurrentLayer
from ltserve.models.checkpoint import Checkpoint
from ltserve.package.manifest import ModelKind, Projection, WeightPart
from ltserve.spec.errors import LtserveError
from ltserve.spec.images import TowerShape
from ltserve.spec.state import CacheLayout, assign_groups
from ltserve.spec.step import LONG_ROPE

State = tuple[Tensor | None, ...]  # what passes between two blocks: the output, the residual, and any extra tensors


class LanguageModel(nn.Module):
    """A decoder: `embed`, then each of `blocks`, then `norm` and `head`.

    A block is called as `x, residual = block(x, residual, batch)`. Its output is added to the residual stream by the
    next norm, in the same op; the first block's `residual` is None.

    Blocks may pass extra tensors along, as further arguments before `batch` and further results. Such a block lists
    the widths of those that it takes as `extra_widths`, and `embed` returns the first block's arguments as a tuple.
    """

    kind: ModelKind = "language"
    slot_blocks = 0  # the cache blocks that a sequence's recurrent state takes
    tower: TowerShape | None = None  # of the vision tower whose embeddings it takes
    image_filler: int | None = None  # the id that `embed` gets for an image's token, if not the prompt's own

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
        self.extra_widths: list[int] = []  # of the extra tensors that the previous pipeline stage sends
        self.long_rope_after = max((layer.long_rope_after for layer in attention_layers(self)), default=0)
        self.set_kv_dtype("auto")
        self._peft_prefixes = "", ""
        self._list_projections()

    def set_kv_dtype(self, kv_dtype: str) -> None:
        """Sets the KV cache's type, and lays the cache out for it. Call it on the whole model, before any sharding."""
        for attention in attention_layers(self):
            attention.kv_dtype = kv_dtype
        owners = _cache_owners(self)
        states = {owner: owner.state for owner in owners.values()}
        # A window that is as long as the context saves no memory, so it is cached like full attention.
        windows = [state.window * (state.window < self.context_length) for state in states.values()]
        groups, self.windows = assign_groups(windows, [state.page_bytes for state in states.values()])
        group_of = dict(zip(states, groups, strict=True))
        for attention, owner in owners.items():
            attention.cache_group = group_of[owner]
        self.slot_blocks = self.cache_layout.least_slot_blocks()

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
        """Returns the hidden states. The head is a separate graph, since few tokens need logits.

        `tables` has each cache group's block table. With a tower, the `ImageInputs` follow, and then with recurrent
        layers, `StateSlots`' blocks and saves.
        """
        by_owner = dict(zip(self.cache_layers, pages, strict=True))
        by_layer = {layer: by_owner[owner] for layer, owner in _cache_owners(self).items()}
        plain = positions % LONG_ROPE if self.long_rope_after else positions
        states = {
            layer: StateSlots(by_owner[layer], plain, rows, tables[-2], tables[-1], first_page)
            for layer, first_page in zip(by_owner, self.cache_layout.first_pages, strict=True)
            if isinstance(layer, RecurrentLayer)
        }
        images = ImageInputs(*tables[len(self.windows) :][:2]) if self.tower else None
        batch = PagedBatch(
            plain, positions, rows, tables, by_layer, states, ops.Adapters(slots, factors, entries), images
        )
        with self.using_batch(batch):
            state = self.stage_input(inputs, images)
            for block in self.blocks:
                state = block(*state, batch)
            return self.stage_output(state)

    @property
    def cache_layers(self) -> list[PagedAttention | RecurrentLayer]:
        """The layers that have pages of their own, in the order of their cache tensors."""
        return [*dict.fromkeys(_cache_owners(self).values()), *recurrent_layers(self)]

    @property
    def cache_layout(self) -> CacheLayout:
        layers = self.cache_layers
        groups = [layer.cache_group if isinstance(layer, PagedAttention) else 0 for layer in layers]
        return CacheLayout([layer.state for layer in layers], groups, self.slot_blocks)

    def stage_input(self, inputs: Tensor, images: ImageInputs | None = None) -> State:
        """Returns the first block's inputs, from token ids or from the previous pipeline stage's output."""
        if self.first:
            if images and self.image_filler is not None:
                inputs = images.replace_ids(inputs, self.image_filler)
            x, *rest = embedded if isinstance(embedded := self.embed(inputs), tuple) else (embedded, None)
            return images.replace(x) if images else x, *rest
        width = (inputs.shape[1] - sum(self.extra_widths)) // 2
        return tuple(torch.split(inputs, [width, width, *self.extra_widths], dim=1))

    def stage_output(self, state: State) -> Tensor:
        x, residual, *extras = state
        if self.last:
            hidden: Tensor = self.norm(x, residual)[0]
            return hidden.contiguous()
        if x is None or residual is None or x.shape[1:] != residual.shape[1:] or x.ndim != 2:
            raise LtserveError("--pp needs blocks that return an output and a residual, both [tokens, width]")
        return torch.cat([x, residual, *(tensor for tensor in extras if tensor is not None)], dim=1)

    def keep_blocks(self, span: range) -> None:
        self.first, self.last = span.start == 0, span.stop == len(self.blocks)
        self.blocks = self.blocks[span.start : span.stop]
        if not self.first:
            self.embed, self.extra_widths = nn.Identity(), getattr(self.blocks[0], "extra_widths", [])
        if not self.last:
            self.norm, self.head = nn.Identity(), nn.Identity()
        self._list_projections()

    def set_peft_prefix(self, ours: str, theirs: str) -> None:
        """Says that transformers has `theirs` at the start of the names that begin with `ours` here."""
        self._peft_prefixes = ours, theirs
        self._list_projections()

    @property
    def peft_projections(self) -> list[Projection]:
        """The whole model's projections as an adapter stores them. `projections` has them as the kernels read them."""
        return list(dict.fromkeys(projection.in_peft for projection in self.projections))

    def _list_projections(self) -> None:
        self.lora_targets: dict[Projection, Sequence[WeightPart]] = {}
        self.projections: list[Projection] = []
        for layer in linear_layers(self.blocks):
            first = len(self.projections)
            for projection, parts in layer.lora_targets().items():
                self.projections.append(replace(projection, name=projection.name.replace(*self._peft_prefixes, 1)))
                self.lora_targets[self.projections[-1]] = parts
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
    """A bidirectional model. Every token sees its whole text, so a text must fit in one step.

    A classifier's `head` turns the hidden state of a text's first token into logits. An embedding model has none.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        embed: nn.Module,
        blocks: Iterable[nn.Module],
        norm: nn.Module,
        head: nn.Module | None,
        vocab_size: int,
        context_length: int,
    ) -> None:
        super().__init__(
            checkpoint, embed=embed, blocks=blocks, norm=norm, head=head or nn.Identity(), context_length=context_length
        )
        self.vocab_size, self.kind = vocab_size, "classification" if head else "embedding"
        for layer in attention_layers(self):
            layer.causal = False


def linear_layers(model: nn.Module) -> list[Linear | ExpertLinear]:
    return [module for module in model.modules() if isinstance(module, Linear | ExpertLinear)]


def expert_layers(model: nn.Module) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]


def token_embedding(model: LanguageModel) -> Embedding:
    if table := next((layer for layer in model.embed.modules() if isinstance(layer, Embedding)), None):
        return table
    raise LtserveError("the model has no layers.Embedding to tell its sizes by; compile it, and give the package")


def attention_layers(model: nn.Module) -> list[PagedAttention]:
    return [module for module in model.modules() if isinstance(module, PagedAttention)]


def recurrent_layers(model: nn.Module) -> list[RecurrentLayer]:
    return [module for module in model.modules() if isinstance(module, RecurrentLayer)]


def _cache_owners(model: nn.Module) -> dict[PagedAttention, PagedAttention]:
    """Maps each attention layer to the one whose pages it uses: itself, or the first that shares its cache."""
    owners: dict[object, PagedAttention] = {}
    return {layer: owners.setdefault(layer.shared_cache or layer, layer) for layer in attention_layers(model)}
