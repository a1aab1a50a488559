from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ltserve.kernels import ops
from ltserve.layers import Attention, Batch, Linear
from ltserve.layers.batch import PagedBatch
from ltserve.models.checkpoint import Checkpoint
from ltserve.package.manifest import Projection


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
        self.projections: list[Projection] = []
        for layer in _linear_layers(self.blocks):
            first, column = len(self.projections), 0
            for part in layer.weight.spec.parts:
                self.projections.append(
                    Projection(part.name.removesuffix(".weight"), layer.inputs, part.shape[0], column)
                )
                column += part.shape[0]
            layer.projections = range(first, len(self.projections))

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        rows: Tensor,
        tables: Tensor,
        slots: Tensor,
        factors: Tensor,
        entries: Tensor,
        *pages: Tensor,
    ) -> Tensor:
        """Hidden states. The head is a graph of its own, since few rows need logits."""
        by_layer = dict(zip(attention_layers(self), pages, strict=True))
        batch = PagedBatch(positions, rows, tables, by_layer, ops.Adapters(slots, factors, entries))
        with self.running(batch):
            x, residual = self.embed(ids), None
            for block in self.blocks:
                x, residual = block(x, residual, batch)
            hidden: Tensor = self.norm(x, residual)[0]
        return hidden.contiguous()

    @contextmanager
    def running(self, batch: Batch) -> Iterator[None]:
        """Tells each `Linear` of the batch, so that a model's own code need not carry adapters about."""
        layers = _linear_layers(self)
        for layer in layers:
            layer.batch = batch
        try:
            yield
        finally:
            for layer in layers:
                layer.batch = None


def _linear_layers(model: nn.Module) -> list[Linear]:
    return [module for module in model.modules() if isinstance(module, Linear)]


def attention_layers(model: nn.Module) -> list[Attention]:
    """In the order of their page tensors."""
    return [module for module in model.modules() if isinstance(module, Attention)]
