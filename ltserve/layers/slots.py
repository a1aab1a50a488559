"""Fixed adapter slots, in the layout that `ops.linear` reads. No graph depends on their number or size."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ltserve.kernels import ops
from ltserve.package.adapter import Factors
from ltserve.package.manifest import Projection
from ltserve.spec.errors import LtserveError


def shard_factors(projections: Sequence[Projection], factors: Mapping[str, Factors]) -> dict[str, Factors]:
    """Returns this rank's factors: part of A and all of B in a row-parallel layer, and the reverse otherwise."""
    adapted = (projection for projection in projections if projection.in_peft.name in factors)
    return {projection.name: _shard(factors[projection.in_peft.name], projection) for projection in adapted}


def _shard(pair: Factors, at: Projection) -> Factors:
    experts = slice(at.first_expert, at.first_expert + at.experts) if at.kind == "experts" else slice(None)
    if per_head := at.per_head:  # every head gets its own rows of B, and a copy of A
        rows = slice(per_head.first_row, per_head.first_row + (at.inputs if per_head.transposed else at.outputs))
        b = pair.b.reshape(per_head.heads, -1, pair.rank)[experts, rows]
        a = np.broadcast_to(pair.a, (len(b), *pair.a.shape))
        return Factors(*((b.swapaxes(1, 2), a.swapaxes(1, 2)) if per_head.transposed else (a, b)), pair.scale)
    a, b = pair.a[experts], pair.b[experts]
    if at.rows:
        b = np.concatenate([b[..., slice(*rows), :] for rows in at.rows], axis=-2)
    return Factors(a[..., at.first_input :][..., : at.inputs], b, pair.scale)


def size_of(factors: Mapping[str, Factors]) -> int:
    return sum(pair.a.size + pair.b.size for pair in factors.values())


class LoraSlots:
    """Holds one adapter in each row of the float32 `factors`. `entries` says where each projection's A and B are.

    An adapter that is larger than a row runs on into the next rows.
    """

    def __init__(self, projections: Sequence[Projection], factors: Tensor) -> None:
        self.factors = factors
        self._projections = projections
        self._entries = np.zeros((len(factors), len(projections)), ops.LORA_ENTRY)
        self.host_entries = torch.from_numpy(self._entries.view(np.int32).reshape(*self._entries.shape, ops.LORA_WORDS))
        self.entries = self.host_entries.to(factors.device)  # on a CPU this is `host_entries` itself

    def choose(self, slots: Tensor) -> ops.Adapters:
        """Returns the kernels' adapter arguments, given each token's slot. Slot -1 means no adapter."""
        return ops.Adapters(slots, self.factors, self.entries)

    def slots_for(self, factors: Mapping[str, Factors]) -> int:
        """How many consecutive slots the adapter takes. Raises if there are not so many."""
        if (size := size_of(shard_factors(self._projections, factors))) > self.factors.numel():
            raise LtserveError(f"the adapter has {size} values, and the slots hold {self.factors.numel()}")
        return max(1, math.ceil(size / self.factors.shape[1]))

    def swap(self, slot: int, other: "LoraSlots", other_slot: int) -> None:
        for mine, theirs in (self.factors, other.factors), (self.host_entries, other.host_entries):
            # Swapping in chunks needs no third slot.
            for a, b in zip(mine[slot].split(1 << 16), theirs[other_slot].split(1 << 16), strict=True):
                a[:], b[:] = b.clone(), a.clone()
        self.entries[slot], other.entries[other_slot] = self.host_entries[slot], other.host_entries[other_slot]

    def load(self, slot: int, factors: Mapping[str, Factors]) -> None:
        """Copies this rank's shard of an adapter into `slot`."""
        factors = shard_factors(self._projections, factors)
        offsets = self.fill(self.factors[slot:].view(-1), factors)
        self._entries[slot] = 0
        for i, projection in enumerate(self._projections):
            if pair := factors.get(projection.name):
                entry = offsets[projection.name], pair.rank, projection.column, projection.outputs, pair.scale
                self._entries[slot, i] = entry
        self.entries[slot] = self.host_entries[slot]

    @classmethod
    def fill(cls, row: Tensor, factors: Mapping[str, Factors]) -> dict[str, int]:
        """Writes the factors into `row`, and returns each pair's offset."""
        staging = row if row.is_cpu else torch.empty(size_of(factors), dtype=row.dtype)
        offsets = {}
        for name, offset, view in cls._views(staging, factors):
            offsets[name], view.a[:], view.b[:] = offset, factors[name].a, factors[name].b
        row[: len(staging)] = staging
        return offsets

    @classmethod
    def view(cls, row: Tensor, like: Mapping[str, Factors]) -> dict[str, Factors]:
        """Views `row` as factors with the shapes of `like`. A row on a GPU is copied to the host."""
        return {name: view for name, _, view in cls._views(row.cpu(), like)}

    @staticmethod
    def matrix_shapes(factors: Mapping[str, Factors]) -> Iterator[tuple[int, int]]:
        """The shapes of the matrices in a row, in order: for each projection or expert, A and the transpose of B."""
        for pair in factors.values():
            yield from [(pair.rank, pair.a.shape[-1]), (pair.rank, pair.b.shape[-2])] * math.prod(pair.a.shape[:-2])

    @staticmethod
    def _views(row: Tensor, like: Mapping[str, Factors]) -> Iterator[tuple[str, int, Factors]]:
        values, end = row.numpy(), 0
        for name, pair in like.items():
            first, end, stack = end, end + pair.a.size + pair.b.size, pair.a.shape[:-2]
            a, b = np.split(values[first:end].reshape(*stack, -1), [pair.rank * pair.a.shape[-1]], axis=-1)
            b = b.reshape(*stack, pair.rank, -1).swapaxes(-1, -2)
            yield name, first, Factors(a.reshape(pair.a.shape), b, pair.scale)
