"""The LoRA factors in training, as one flat tensor for the optimizer and as an adapter slot for the kernels.

Every rank keeps all of them and takes the same step, which is cheap for a LoRA. So the gradient's norm is global, and a
saved state fits any layout. The kernels read a copy of the rank's own part.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from ltserve.kernels import device
from ltserve.layers.slots import LoraSlots, shard_factors, size_of
from ltserve.package.adapter import Factors
from ltserve.profiling.budget import is_rearranged
from ltserve.spec.memory import Bytes
from ltserve.training.base import LoadedModel

TRAINED, REFERENCE, BASE = 0, 1, -1  # slots


class TrainedFactors:
    def __init__(
        self, base: LoadedModel, start: Mapping[str, Factors], lent: LoraSlots | None, *, with_reference: bool
    ) -> None:
        """If serving has `lent` its slots, as in GRPO, requests read the very factors that are being trained."""
        self._mesh, projections = base.mesh, base.model.projections
        part, zeros = shard_factors(projections, start), partial(torch.zeros, device=device.current().torch_device)
        self.slots = lent or LoraSlots(projections, zeros(1 + with_reference, max(1, size_of(part))))
        self.slots.slots_for(start)  # raises if it does not fit
        self._own_bytes = 0 if lent else self.slots.factors.nbytes
        for slot in range(1 + with_reference):
            self.slots.load(slot, start)
        self.slot_gradient = torch.zeros_like(self.slots.factors[TRAINED])
        self.parameters = self.slots.factors[TRAINED, : size_of(part)]
        self.gradient = self.slot_gradient[: size_of(part)]
        self._rearranged = is_rearranged(self._mesh.layout, projections)
        if not self._rearranged:
            return
        self.parameters, self.gradient = zeros(size_of(start)), zeros(size_of(start))
        LoraSlots.fill(self.parameters, start)
        self._places = zeros(size_of(part), dtype=torch.int64)  # where the slot's values lie in `parameters`
        LoraSlots.fill(self._places, shard_factors(projections, LoraSlots.view(torch.arange(size_of(start)), start)))
        # All the ranks of a stage find the same gradient for a replicated layer, so only the first one's counts.
        copies = {p.name for p in projections if not p.split and self._mesh.layout.tp_rank(self._mesh.rank)}
        pieces = self._filled(self.slot_gradient).split([pair.a.size + pair.b.size for pair in part.values()])
        self._copies = [piece for name, piece in zip(part, pieces, strict=True) if name in copies]

    @property
    def memory(self) -> Bytes:
        rearranged = self._rearranged
        return {
            "adapters": self._own_bytes + (self.parameters.nbytes + self._places.nbytes if rearranged else 0),
            "gradients": self.slot_gradient.nbytes + rearranged * self.gradient.nbytes,
        }

    def reduce_gradients(self) -> None:
        """Sums every rank's `slot_gradient` into `gradient`, waiting for the other ranks."""
        if not self._rearranged:
            return
        for piece in self._copies:
            piece.zero_()
        self.gradient.index_add_(0, self._places, self._filled(self.slot_gradient))
        self.slot_gradient.zero_()
        for piece in self.gradient.split(1 << 18):
            piece.copy_(self._mesh.world.sum(piece))

    def publish(self) -> None:
        """Copies changed `parameters` into the slot that the kernels read."""
        if self._rearranged:
            self._filled(self.slots.factors[TRAINED]).copy_(self.parameters[self._places])

    def _filled(self, row: Tensor) -> Tensor:
        return row[: len(self._places)]
