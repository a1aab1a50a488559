"""FSDP's two collectives, on the job's wire format. Its own reduce-scatter on Gloo would also move twice the bytes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from ltserve.parallel import wire
from ltserve.spec.layout import Wire


class _Collective:
    def __init__(self, format: Wire | None) -> None:
        self._wire = format

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, **_: Any) -> None:
        output_tensor.copy_(wire.reduce_scatter(input_tensor.view(group.size(), -1), group, self._wire))


class AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, async_op: bool = False) -> Any:
        finish = wire.start_all_gather(output_tensor.view(group.size(), -1), input_tensor, group, self._wire)
        return _Pending(finish) if async_op else finish()


class _Pending(distributed.Work):
    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self._finish = finish

    def wait(self, timeout: object = None) -> bool:
        self._finish()
        return True
