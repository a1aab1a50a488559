from collections.abc import Iterable

from torch import Tensor, nn

from ltserve.layers import Attention, Batch
from ltserve.models.checkpoint import Checkpoint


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

    def forward(self, ids: Tensor, positions: Tensor, rows: Tensor, tables: Tensor, *pages: Tensor) -> Tensor:
        """Hidden states. The head is a graph of its own, since few rows need logits."""
        batch = Batch(positions, rows, tables, dict(zip(attention_layers(self), pages, strict=True)))
        x, residual = self.embed(ids), None
        for block in self.blocks:
            x, residual = block(x, residual, batch)
        hidden: Tensor = self.norm(x, residual)[0]
        return hidden.contiguous()


def attention_layers(model: nn.Module) -> list[Attention]:
    """In the order of their page tensors."""
    return [module for module in model.modules() if isinstance(module, Attention)]
