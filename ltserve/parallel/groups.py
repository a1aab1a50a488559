"""Collectives on float32 tensors: shared memory within a host, Gloo between hosts, and NCCL between GPUs.

Failing to reach a peer ends the process. No caller could recover, and the supervisor restarts all ranks.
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
from torch.nn import functional

from ltserve.kernels import aoti
from ltserve.spec.layout import is_summed_in_slices

_ops = torch.ops.ltserve


class Group(ABC):
    size: int
    capturable = False  # whether its collectives can be captured in a CUDA graph

    @abstractmethod
    def gather(self, x: Tensor) -> Tensor:
        """All-gather: returns every member's `x`, stacked in rank order. All must have the same shape."""

    @abstractmethod
    def sum(self, x: Tensor) -> Tensor:
        """All-reduce in rank order, so that the result depends on neither the size of `x` nor the transport."""


class Link(Group):
    """A group that can instead send matrices from its first member to its second, if it is used for nothing else."""

    @abstractmethod
    def send(self, x: Tensor) -> None: ...

    @abstractmethod
    def receive(self, rows: int, columns: int) -> Tensor: ...

    def post(self, x: Tensor) -> None:
        """Sends from another thread, since two stages that both blocked on a send would deadlock."""
        self._sender.submit(self._deliver, x)

    def _deliver(self, x: Tensor) -> None:
        with _exit_on_error():
            self.send(x)

    @cached_property
    def _sender(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1)


class SingleRank(Group):
    size, capturable = 1, True

    def gather(self, x: Tensor) -> Tensor:
        return x[None]

    def sum(self, x: Tensor) -> Tensor:
        return x


class SharedMemory(Link):
    def __init__(self, memory: Tensor, offset: int, member: int, size: int) -> None:
        self._buffer, self._member, self.size = (memory, offset), member, size

    def gather(self, x: Tensor) -> Tensor:
        out: Tensor = _ops.shared_gather(*self._buffer, self._member, self.size, x.reshape(-1).contiguous())
        return out.view(self.size, *x.shape)

    def sum(self, x: Tensor) -> Tensor:
        out: Tensor = _ops.shared_sum(*self._buffer, self._member, self.size, x.reshape(-1).contiguous())
        return out.view(x.shape)

    def send(self, x: Tensor) -> None:
        _ops.shared_send(*self._buffer, x.contiguous())

    def receive(self, rows: int, columns: int) -> Tensor:
        out: Tensor = _ops.shared_receive(*self._buffer, rows, columns)
        return out

    def register_for_graphs(self) -> None:
        _ops.join_tensor_group(*self._buffer, self._member, self.size)


class Gloo(Link):
    def __init__(self, backend: Any) -> None:
        self._backend, self.size = backend, backend.size()

    def gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size, *x.shape)
        with _exit_on_error():
            self._backend.allgather([list(out)], [x.contiguous()]).wait()
        return out

    def sum(self, x: Tensor) -> Tensor:
        return _sum_in_order(x, self, self._backend)

    def send(self, x: Tensor) -> None:
        with _exit_on_error():
            self._backend.send([x.contiguous()], 1 - self._backend.rank(), 0).wait()

    def receive(self, rows: int, columns: int) -> Tensor:
        out = torch.empty(rows, columns)
        with _exit_on_error():
            self._backend.recv([out], 1 - self._backend.rank(), 0).wait()
        return out

    def register_for_graphs(self) -> None:
        torch.library.impl("ltserve::remote_sum", "CPU", self._sum_tagged)
        _ops.join_tensor_group(None, 0, self._backend.rank(), self.size)

    def _sum_tagged(self, x: Tensor, tag: int) -> Tensor:
        with _exit_on_error():
            total = self.sum(torch.cat([x.flatten(), x.new_full((1,), tag)]))
            if total[-1] != tag * self.size:
                raise RuntimeError("its peer is in another collective")
        return total[:-1].view(x.shape).clone()  # a graph needs aligned memory


class HostStaged(Link):
    """Moves GPU tensors by copying them to the host and using a CPU group."""

    def __init__(self, host: Link, torch_device: torch.device) -> None:
        self._host, self._device, self.size = host, torch_device, host.size

    def gather(self, x: Tensor) -> Tensor:
        return self._host.gather(x.cpu()).to(x.device)

    def sum(self, x: Tensor) -> Tensor:
        return self._host.sum(x.cpu()).to(x.device)

    def send(self, x: Tensor) -> None:
        self._host.send(x.cpu())

    def receive(self, rows: int, columns: int) -> Tensor:
        return self._host.receive(rows, columns).to(self._device)


class Nccl(HostStaged):
    """Does not use NCCL's all-reduce, whose order of summation depends on the size."""

    capturable = True

    def __init__(self, host: Link, torch_device: torch.device, backend: Any) -> None:
        super().__init__(host, torch_device)
        self._backend = backend

    def gather(self, x: Tensor) -> Tensor:
        if x.is_cpu:
            return super().gather(x)
        out = x.new_empty(self.size, *x.shape)
        with _exit_on_error():
            aoti.all_gather(self._backend, out.view(-1), x.contiguous().view(-1))
        return out

    def sum(self, x: Tensor) -> Tensor:
        return super().sum(x) if x.is_cpu else _sum_in_order(x, self, self._backend)

    def send(self, x: Tensor) -> None:
        with _exit_on_error():
            self._backend.send([x.contiguous()], 1, 0).wait()

    def receive(self, rows: int, columns: int) -> Tensor:
        out = torch.empty(rows, columns, device=self._device)
        with _exit_on_error():
            self._backend.recv([out], 0, 0).wait()
        return out


def _sum_in_order(x: Tensor, group: Group, backend: Any) -> Tensor:
    """In a large sum each rank adds one slice and the slices are gathered, so it receives under twice the size."""
    if not is_summed_in_slices(x.nbytes, group.size):
        return add_in_order(group.gather(x))
    slices = functional.pad(x.flatten(), (0, -x.numel() % group.size))
    with _exit_on_error():
        backend.alltoall_base(parts := torch.empty_like(slices), slices, [], []).wait()
    return group.gather(add_in_order(parts.view(group.size, -1))).view(-1)[: x.numel()].view(x.shape)


def add_in_order(parts: Tensor) -> Tensor:
    """Adds the other rows to the first, which it returns."""
    total, *others = parts.unbind()
    for other in others:
        total += other
    return total


@contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"A worker gives up: {error!s:.300}", file=sys.stderr, flush=True)
        os._exit(1)
