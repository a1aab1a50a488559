"""A few ranks that pass float32 tensors: through shared memory on one host, through Gloo between hosts, and
through NCCL between GPUs.

A failure to reach a peer ends the process. No caller could mend it, and the supervisor starts the ranks anew.
"""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ltserve.kernels import aoti

_ops = torch.ops.ltserve


class Group(ABC):
    size: int
    capturable = False  # in a CUDA graph

    @abstractmethod
    def gather(self, x: Tensor) -> Tensor:
        """Every member's `x`, stacked in their order. The shapes are the same."""

    def sum(self, x: Tensor) -> Tensor:
        """In a fixed order, so the bits depend on neither the size of `x` nor the transport."""
        total, *others = self.gather(x).unbind()
        for other in others:
            total += other
        return total


class Link(Group):
    """It can also carry matrices from its first member to its second, if it is used for nothing else."""

    @abstractmethod
    def send(self, x: Tensor) -> None: ...

    @abstractmethod
    def receive(self, rows: int, columns: int) -> Tensor: ...

    def post(self, x: Tensor) -> None:
        """Sends from another thread, as two stages that each waited to send would wait for ever."""
        self._sender.submit(self._deliver, x)

    def _deliver(self, x: Tensor) -> None:
        with _or_give_up():
            self.send(x)

    @cached_property
    def _sender(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1)


class SingleRank(Group):
    size, capturable = 1, True

    def gather(self, x: Tensor) -> Tensor:
        return x[None]


class SharedMemory(Link):
    def __init__(self, memory: Tensor, offset: int, member: int, size: int) -> None:
        self._place, self._member, self.size = (memory, offset), member, size

    def gather(self, x: Tensor) -> Tensor:
        out: Tensor = _ops.shared_gather(*self._place, self._member, self.size, x.reshape(-1).contiguous())
        return out.view(self.size, *x.shape)

    def send(self, x: Tensor) -> None:
        _ops.shared_send(*self._place, x.contiguous())

    def receive(self, rows: int, columns: int) -> Tensor:
        out: Tensor = _ops.shared_receive(*self._place, rows, columns)
        return out

    def serve_graphs(self) -> None:
        _ops.join_tensor_group(*self._place, self._member, self.size)


class Gloo(Link):
    def __init__(self, backend: Any) -> None:
        self._backend, self.size = backend, backend.size()

    def gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        with _or_give_up():
            self._backend.allgather([list(out)], [x.contiguous()]).wait()
        return out

    def send(self, x: Tensor) -> None:
        with _or_give_up():
            self._backend.send([x.contiguous()], 1 - self._backend.rank(), 0).wait()

    def receive(self, rows: int, columns: int) -> Tensor:
        out = torch.empty(rows, columns)
        with _or_give_up():
            self._backend.recv([out], 1 - self._backend.rank(), 0).wait()
        return out

    def serve_graphs(self) -> None:
        torch.library.impl("ltserve::remote_gather", "CPU", self._gather_tagged)
        _ops.join_tensor_group(None, 0, self._backend.rank(), self.size)

    def _gather_tagged(self, x: Tensor, tag: int) -> Tensor:
        with _or_give_up():
            parts = self.gather(torch.cat([x.flatten(), x.new_full((1,), tag)]))
            if (parts[:, -1] != tag).any():
                raise RuntimeError("its peer is in another collective")
        return parts[:, :-1].contiguous()


class HostStaged(Link):
    """For tensors on a GPU, which make the journey through the host's group."""

    def __init__(self, host: Link, place: torch.device) -> None:
        self._host, self._place, self.size = host, place, host.size

    def gather(self, x: Tensor) -> Tensor:
        return self._host.gather(x.cpu()).to(x.device)

    def send(self, x: Tensor) -> None:
        self._host.send(x.cpu())

    def receive(self, rows: int, columns: int) -> Tensor:
        return self._host.receive(rows, columns).to(self._place)


class Nccl(HostStaged):
    """It gathers where an all-reduce would move less, as that sums in an order which depends on the tensor's size."""

    capturable = True

    def __init__(self, host: Link, place: torch.device, backend: Any) -> None:
        super().__init__(host, place)
        self._backend = backend

    def gather(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return super().gather(x)
        out = x.new_empty(self.size, *x.shape)
        with _or_give_up():
            aoti.all_gather(self._backend, out.view(-1), x.contiguous().view(-1))
        return out

    def send(self, x: Tensor) -> None:
        with _or_give_up():
            self._backend.send([x.contiguous()], 1, 0).wait()

    def receive(self, rows: int, columns: int) -> Tensor:
        out = torch.empty(rows, columns, device=self._place)
        with _or_give_up():
            self._backend.recv([out], 0, 0).wait()
        return out


@contextmanager
def _or_give_up() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"A worker gives up: {error!s:.300}", file=sys.stderr, flush=True)
        os._exit(1)
