"""Which adapter is in which slot. A step names its adapters, and those not here replace the least recently used."""

from collections import OrderedDict
from collections.abc import Collection

import torch

from ltserve.layers.slots import Slots
from ltserve.package.adapter import AdapterFiles
from ltserve.package.manifest import Native
from ltserve.spec.errors import LtserveError
from ltserve.spec.request import Adapter
from ltserve.worker.memory import allocate


class AdapterCache:
    def __init__(self, native: Native, rank: int, slots: int, slot_floats: int) -> None:
        shape = max(1, slots), max(1, slot_floats)
        (space,) = allocate([4 * shape[0] * shape[1]])
        self.slots = Slots(native.ranks[rank].projections, space.view(torch.float32).view(shape))
        self._projections = native.projections
        self._held: OrderedDict[str | int, int] = OrderedDict((slot, slot) for slot in range(slots))  # by digest

    def admit(self, adapters: Collection[Adapter]) -> dict[Adapter, int | str]:
        """Each one's slot, or why it could not be loaded. The scheduler never names more than there are slots."""
        for adapter in adapters:
            if adapter.digest in self._held:
                self._held.move_to_end(adapter.digest)
        return {adapter: self._slot(adapter) for adapter in adapters}

    def _slot(self, adapter: Adapter) -> int | str:
        if adapter.digest not in self._held:
            oldest, slot = next(iter(self._held.items()))
            try:
                self.slots.load(slot, AdapterFiles.of(adapter).decode(self._projections).factors)
            except (LtserveError, OSError) as error:
                return f"the adapter cannot be loaded: {error}"
            del self._held[oldest]
            self._held[adapter.digest] = slot
        return self._held[adapter.digest]
