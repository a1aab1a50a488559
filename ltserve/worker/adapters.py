"""The worker's LRU cache of LoRA adapters: slots on the device, backed by slots in host memory and then by disk."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence

import torch

from ltserve.host import allocator
from ltserve.kernels import device
from ltserve.layers.slots import LoraSlots
from ltserve.package.adapter import AdapterFiles
from ltserve.package.manifest import NativeCode, Projection
from ltserve.spec.errors import LtserveError
from ltserve.spec.request import Adapter
from ltserve.worker.memory import region


class AdapterSlots:
    def __init__(self, projections: Sequence[Projection], slots: int, slot_floats: int, place: torch.device) -> None:
        shape = (slots, slot_floats) if slots else (1, 1)
        self.region = region([4 * shape[0] * shape[1]], place)
        self.slots = LoraSlots(projections, self.region.tensors[0].view(torch.float32).view(shape))
        # Slots by adapter digest, least recently used first. An empty slot is keyed by its own number.
        self.by_digest: OrderedDict[str | int, int] = OrderedDict()
        self.widths: dict[str | int, int] = {}  # of the adapters that take several slots, from theirs on
        self._count = slots
        self.clear()

    def clear(self) -> None:
        self.by_digest, self.widths = OrderedDict((slot, slot) for slot in range(self._count)), {}

    def evict(self, key: str | int) -> None:
        first = self.by_digest.pop(key)
        for slot in reversed(range(first, first + self.widths.pop(key, 1))):
            self.by_digest[slot] = slot
            self.by_digest.move_to_end(slot, last=False)

    def claim(self, digest: str, width: int, kept: Collection[str]) -> int | None:
        """Evicts adapters, oldest first, until `width` consecutive slots are empty. None if `kept` are in the way."""
        evictable = [key for key in reversed(self.by_digest) if isinstance(key, str) and key not in kept]
        while True:
            for first in range(self._count):
                if all(slot in self.by_digest for slot in range(first, first + width)):
                    for slot in range(first, first + width):
                        del self.by_digest[slot]
                    self.by_digest[digest], self.widths[digest] = first, width
                    return first
            if not evictable:
                return None
            self.evict(evictable.pop())

    def replace_oldest(self, digest: str) -> int:
        self.by_digest[digest] = self.by_digest.popitem(last=False)[1]
        return self.by_digest[digest]


class AdapterCache:
    def __init__(self, native: NativeCode, rank: int, slots: int, host_slots: int, slot_floats: int) -> None:
        self.on_device = AdapterSlots(native.ranks[rank].projections, slots, slot_floats, device.current().torch_device)
        self.host = AdapterSlots(native.ranks[rank].projections, host_slots, slot_floats, device.HOST)
        self.slots, self._projections = self.on_device.slots, native.projections
        self.loads = Counter(disk=0, host=0)
        self.lent = False

    def lend(self) -> LoraSlots:
        """Lends the slots to a job that samples from its own adapter, in slot 0. No other can be served meanwhile."""
        self.on_device.clear()
        self.lent = True
        return self.slots

    def admit(self, adapters: Collection[Adapter]) -> dict[Adapter, int | str]:
        """Returns each adapter's slot, or why it could not be loaded. A step never needs more slots than there are."""
        digests, admitted = {adapter.digest for adapter in adapters}, dict[Adapter, int | str]()
        for adapter in adapters:
            if adapter.digest in self.on_device.by_digest:
                self.on_device.by_digest.move_to_end(adapter.digest)
        for adapter in adapters:
            if (slot := self._slot(adapter, digests)) is None:
                self.on_device.clear()  # they then load side by side, with no gaps
                return self.admit(adapters)
            admitted[adapter] = slot
        return admitted

    def _slot(self, adapter: Adapter, in_step: Collection[str]) -> int | str | None:
        on_device, host, digest = self.on_device, self.host, adapter.digest
        if self.lent == bool(adapter.folder):
            return "a job has the adapters' slots" if self.lent else "no job is training this adapter"
        if self.lent or digest in on_device.by_digest:
            return 0 if self.lent else on_device.by_digest[digest]
        if digest not in host.by_digest:
            slot = self._load(adapter, in_step)
            allocator.trim()
            return slot
        (oldest, slot), host_slot = self._oldest(), host.by_digest[digest]
        on_device.slots.swap(slot, host.slots, host_slot)
        host.evict(digest)
        if isinstance(oldest, str):
            host.replace_oldest(oldest)
        self.loads["host"] += 1
        return on_device.replace_oldest(digest)

    def _load(self, adapter: Adapter, in_step: Collection[str]) -> int | str | None:
        on_device, host, slot = self.on_device, self.host, None
        try:
            factors = AdapterFiles.of(adapter).decode(self._projections).factors
            width = on_device.slots.slots_for(factors)
        except (LtserveError, OSError) as error:
            return f"the adapter cannot be loaded: {error}"
        if width > 1:
            if (slot := on_device.claim(adapter.digest, width, in_step)) is None:
                return None
        else:
            oldest, slot = self._oldest()
            if host.by_digest and isinstance(oldest, str):
                on_device.slots.swap(slot, host.slots, host.replace_oldest(oldest))
            on_device.replace_oldest(adapter.digest)
        on_device.slots.load(slot, factors)
        self.loads["disk"] += 1
        return slot

    def _oldest(self) -> tuple[str | int, int]:
        """The next slot to reuse. An adapter of several slots is dropped first, since the host's hold only one."""
        if (key := next(iter(self.on_device.by_digest))) in self.on_device.widths:
            self.on_device.evict(key)
        return next(iter(self.on_device.by_digest.items()))
