"""Expert parallelism across data-parallel ranks: a token travels to the rank that holds its expert, and back."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from ltserve.parallel import partition
from ltserve.parallel.all_to_all import all_to_all, exchange_counts


def dispatch(
    x: Tensor, chosen: Tensor, experts: range, run: Callable[[Tensor, Tensor], Tensor], group: ProcessGroup
) -> Tensor:
    """Returns each token's outputs from its `chosen` experts, side by side. Those outside `experts` give zeros.

    The group's ranks share `experts`. `run` applies one of this rank's to each row that arrives.
    """
    size, (ids, order) = group.size(), chosen.flatten().sort(stable=True)
    starts = [partition.shard_of(experts, member, size).start for member in range(size)]
    bounds = torch.searchsorted(ids, ids.new_tensor([*starts, experts.stop])).cpu()
    sent, received = bounds.diff().tolist(), exchange_counts(bounds.diff(), group)
    ids, order = ids[bounds[0] : bounds[-1]], order[bounds[0] : bounds[-1]]
    tokens = order // chosen.shape[1]
    rows = x.index_select(0, tokens) if x.is_cpu else x[tokens]  # whichever sums its gradients in a fixed order
    rows, ids = (all_to_all(each, sent, received, group) for each in (rows, ids))
    # A row of zeros keeps a rank whose experts nobody chose in the same passes as the others.
    out = run(functional.pad(rows, (0, 0, 0, 1)), functional.pad(ids, (0, 1), value=starts[group.rank()])[:, None])
    returned = all_to_all(out[:-1], received, sent, group)
    return x.new_zeros(chosen.numel(), out.shape[1]).index_copy(0, order, returned).view(len(x), -1)
