"""Who holds each KV block. The free list is the prefix cache."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._references = [0] * size
        # Taken from the front: blocks that hold nothing worth keeping, then cached ones, least recently used first.
        # Emptied blocks go before those never used, so memory is touched only when the pool really grows.
        self._free = OrderedDict.fromkeys(range(size))
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, key: bytes) -> int | None:
        return self._blocks.get(key)

    def cost(self, shared: list[int], new: int) -> int:
        """How many blocks `acquire` would take off the free list."""
        return new + sum(block in self._free for block in shared)

    def acquire(self, shared: list[int], new: int) -> list[int]:
        """References the cached blocks `shared`, followed by `new` empty ones."""
        for block in shared:
            self._free.pop(block, None)
        blocks = shared + [self._evict() for _ in range(new)]
        for block in blocks:
            self._references[block] += 1
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Makes a full block findable, unless another with the same contents already is."""
        if key not in self._blocks:
            self._blocks[key], self._keys[block] = block, key

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a sequence's tail is evicted before its head, without which it is useless
            self._references[block] -= 1
            if not self._references[block]:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._keys)

    def _evict(self) -> int:
        block, _ = self._free.popitem(last=False)
        if block in self._keys:
            del self._blocks[self._keys.pop(block)]
        return block
