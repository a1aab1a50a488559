"""Who holds each KV block. The free list is the prefix cache, and what it evicts moves to the host's pool."""

from collections import OrderedDict

from ltserve.spec.step import BlockCopy, PagingPlan


class BlockPool:
    def __init__(self, size: int, host_size: int = 0) -> None:
        self.size = self.limit = size  # blocks from `limit` on are lent out, or will be once they are released
        self.used = self.most_used = self.most_cached = self.restored = 0
        self._references = [0] * size
        # Taken from the front: blocks that hold nothing worth keeping, then cached ones, least recently used first.
        # Emptied blocks go before those never used, so memory is touched only when the pool really grows.
        self._free = OrderedDict.fromkeys(range(size))
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self.cached = 0  # of the free ones
        # Places by key, least recently used first. An empty place goes by its number.
        self._host: OrderedDict[bytes | int, int] = OrderedDict((place, place) for place in range(host_size))
        self._moves: list[BlockCopy] = []
        self._overdue = 0  # in use beyond the limit
        self.kept = size  # as the worker was last told

    @property
    def free(self) -> int:
        return len(self._free)

    def emptied(self) -> "BlockPool":
        """For a new worker."""
        pool = BlockPool(self.size, len(self._host))
        pool.most_used, pool.most_cached, pool.restored = self.most_used, self.most_cached, self.restored
        pool.resize(self.limit)
        return pool

    def has(self, key: bytes) -> bool:
        return key in self._blocks or key in self._host

    def cost(self, keys: list[bytes], new: int) -> int:
        """How many blocks `acquire` would take off the free list."""
        return new + sum(key not in self._blocks or self._blocks[key] in self._free for key in keys)

    def acquire(self, keys: list[bytes], new: int) -> list[int]:
        """References the blocks with those contents, followed by `new` empty ones."""
        # Both are taken out of harm's way before anything is evicted.
        away = {key: self._host.pop(key) for key in keys if key not in self._blocks}
        for key in keys:
            if key not in away and self._blocks[key] in self._free:
                del self._free[self._blocks[key]]
                self.cached -= 1
        for key, place in away.items():
            self.publish(block := self._take(), key)
            self._moves.append(BlockCopy(block, place, to_host=False))
            self._host[key] = place
        blocks = [self._blocks[key] for key in keys] + [self._take() for _ in range(new)]
        for block in blocks:
            self.used += not self._references[block]
            self._references[block] += 1
        self.most_used, self.restored = max(self.most_used, self.used), self.restored + len(away)
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Makes a full block findable, unless another with the same contents already is."""
        if key not in self._blocks and block < self.limit:
            self._blocks[key], self._keys[block] = block, key

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a sequence's tail is evicted before its head, without which it is useless
            self._references[block] -= 1
            if self._references[block]:
                continue
            self.used -= 1
            if block >= self.limit:
                self._overdue -= 1
            else:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._keys)
                self.cached += block in self._keys
        self.most_cached = max(self.most_cached, self.cached)

    def resize(self, limit: int) -> None:
        for block in range(limit, self.limit):
            if self._references[block]:
                self._overdue += 1
            else:
                del self._free[block]
                self.cached -= block in self._keys
            self._evict(block)  # in use too, or a prompt that all share would keep it for ever
        for block in reversed(range(self.limit, limit)):
            if self._references[block]:
                self._overdue -= 1
            else:
                self._free[block] = None
                self._free.move_to_end(block, last=False)
        self.limit = limit

    def paging(self) -> PagingPlan | None:
        """What the worker must do before its next step. Each call's result must reach it."""
        kept = max(self.limit, self.kept) if self._overdue else self.limit
        if not self._moves and kept == self.kept:
            return None
        moves, self._moves, self.kept = self._moves, [], kept
        return PagingPlan(moves, kept)

    def _take(self) -> int:
        block, _ = self._free.popitem(last=False)
        self.cached -= block in self._keys
        self._evict(block)
        return block

    def _evict(self, block: int) -> None:
        if (key := self._keys.pop(block, None)) is None:
            return
        del self._blocks[key]
        if key in self._host:
            self._host.move_to_end(key)
        elif self._host:
            self._host[key] = self._host.popitem(last=False)[1]
            self._moves.append(BlockCopy(block, self._host[key], to_host=True))
