"""The two layers that keep a state of fixed size for each sequence: the short convolution and the scan."""

from typing import Protocol

from torch import Tensor, nn

from ltserve.kernels import recurrent
from ltserve.kernels.library import CONV_CHANNELS, MAX_TAPS, SCAN_COLUMNS
from ltserve.kernels.recurrent import ScanInputs, ScanWeights, StateSlots
from ltserve.layers.dense import check_width
from ltserve.layers.weight import Weight, data, rows_of
from ltserve.package.manifest import WeightPart, WeightSpec
from ltserve.spec.errors import LtserveError
from ltserve.spec.state import StateSpec


class RecurrentBackend(Protocol):
    """The part of `Batch` that recurrent layers use."""

    def convolve(self, layer: "ShortConv", x: Tensor) -> Tensor: ...
    def scan(self, layer: "Scan", inputs: ScanInputs) -> Tensor: ...


class ShortConv(nn.Module):
    """A causal depthwise convolution over the last `kernel_size` tokens, with or without a SiLU after it.

    `{name}.weight` is `[channels, 1, kernel_size]`, as in `nn.Conv1d`.
    """

    def __init__(self, name: str, channels: int, kernel_size: int, *, bias: bool = False, silu: bool = False) -> None:
        super().__init__()
        if not 2 <= kernel_size <= MAX_TAPS:
            raise LtserveError(f"{name} has a kernel size of {kernel_size}; it must be 2 to {MAX_TAPS}")
        self.channels, self.kernel_size, self._silu = channels, kernel_size, silu
        self.weight = Weight(WeightSpec("float", (WeightPart(f"{name}.weight", (channels, 1, kernel_size)),)))
        self.bias = Weight.vector({name: channels}, "bias") if bias else None

    @property
    def state(self) -> StateSpec:
        page = self.kernel_size - 1, CONV_CHANNELS
        return StateSpec("float32", page, slot_pages=-(-self.channels // CONV_CHANNELS))

    def forward(self, x: Tensor, batch: RecurrentBackend) -> Tensor:
        check_width(self, x, self.channels)
        return batch.convolve(self, x if x.stride(1) == 1 else x.contiguous())

    def run(self, x: Tensor, slots: StateSlots) -> Tensor:
        return recurrent.conv(x, self.weight.data, data(self.bias), slots, silu=self._silu)

    def with_channels(self, channels: range) -> "ShortConv":
        """A view of some of the channels."""
        part = ShortConv("", len(channels), self.kernel_size, silu=self._silu)
        part.weight, part.bias = rows_of(self.weight, channels), rows_of(self.bias, channels)
        return part

    def keep_channels(self, spans: list[range]) -> None:
        self.channels = sum(map(len, spans))
        for weight in filter(None, (self.weight, self.bias)):
            weight.keep("rows", spans)


class Scan(nn.Module):
    """The recurrence of Gated DeltaNet, or with `skip` of Mamba 2. It reads `A_log`, `dt_bias` and `D` under `name`.

    Each head has a `[key_dim, value_dim]` state, and each of the `groups` of heads shares a query and a key.
    """

    def __init__(
        self,
        name: str,
        groups: int,
        heads: int,
        key_dim: int,
        value_dim: int,
        *,
        skip: bool,
        step_limit: tuple[float, float] = (0, recurrent.NO_STEP_LIMIT),
    ) -> None:
        super().__init__()
        if heads % groups:
            raise LtserveError(f"{name} has {heads} heads, which cannot form {groups} equal groups")
        if key_dim % 2:
            raise LtserveError(f"{name} has keys of size {key_dim}, which must be even")
        self.groups, self.heads, self.key_dim, self.value_dim = groups, heads, key_dim, value_dim
        self.log_rate, self.step_bias = (Weight.vector({name: heads}, suffix) for suffix in ("A_log", "dt_bias"))
        self.skip = Weight.vector({name: heads}, "D") if skip else None
        self._step_limit = float(step_limit[0]), min(float(step_limit[1]), recurrent.NO_STEP_LIMIT)
        self.mean_pages = self.state.slot_pages  # over the ranks, which must pause for serving equally often

    @property
    def state(self) -> StateSpec:
        page = self.key_dim, SCAN_COLUMNS
        return StateSpec("float32", page, slot_pages=self.heads * -(-self.value_dim // SCAN_COLUMNS))

    @property
    def weights(self) -> ScanWeights:
        return ScanWeights(self.log_rate.data, self.step_bias.data, data(self.skip), self.groups, *self._step_limit)

    def forward(self, inputs: ScanInputs, batch: RecurrentBackend) -> Tensor:
        return batch.scan(self, inputs)

    def with_heads(self, heads: range, groups: range) -> "Scan":
        """A view of some of the heads."""
        part = Scan("", len(groups), len(heads), self.key_dim, self.value_dim, skip=False, step_limit=self._step_limit)
        part.log_rate, part.step_bias = rows_of(self.log_rate, heads), rows_of(self.step_bias, heads)
        part.skip = rows_of(self.skip, heads)
        return part

    def keep_heads(self, heads: range, groups: range, tp_size: int) -> None:
        self.heads, self.groups, self.mean_pages = len(heads), len(groups), -(-self.mean_pages // tp_size)
        for weight in filter(None, (self.log_rate, self.step_bias, self.skip)):
            weight.keep("rows", [heads])


RecurrentLayer = ShortConv | Scan
