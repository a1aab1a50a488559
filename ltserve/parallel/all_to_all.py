"""All-to-all: each rank sends a piece of its own to every rank. Gradients travel the same way back."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, distributed
from torch.autograd import Function
from torch.distributed import ProcessGroup


def all_to_all(x: Tensor, sent: Sequence[int], received: Sequence[int], group: ProcessGroup | None = None) -> Tensor:
    """Sends the next `sent[i]` rows of `x` to rank i. Returns the `received[i]` rows from each rank, in rank order."""
    out: Tensor = _AllToAll.apply(x, list(sent), list(received), group)  # type: ignore[no-untyped-call]
    return out


def exchange_counts(sent: Tensor, group: ProcessGroup | None) -> list[int]:
    """Tells each rank how many rows it will get from this one. Returns how many this one will get from each."""
    ones = [1] * len(sent)
    return all_to_all(sent, ones, ones, group).tolist()


class _AllToAll(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: ProcessGroup | None) -> Tensor:
        ctx.way_back = received, sent, group
        out = x.new_empty(sum(received), *x.shape[1:])
        distributed.all_to_all_single(out, x.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(d_out, *ctx.way_back), None, None, None
