"""Sequence parallelism: one shard of the rows travels round the ring while the matmul runs on another.

Autograd runs the latest node first, so the backward pass overlaps in the same way with no schedule of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.autograd import Function
from torch.distributed import ProcessGroup

from ltserve.parallel.transfer import Transfer

Matmul = Callable[[Tensor], Tensor]


def all_gather(x: Tensor, group: ProcessGroup | None = None, *, product: Matmul | None = None) -> Tensor:
    """Applies `product`, such as a matmul, to all the ranks' rows, joined in rank order. Each rank has equally many.

    `product` must treat each row on its own. The gradient of `x` is summed over the ranks.
    """
    rank, size = distributed.get_rank(group), distributed.get_world_size(group)
    pieces = {}
    for step in range(size):
        arrive = _send_to_next(x, group) if step < size - 1 else None
        pieces[(rank - step) % size] = product(x) if product else x
        x = arrive() if arrive else x
    return torch.cat([pieces[source] for source in range(size)])


def reduce_scatter(x: Tensor, group: ProcessGroup | None = None, *, product: Matmul | None = None) -> Tensor:
    """This rank's share of the rows of the sum, over all ranks, of `product(x)`."""
    rank, size = distributed.get_rank(group), distributed.get_world_size(group)
    if len(x) % size:
        raise ValueError(f"{size} ranks cannot share {len(x)} rows evenly; pad them")
    shares, arrive = x.split([len(x) // size] * size), None
    for step in range(1, size + 1):
        share = shares[(rank - step) % size]
        total = product(share) if product else share
        total = total + arrive() if arrive else total
        arrive = _send_to_next(total, group) if step < size else None
    return total


def _send_to_next(x: Tensor, group: ProcessGroup | None) -> Callable[[], Tensor]:
    """Starts sending `x` to the next rank. Returns a function that waits for the previous rank's tensor."""
    transfers: list[Transfer] = []
    handle = _StartTransfer.apply(x, transfers, group)  # type: ignore[no-untyped-call]
    return lambda: _AwaitTransfer.apply(handle, transfers, group)  # type: ignore[no-untyped-call]


class _StartTransfer(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, transfers: list[Transfer], group: ProcessGroup | None) -> Tensor:
        ctx.transfers = transfers
        transfers.append(Transfer(x, group))
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transfers.pop().wait(), None, None


class _AwaitTransfer(Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, transfers: list[Transfer], group: ProcessGroup | None) -> Tensor:
        ctx.transfers, ctx.group = transfers, group
        return transfers.pop().wait()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        ctx.transfers.append(Transfer(d_out, ctx.group, -1))
        return d_out.new_empty(0), None, None
