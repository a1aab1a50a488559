import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup


class Transfer:
    """A tensor on its way `step` ranks round the ring, while that of the rank so far behind comes here."""

    def __init__(self, x: Tensor, group: ProcessGroup | None, step: int = 1) -> None:
        rank, size = distributed.get_rank(group), distributed.get_world_size(group)
        self._sent = x.detach().contiguous()
        self._received = torch.empty_like(self._sent)
        self._works = distributed.batch_isend_irecv(
            [
                distributed.P2POp(distributed.isend, self._sent, group=group, group_peer=(rank + step) % size),
                distributed.P2POp(distributed.irecv, self._received, group=group, group_peer=(rank - step) % size),
            ]
        )

    def wait(self) -> Tensor:
        """The group's timeout bounds it."""
        for work in self._works:
            work.wait()
        return self._received
