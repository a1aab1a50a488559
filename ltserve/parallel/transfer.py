import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup


class Transfer:
    """Sends a tensor `step` ranks ahead in the ring, and receives one from `step` ranks behind, asynchronously."""

    def __init__(self, x: Tensor, group: ProcessGroup | None, step: int = 1) -> None:
        rank, size = distributed.get_rank(group), distributed.get_world_size(group)
        self._sent = x.detach().contiguous()
        self._received = torch.empty_like(self._sent)
        send = distributed.P2POp(distributed.isend, self._sent, group=group, group_peer=(rank + step) % size)
        receive = distributed.P2POp(distributed.irecv, self._received, group=group, group_peer=(rank - step) % size)
        self._works = distributed.batch_isend_irecv([send, receive])

    def wait(self) -> Tensor:
        """Returns the received tensor. The group's timeout bounds the wait."""
        for work in self._works:
            work.wait()
        return self._received
