"""One class for each weight format. A matrix is stored as codes, `[out, in]`, and a scale for each block.

A value is the element that its code stands for, times its block's scale, times the matrix's global `factor` if any.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ltserve.spec.errors import LtserveError

CODES, SCALES, FACTOR = "", ".scales", ".factor"  # the suffixes of a matrix's stored tensors

Stored = Mapping[str, Tensor]  # by suffix
Shape = tuple[int, ...]
Layout = dict[str, tuple[torch.dtype, Shape]]

FLOATS = (torch.bfloat16, torch.float16, torch.float32)  # the dtypes that an unquantized checkpoint tensor may have

E4M3 = torch.float8_e4m3fn
E4M3_MAX, FP4_MAX = 448.0, 6.0
_FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class WeightFormat(ABC):
    block_columns: ClassVar[int | None] = None  # columns that share a scale; None is the whole row
    codes_in_element: ClassVar[int] = 1  # codes packed into one item of the stored tensor

    @property
    def suffixes(self) -> list[str]:
        return list(self.layout((1, 1)))

    @abstractmethod
    def layout(self, shape: Shape) -> Layout: ...

    @abstractmethod
    def decode(self, stored: Stored, shape: Shape) -> Tensor:
        """Dequantizes to float32. This defines the format, and the kernels are tested against it."""

    @abstractmethod
    def for_kernel(self, stored: Stored) -> tuple[Tensor | None, Tensor | None]:
        """Returns each row's block scales and each row's factor, as the kernels' `pack` takes them."""

    def cut(self, stored: Stored, rows: slice, columns: tuple[int, int]) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns a shard of the codes with its scales and factors. The first column must start a block."""

        def covering(unit: int) -> slice:
            return slice(columns[0] // unit, -(-columns[1] // unit))

        scales, factors = self.for_kernel(stored)
        return (
            stored[CODES][rows, covering(self.codes_in_element)],
            None if scales is None else scales[rows, covering(self.block_columns or 1)],
            None if factors is None else factors[rows],
        )

    def check(self, name: str, stored: Stored, shape: Shape) -> None:
        for suffix, (dtype, expected) in self.layout(shape).items():
            tensor, label = stored[suffix], f"the {suffix[1:]} of {name}" if suffix else f"the tensor {name}"
            if (tensor.dtype, tensor.shape) != (dtype, expected):
                raise LtserveError(
                    f"{label} is {tensor.dtype} of shape {list(tensor.shape)}, "
                    f"and the model needs {dtype} of shape {list(expected)}"
                )
            if not self._is_finite(suffix, tensor):
                raise LtserveError(f"{label} holds NaN or infinite values")

    def _is_finite(self, suffix: str, tensor: Tensor) -> bool:
        if tensor.dtype == E4M3:
            return bool((tensor.view(torch.uint8) & 0x7F).max() < 0x7F)
        return all(extreme.isfinite() for extreme in tensor.aminmax())


class SixteenBit(WeightFormat):
    """A matrix that is not quantized: each value is a 16-bit float, and there are no scales."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def encode(self, values: Tensor) -> dict[str, Tensor]:
        """Rounds each value to the nearest that the format holds."""
        return {CODES: values.to(self.dtype)}

    def layout(self, shape: Shape) -> Layout:
        return {CODES: (self.dtype, shape)}

    def decode(self, stored: Stored, shape: Shape) -> Tensor:
        return stored[CODES].float()

    def for_kernel(self, stored: Stored) -> tuple[None, None]:
        return None, None


class ScaledFormat(WeightFormat):
    """A quantized format, with a scale for each block of values."""

    block_rows: ClassVar[int] = 1

    @abstractmethod
    def nearest(self, x: Tensor) -> Tensor:
        """Rounds each value to the nearest element, with ties to even."""

    @abstractmethod
    def candidates(self, peak: Tensor) -> Iterator[Tensor]:
        """Yields the scales worth trying for blocks whose largest magnitude, divided by the factor, is `peak`."""

    @abstractmethod
    def store(self, elements: Tensor, scales: Tensor) -> dict[str, Tensor]: ...

    def factor(self, peak: float) -> Tensor | None:
        """Returns the global scale of a matrix whose largest magnitude is `peak`, if the format has one."""
        return None

    def grid(self, shape: Shape) -> Shape:
        return -(-shape[0] // self.block_rows), -(-shape[1] // (self.block_columns or shape[1]))

    def expand_scales(self, scales: Tensor, shape: Shape) -> Tensor:
        """Expands the blocks' scales to one for each value."""
        rows = scales.float().repeat_interleave(self.block_rows, 0)[: shape[0]]
        return rows.repeat_interleave(self.block_columns or shape[1], 1)[:, : shape[1]]

    def decode(self, stored: Stored, shape: Shape) -> Tensor:
        return stored[CODES].float() * self.expand_scales(stored[SCALES], shape)

    def for_kernel(self, stored: Stored) -> tuple[Tensor | None, Tensor | None]:
        return stored[SCALES], stored[FACTOR].expand(len(stored[CODES])) if FACTOR in stored else None


class Int8(ScaledFormat):
    block_columns = 32

    def layout(self, shape: Shape) -> Layout:
        return {CODES: (torch.int8, shape), SCALES: (torch.float16, self.grid(shape))}

    def nearest(self, x: Tensor) -> Tensor:
        return x.round().clamp_(-127, 127)

    def candidates(self, peak: Tensor) -> Iterator[Tensor]:
        return ((peak / top).clamp_(min=2**-24).half().float() for top in (127, 126.1, 125.2, 124.3, 123.4, 122.5))

    def store(self, elements: Tensor, scales: Tensor) -> dict[str, Tensor]:
        return {CODES: elements.to(torch.int8), SCALES: scales.half()}


class Fp8(ScaledFormat):
    def layout(self, shape: Shape) -> Layout:
        return {CODES: (E4M3, shape), SCALES: (torch.float32, self.grid(shape))}

    def nearest(self, x: Tensor) -> Tensor:
        return _round_float(x, mantissa_bits=3, min_normal=2**-6, largest=E4M3_MAX)

    def candidates(self, peak: Tensor) -> Iterator[Tensor]:
        # The elements' pattern repeats with each doubling, so one octave holds every choice.
        return (peak * (2 ** (step / 8) / E4M3_MAX) for step in range(8))

    def store(self, elements: Tensor, scales: Tensor) -> dict[str, Tensor]:
        return {CODES: elements.to(E4M3), SCALES: scales}

    def for_kernel(self, stored: Stored) -> tuple[Tensor | None, Tensor | None]:
        return None, stored[SCALES][:, 0]


class Fp8Block(Fp8):
    block_rows, block_columns = 128, 128

    def for_kernel(self, stored: Stored) -> tuple[Tensor | None, Tensor | None]:
        return stored[SCALES].repeat_interleave(self.block_rows, 0)[: len(stored[CODES])], None


class Fp4(ScaledFormat):
    """E2M1 codes, packed two to a byte with the first in the low nibble."""

    codes_in_element = 2

    def nearest(self, x: Tensor) -> Tensor:
        return _round_float(x, mantissa_bits=1, min_normal=1, largest=FP4_MAX)

    def _codes_layout(self, shape: Shape) -> Layout:
        return {CODES: (torch.uint8, (shape[0], -(-shape[1] // 2)))}

    def _codes(self, elements: Tensor) -> Tensor:
        magnitudes = torch.bucketize(elements.abs(), _FP4_MAGNITUDES.to(elements.device))
        codes = (magnitudes + 8 * (elements < 0)).to(torch.uint8)
        codes = functional.pad(codes, (0, codes.shape[1] % 2))
        return codes[:, 0::2] | codes[:, 1::2] << 4

    def _elements(self, codes: Tensor, shape: Shape) -> Tensor:
        nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(1)[:, : shape[1]]
        return torch.cat([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])[nibbles.long()]


class Nvfp4(Fp4):
    block_columns = 16

    def layout(self, shape: Shape) -> Layout:
        return self._codes_layout(shape) | {SCALES: (E4M3, self.grid(shape)), FACTOR: (torch.float32, ())}

    def factor(self, peak: float) -> Tensor:
        return torch.tensor(max(peak, 1e-20) / (4 * E4M3_MAX))  # leaves the largest block room for every candidate

    def candidates(self, peak: Tensor) -> Iterator[Tensor]:
        # Clipping the peak a little refines the rest; putting it at 4 avoids the wide gap between 4 and 6.
        plain = (peak / FP4_MAX).clamp_(2**-9, E4M3_MAX).to(E4M3).view(torch.uint8).int()
        steps = 0, -1, -2, 1, 2, 3, 4, 5, 6
        return ((plain + step).clamp_(1, 0x7E).to(torch.uint8).view(E4M3).float() for step in steps)

    def store(self, elements: Tensor, scales: Tensor) -> dict[str, Tensor]:
        return {CODES: self._codes(elements), SCALES: scales.to(E4M3)}

    def decode(self, stored: Stored, shape: Shape) -> Tensor:
        return self._elements(stored[CODES], shape) * self.expand_scales(stored[SCALES], shape) * stored[FACTOR]


class Mxfp4(Fp4):
    """A scale is a power of two, stored as its exponent plus 127."""

    block_columns = 32

    def layout(self, shape: Shape) -> Layout:
        return self._codes_layout(shape) | {SCALES: (torch.uint8, self.grid(shape))}

    def candidates(self, peak: Tensor) -> Iterator[Tensor]:
        return (_power_below(peak) * shift for shift in (1 / 4, 1 / 2, 1 / 8))

    def store(self, elements: Tensor, scales: Tensor) -> dict[str, Tensor]:
        return {CODES: self._codes(elements), SCALES: (scales.view(torch.int32) >> 23).to(torch.uint8)}

    def decode(self, stored: Stored, shape: Shape) -> Tensor:
        scales = torch.exp2(stored[SCALES].double() - 127)
        return self._elements(stored[CODES], shape) * self.expand_scales(scales, shape)

    def _is_finite(self, suffix: str, tensor: Tensor) -> bool:
        return suffix != SCALES or bool(tensor.max() < 255)


FORMATS: dict[str, WeightFormat] = {
    "bf16": SixteenBit(torch.bfloat16),
    "f16": SixteenBit(torch.float16),
    "fp8": Fp8(),
    "fp8-block": Fp8Block(),
    "int8": Int8(),
    "nvfp4": Nvfp4(),
    "mxfp4": Mxfp4(),
}


def _power_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def _round_float(x: Tensor, *, mantissa_bits: int, min_normal: float, largest: float) -> Tensor:
    x = x.clamp(-largest, largest)
    # Adding a number whose ULP equals the narrow format's makes the hardware do the rounding.
    rounder = _power_below(x.abs().clamp_(min=min_normal)).mul_(1.5 * 2 ** (23 - mantissa_bits))
    return x.add_(rounder).sub_(rounder)
