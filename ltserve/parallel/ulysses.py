"""Ulysses: around a layer that mixes tokens, ranks exchange a share of the tokens for a share of the heads."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ltserve.parallel.all_to_all import all_to_all
from ltserve.parallel.ring import zigzag


def by_heads(
    x: Tensor,
    columns: Sequence[Sequence[range]],
    widths: Sequence[int],
    mix: Callable[[Tensor], Tensor],
    group: ProcessGroup,
) -> Tensor:
    """Runs `mix` on all the ranks' tokens, of which `x` has this rank's `zigzag` share.

    Rank i gets the spans `columns[i]`, which several ranks may share, and gives `widths[i]` columns of the result.
    """
    rank, size, tokens = group.rank(), group.size(), len(x)
    order = torch.cat([zigzag(size * tokens, member, size) for member in range(size)]).to(x.device)
    pieces = [torch.cat([x[:, span.start : span.stop] for span in spans], 1).flatten() for spans in columns]
    ours = all_to_all(torch.cat(pieces), [*map(len, pieces)], [len(pieces[rank])] * size, group)
    mixed = mix(ours.view(size * tokens, -1).index_select(0, order.argsort())).index_select(0, order)
    sizes = [tokens * width for width in widths]
    returned = all_to_all(mixed.flatten(), [sizes[rank]] * size, sizes, group)
    return torch.cat([piece.view(tokens, -1) for piece in returned.split(sizes)], 1)
