"""The layers that treat each token on its own."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ltserve.kernels import ops
from ltserve.layers.batch import Batch
from ltserve.layers.weight import Weight, data


class Embedding(nn.Module):
    def __init__(self, name: str, vocab_size: int, width: int) -> None:
        super().__init__()
        self.vocab_size, self.width = vocab_size, width
        self.weight = Weight.matrix({name: vocab_size}, width)

    def forward(self, ids: Tensor) -> Tensor:
        return ops.embed(ids, self.weight.data, self.weight.spec.format, self.vocab_size, self.width)


class Linear(nn.Module):
    """`outputs` maps each projection's name to its size. Several are computed as one, and returned side by side.

    Naming the embedding ties the two: they are then stored and held once.
    """

    def __init__(self, inputs: int, outputs: Mapping[str, int], *, bias: bool = False) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, sum(outputs.values())
        self.weight = Weight.matrix(outputs, inputs)
        self.bias = Weight.vector(outputs, "bias") if bias else None
        # The model sets these: where the layer stands in the adapters' entries, and the batch that is passing through.
        self.projections = range(0)
        self.batch: Batch | None = None

    def forward(self, x: Tensor) -> Tensor:
        _check_width(self, x, self.inputs)
        return self.product(x) if self.batch is None else self.batch.multiply(self, x)

    def product(self, x: Tensor, adapters: ops.Adapters | None = None, thinned: Tensor | None = None) -> Tensor:
        lora = (adapters, self.projections, thinned) if self.projections else ()
        return ops.linear(x, self.weight.data, data(self.bias), self.weight.spec.format, self.outputs, *lora)


class RMSNorm(nn.Module):
    """Adds `x` to the residual stream, if there is one yet. Returns the sum normalized, and the sum."""

    def __init__(self, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.width, self.eps = width, eps
        self.weight = Weight.vector({name: width}, "weight")

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        _check_width(self, x, self.width)
        return ops.add_norm(x, residual, self.weight.data, self.eps)


class GatedMLP(nn.Module):
    """SwiGLU, from `gate_proj`, `up_proj` and `down_proj` under `name`."""

    def __init__(self, name: str, width: int, inner: int, *, bias: bool = False) -> None:
        super().__init__()
        self.gate_up = Linear(width, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias=bias)
        self.down = Linear(inner, {f"{name}.down_proj": width}, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(ops.gated_act(self.gate_up(x)))
        return out


def _check_width(layer: nn.Module, x: Tensor, width: int) -> None:
    if x.shape[1:] != (width,) or x.dtype != torch.float32:
        raise ValueError(f"this {type(layer).__name__} takes float32 [tokens, {width}], not {x.dtype} {list(x.shape)}")
