"""Fixed places for adapters, in the layout that `ops.linear` reads. Their number and size are no part of a graph."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ltserve.kernels import ops
from ltserve.package.adapter import Factors
from ltserve.package.manifest import Projection
from ltserve.spec.errors import LtserveError


def part_for(projections: Sequence[Projection], factors: Mapping[str, Factors]) -> dict[str, Factors]:
    """A layer that is split by inputs has some of A and all of B, and one split by outputs the reverse."""
    held = {projection.name: projection for projection in projections}
    return {name: _part(pair, held[name]) for name, pair in factors.items() if name in held}


def _part(pair: Factors, at: Projection) -> Factors:
    experts = slice(at.first_expert, at.first_expert + at.experts) if at.kind == "experts" else slice(None)
    a, b = pair.a[experts], pair.b[experts]
    runs = b.reshape(*b.shape[:-2], at.runs, -1, pair.rank)[..., at.first_output :, :][..., : at.outputs // at.runs, :]
    return Factors(a[..., at.first_input :][..., : at.inputs], runs.reshape(*b.shape[:-2], -1, pair.rank), pair.scale)


def size_of(factors: Mapping[str, Factors]) -> int:
    return sum(pair.a.size + pair.b.size for pair in factors.values())


class LoraSlots:
    def __init__(self, projections: Sequence[Projection], factors: Tensor) -> None:
        """`factors` is float32, with a row for each slot."""
        self.factors = factors
        self._projections = projections
        self._entries = np.zeros((len(factors), len(projections)), ops.LORA_ENTRY)
        self.listed = torch.from_numpy(self._entries.view(np.int32).reshape(*self._entries.shape, ops.LORA_WORDS))
        self.entries = self.listed.to(factors.device)  # on the host, the same tensor

    def choose(self, slots: Tensor) -> ops.Adapters:
        """For tokens with these slots, where -1 is the base alone."""
        return ops.Adapters(slots, self.factors, self.entries)

    def check(self, factors: Mapping[str, Factors]) -> None:
        if (size := size_of(part_for(self._projections, factors))) > self.factors.shape[1]:
            raise LtserveError(f"the adapter has {size} values, and a slot holds {self.factors.shape[1]}")

    def swap(self, slot: int, other: "LoraSlots", place: int) -> None:
        for mine, theirs in (self.factors[slot], other.factors[place]), (self.listed[slot], other.listed[place]):
            for a, b in zip(mine.split(1 << 16), theirs.split(1 << 16), strict=True):  # so no third slot is needed
                a[:], b[:] = b.clone(), a.clone()
        self.entries[slot], other.entries[place] = self.listed[slot], other.listed[place]

    def load(self, slot: int, factors: Mapping[str, Factors]) -> None:
        """Takes this rank's part of them."""
        factors = part_for(self._projections, factors)
        offsets = self.fill(self.factors[slot], factors)
        self._entries[slot] = 0
        for i, projection in enumerate(self._projections):
            if pair := factors.get(projection.name):
                entry = offsets[projection.name], pair.rank, projection.column, projection.outputs, pair.scale
                self._entries[slot, i] = entry
        self.entries[slot] = self.listed[slot]

    @classmethod
    def fill(cls, row: Tensor, factors: Mapping[str, Factors]) -> dict[str, int]:
        """Returns where each pair starts."""
        draft = row if row.is_cpu else torch.empty(size_of(factors), dtype=row.dtype)
        offsets = {}
        for name, offset, place in cls._places(draft, factors):
            offsets[name], place.a[:], place.b[:] = offset, factors[name].a, factors[name].b
        row[: len(draft)] = draft
        return offsets

    @classmethod
    def view(cls, row: Tensor, like: Mapping[str, Factors]) -> dict[str, Factors]:
        """What `row` holds, if it is laid out as a slot that was loaded with `like`. From a GPU, that is a copy."""
        return {name: place for name, _, place in cls._places(row.cpu(), like)}

    @staticmethod
    def _places(row: Tensor, like: Mapping[str, Factors]) -> Iterator[tuple[str, int, Factors]]:
        values, end = row.numpy(), 0
        for name, pair in like.items():
            first, end, stack = end, end + pair.a.size + pair.b.size, pair.a.shape[:-2]
            a, b = np.split(values[first:end].reshape(*stack, -1), [pair.rank * pair.a.shape[-1]], axis=-1)
            b = b.reshape(*stack, pair.rank, -1).swapaxes(-1, -2)
            yield name, first, Factors(a.reshape(pair.a.shape), b, pair.scale)
