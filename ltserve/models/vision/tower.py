"""The parts of a vision tower. Each treats every patch alone, and becomes a graph; the worker attends between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor, nn
from torch.nn import functional

from ltserve.kernels import ops
from ltserve.layers import Embedding, Linear, gelu
from ltserve.models.config import Positive
from ltserve.models.mapped import Piece, Rule, Split
from ltserve.spec.errors import LtserveError
from ltserve.spec.images import TowerShape

Depth = Annotated[int, Meta(gt=0, le=256)]
ActivationName = Literal["gelu", "gelu_pytorch_tanh", "silu"]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": gelu,
    "silu": functional.silu,
}


@dataclass
class VisionTower:
    shape: TowerShape
    embed: nn.Module  # (pixels, indices, weights) -> x
    blocks: list[tuple[nn.Module, nn.Module]]  # x -> qkv, and (x, attention's output) -> x
    # Each takes the patches of a token in one row, after so many blocks. The first gives the token's embedding, and
    # the rest DeepStack's levels.
    mergers: list[tuple[int, nn.Module]]
    rules: list[Rule] = field(default_factory=list)  # for its tensors, beyond those of all towers

    @property
    def parts(self) -> nn.ModuleList:
        return nn.ModuleList(
            [self.embed, *(half for block in self.blocks for half in block), *(m for _, m in self.mergers)]
        )


class PatchEmbedding(nn.Module):
    """Projects each patch, and adds a weighted row from each of the position `tables`."""

    def __init__(
        self,
        projection: Linear,
        tables: Sequence[Embedding] = (),
        arrange: Callable[[Tensor], Tensor] = lambda pixels: pixels,
        norm: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.projection, self.tables, self._arrange, self.norm = projection, nn.ModuleList(tables), arrange, norm
        projection.quantizable = False

    def forward(self, pixels: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        x: Tensor = self.projection(self._arrange(pixels))
        for i, table in enumerate(self.tables):
            x = x + table(indices[:, i].contiguous()) * weights[:, i, None]
        return self.norm(x)[0] if self.norm else x


class Normed(nn.Module):
    """A norm and then a layer. The norm may span each patch of a merged row, or the whole row."""

    def __init__(self, norm: Any, layer: nn.Module) -> None:
        super().__init__()
        self.norm, self.layer = norm, layer

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.layer(self.norm(x.view(-1, self.norm.width))[0].view_as(x))
        return out


class AfterAttention(nn.Module):
    """The rest of a pre-norm block."""

    def __init__(self, out: Linear, norm: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.out, self.norm, self.mlp = out, norm, mlp

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        normed, stream = self.norm(self.out(attended), x)
        out: Tensor = stream + self.mlp(normed)
        return out


class Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x)


def mlp(
    names: tuple[str, str], sizes: tuple[int, int, int], activation: ActivationName, bias: bool = True
) -> nn.Module:
    up, down = (Linear(sizes[i], {names[i]: sizes[i + 1]}, bias=bias) for i in range(2))
    return nn.Sequential(up, Function(ACTIVATIONS[activation]), down)


def gate(gate_up: Tensor, activation: ActivationName) -> Tensor:
    if activation != "gelu":
        return ops.gated_act(gate_up, "swiglu" if activation == "silu" else "geglu")
    gates, ups = gate_up.chunk(2, dim=1)
    return functional.gelu(gates) * ups


def flattened(name: str) -> Split:
    """The rule that makes a matrix of a convolution whose stride is its size."""
    return Split(rf"{name}\.weight$", {f"{name}.weight": Piece(convert=lambda kernel: kernel.flatten(1))})


def axial_frequencies(first: Tensor, second: Tensor) -> list[list[float]]:
    """RoPE's frequencies for two axes. The first axis turns a head's leading pairs, and the second the rest."""
    rows: list[list[float]] = torch.block_diag(first[None], second[None]).tolist()
    return rows


def head_size(width: int, heads: int, multiple: int = 1) -> int:
    if width % (heads * multiple):
        raise LtserveError(f"config.json has a vision tower of width {width}, which {heads} heads cannot share")
    return width // heads


class AxialRope(Struct):
    rope_theta: Positive | None = None
    rope_type: Literal["axial", "default"] = "axial"
