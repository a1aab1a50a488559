"""The process's current device, which decides whether C++ or Triton kernels run and where tensors are allocated."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ltserve.kernels.triton import config
from ltserve.spec.errors import LtserveError
from ltserve.spec.target import CPU, INTERPRETER, Precision, Target

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Device:
    target: Target
    torch_device: torch.device = HOST
    precision: Precision = "auto"

    @classmethod
    def open(cls, target: Target, nth: int = 0, precision: Precision = "auto") -> "Device":
        """Opens the `nth` GPU of `target`'s kind, modulo their number, and makes it this thread's CUDA device."""
        if target.arch in (None, INTERPRETER):
            return cls(target, HOST, precision)
        if not (found := indices(target)):
            raise LtserveError(
                f"torch cannot open {target} here; check that the driver suits torch {torch.__version__}"
            )
        torch.cuda.set_device(torch_device := torch.device("cuda", found[nth % len(found)]))
        return cls(target, torch_device, precision)

    def synchronize(self) -> None:
        if self.cuda:
            torch.cuda.current_stream(self.torch_device).synchronize()

    @property
    def gpu(self) -> bool:
        """Whether the Triton kernels are used, on a real GPU or under Triton's interpreter."""
        return self.target.arch is not None

    @property
    def cuda(self) -> bool:
        """Whether tensors are on a real GPU."""
        return self.torch_device != HOST

    @cached_property
    def ops(self) -> Any:
        """The namespace of this device's ops: `cpu/ops.cpp`, or `triton/ops.py`, which has the same names."""
        if not self.gpu:
            return torch.ops.ltserve
        from ltserve.kernels.triton import ops as triton_ops  # Triton is optional, and slow to import

        return triton_ops


_current = Device(CPU)


def indices(target: Target) -> list[int]:
    """The CUDA device indices of the visible GPUs that have `target`'s architecture."""
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
    names = (
        card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}" for card in cards
    )
    return [i for i, name in enumerate(names) if name == target.arch]


def current() -> Device:
    return _current


def ops() -> Any:
    return _current.ops


@contextmanager
def using(device: Device) -> Iterator[None]:
    """Makes `device` the current one, for every thread of the process."""
    global _current
    before, _current = _current, device
    config.target, config.precision = device.target, device.precision
    try:
        yield
    finally:
        _current, config.target, config.precision = before, before.target, before.precision
