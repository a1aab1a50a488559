"""Whose kernels this process calls, and where their tensors lie."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from ltserve.spec.errors import LtserveError
from ltserve.spec.target import CPU, INTERPRETER, Precision, Target

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Device:
    target: Target
    place: torch.device = HOST
    precision: Precision = "auto"

    @classmethod
    def open(cls, target: Target, nth: int = 0, precision: Precision = "auto") -> "Device":
        """The `nth` such GPU, going round if there are fewer. It becomes this thread's own."""
        if target.arch in (None, INTERPRETER):
            return cls(target, HOST, precision)
        if not (found := indices(target)):
            raise LtserveError(
                f"torch cannot open {target} here; check that the driver suits torch {torch.__version__}"
            )
        torch.cuda.set_device(place := torch.device("cuda", found[nth % len(found)]))
        return cls(target, place, precision)

    @property
    def gradient_dtype(self) -> torch.dtype:
        """Of a backward product's operands on a GPU. Its tensor cores read float32 as TF32."""
        kinds = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32}
        return kinds[self.target.precision(self.precision)]

    def synchronize(self) -> None:
        if self.cuda:
            torch.cuda.current_stream(self.place).synchronize()

    @property
    def gpu(self) -> bool:
        """Its kernels are Triton's."""
        return self.target.arch is not None

    @property
    def cuda(self) -> bool:
        """And they are not interpreted."""
        return self.place != HOST

    @cached_property
    def ops(self) -> Any:
        """The ops of `cpu/ops.cpp`, or those of the same names in `triton/ops.py`."""
        if not self.gpu:
            return torch.ops.ltserve
        from ltserve.kernels.triton import ops as triton_ops

        return triton_ops


_current = Device(CPU)


def indices(target: Target) -> list[int]:
    """Of the GPUs of that kind."""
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
    """For every thread of the process."""
    global _current
    before, _current = _current, device
    try:
        yield
    finally:
        _current = before
