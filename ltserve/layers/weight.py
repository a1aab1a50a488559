from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Literal, Self, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ltserve.package.manifest import Projection, WeightPart, WeightSpec


class Weight(nn.Module):
    """A placeholder for a checkpoint's tensor. Whoever runs the model sets `data` as `spec` describes."""

    data: Tensor

    def __init__(self, spec: WeightSpec, *, shared_by_heads: bool = False) -> None:
        """If it is `shared_by_heads`, a rank with some of the heads computes only a term of its gradient."""
        super().__init__()
        self.spec, self.shared_by_heads = spec, shared_by_heads
        self.register_buffer("data", torch.empty(0))

    @classmethod
    def matrix(cls, rows: Mapping[str, int], columns: int, stacked: int = 1) -> Self:
        parts = tuple(WeightPart(f"{name}.weight", (n, columns)) for name, n in rows.items())
        return cls(WeightSpec("packed", parts, stacked=stacked))

    @classmethod
    def vector(cls, sizes: Mapping[str, int], suffix: str, *, shared_by_heads: bool = False) -> Self:
        parts = tuple(WeightPart(f"{name}.{suffix}", (n,)) for name, n in sizes.items())
        return cls(WeightSpec("float", parts), shared_by_heads=shared_by_heads)

    def keep(self, axis: Literal["rows", "columns"], spans: Sequence[range]) -> None:
        """Shards the weight, keeping one span of each part, or any number of spans of its only part."""
        parts = self.spec.parts * len(spans) if len(self.spec.parts) == 1 else self.spec.parts
        cut = zip(parts, spans, strict=True)
        self.spec = replace(self.spec, parts=tuple(replace(part, **{axis: (at.start, at.stop)}) for part, at in cut))


W = TypeVar("W", Weight, Weight | None)


def projection_of(
    name: str, parts: Sequence[WeightPart], column: int, split: bool, *, interleaved: bool = False
) -> Projection:
    """Describes `parts` as one projection, in which their rows follow each other, or alternate if `interleaved`."""
    sizes = {part.name: part.shape[0] for part in parts}  # a shard may have several spans of one tensor
    firsts, rows, count = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False)), [], len(parts)
    for i, part in enumerate(parts):
        (start, stop), first = part.rows or (0, part.shape[0]), firsts[part.name]
        rows.append((start * count + i, stop * count, count) if interleaved else (first + start, first + stop, 1))
    outputs, first_input = sum(part.held[0] for part in parts), (parts[0].columns or (0,))[0]
    in_order = outputs == sum(sizes.values()) and not interleaved
    return Projection(name, parts[0].held[1], outputs, column, split, first_input, () if in_order else tuple(rows))


def data(weight: Weight | None) -> Tensor | None:
    return None if weight is None else weight.data


def rows_of(weight: W, rows: range) -> W:
    """A view of some rows of a float weight, whose gradient reaches the whole."""
    if weight is None:
        return weight
    view = type(weight)(weight.spec)
    view.data = weight.data[rows.start : rows.stop]
    return view


def weights_of(layer: nn.Module) -> list[Weight]:
    return [module for module in layer.modules() if isinstance(module, Weight)]
