"""The cache manager: which blocks each sequence holds, for every kind of layer state. See `spec/state.py`."""

from collections.abc import Sequence as Items
from itertools import islice
from typing import NamedTuple

from ltserve.engine.blocks import BlockPool
from ltserve.engine.drafts import Draft
from ltserve.engine.sequence import Sequence
from ltserve.engine.snapshots import RecurrentStates
from ltserve.spec.state import blocks_held, first_block
from ltserve.spec.step import BlockTable, Chunk


class CacheHit(NamedTuple):
    """Lengths of a sequence's prefix, in blocks."""

    cached: int  # what it can reuse
    kv: int  # what has its keys and values cached; a recurrent state may lack a snapshot there


class CacheManager:
    """A full-attention group holds blocks for the whole sequence. A sliding-window group holds them for one window, and
    for a longer chunk if any are free. Blocks that leave the window stay in the prefix cache until they are evicted.
    """

    def __init__(self, pool: BlockPool, block_size: int, windows: Items[int], slot_blocks: int = 0) -> None:
        """`windows` has each cache group's window, or 0 for full attention."""
        self.pool, self._block_size, self._windows = pool, block_size, windows
        self._states = RecurrentStates(pool, block_size, slot_blocks) if slot_blocks else None
        self.restored_tokens = 0

    @property
    def snapshots_taken(self) -> int:
        return self._states.snapshots_taken if self._states else 0

    def look_up(self, sequence: Sequence) -> CacheHit:
        """Finds the longest prefix that the sequence can reuse from the prefix cache."""
        lengths = self._cached_lengths(sequence)
        if not (states := self._states):
            return CacheHit(lengths[-1], lengths[-1])
        held = sum(blocks_held(sequence.length, window, self._block_size) for window in self._windows)
        fits = held + 2 * states.slot_blocks <= self.pool.limit  # its first step reads one slot and writes another
        usable = (n for n in reversed(lengths) if fits and n and states.has_snapshot(sequence, n * self._block_size))
        return CacheHit(next(usable, 0), lengths[-1])

    def is_computing_next(self, other: Sequence, sequence: Sequence, hit: CacheHit) -> bool:
        """Whether `other` is about to put into the cache what `sequence` needs after its `hit`."""
        size, end = self._block_size, (hit.kv + 1) * self._block_size
        return (
            end <= sequence.reusable
            and other.computed < end <= len(other.request.prompt)
            and other.block_key(hit.kv, size) == sequence.block_key(hit.kv, size)
        ) or bool(self._states and self._states.will_snapshot(other, sequence, hit.cached * size))

    def admit(self, sequence: Sequence, hit: CacheHit) -> bool:
        """Allocates the sequence's cached prefix and every block that its prompt needs, or else nothing.

        Allocating step by step could get a long prompt preempted again and again near its end.
        """
        cached, states = hit.cached, self._states
        firsts, tokens = self._first_blocks(cached), cached * self._block_size
        keys = [self._key(sequence, group, i) for group, first in enumerate(firsts) for i in range(first, cached)]
        groups = zip(firsts, self._windows, strict=True)
        new = [
            self._needed_end(sequence.length, sequence.least_end(tokens), first, window) - cached
            for first, window in groups
        ]
        all_keys = keys + (states.keys(sequence, tokens) if states and cached else [])
        slot = states.slot_blocks if states else 0
        spare = slot if self.pool.used and not cached else 0  # for a snapshot, or a busy server would never take one
        if self.pool.cost(all_keys, sum(new) + slot) + spare > self.pool.free:
            return False
        self.restored_tokens += self.pool.count_offloaded(keys) * self._block_size // len(self._windows)
        blocks = self.pool.acquire(all_keys, sum(new) + slot)
        shared, empty = iter(blocks[: len(all_keys)]), iter(blocks[len(all_keys) :])
        sequence.tables = [
            BlockTable(first, [*islice(shared, cached - first), *islice(empty, count)])
            for first, count in zip(firsts, new, strict=True)
        ]
        sequence.rewind(tokens)
        if states:
            states.admit(sequence, list(empty), list(shared), hit.kv * self._block_size)
        return True

    def next_chunk(self, sequence: Sequence, count: int, draft: Draft) -> Chunk:
        """Schedules up to `count` tokens and the draft. No sequence is preempted for them: the free blocks cut both."""
        covered = self.allocate_up_to(sequence, sequence.scheduled + count + len(draft.tokens)) - sequence.scheduled
        count = min(count, covered)
        draft = draft.cut(covered - count if count == sequence.unscheduled else 0)
        source, saves = self._states.plan(sequence, sequence.scheduled + count) if self._states else (b"", [])
        return sequence.next_chunk(count, draft, source, saves)

    def blocks_needed(self, sequence: Sequence) -> list[int]:
        """For each group, how many more blocks a running sequence must have before it can go on."""
        length, least_end = sequence.length, sequence.least_end(sequence.scheduled)
        return [
            max(0, self._needed_end(length, least_end, table.first, window) - table.end)
            for table, window in zip(sequence.tables, self._windows, strict=True)
        ]

    def grow(self, sequence: Sequence, counts: list[int]) -> None:
        for table, count in zip(sequence.tables, counts, strict=True):
            if count:
                table.blocks += self.pool.acquire([], count)

    def allocate_up_to(self, sequence: Sequence, tokens: int) -> int:
        """Allocates blocks for the first `tokens` tokens while any are free. Returns how many tokens have blocks."""
        while (end := min(table.end for table in sequence.tables)) * self._block_size < tokens:
            if sum(counts := [int(table.end == end) for table in sequence.tables]) > self.pool.free:
                return end * self._block_size
            self.grow(sequence, counts)
        return tokens

    def commit(self, sequence: Sequence, start: int) -> None:
        """Caches the blocks that a step from position `start` has filled, and frees those that left the window."""
        for group, (table, window) in enumerate(zip(sequence.tables, self._windows, strict=True)):
            for block in range(start // self._block_size, sequence.computed // self._block_size):
                self.pool.publish(table.blocks[block - table.first], self._key(sequence, group, block))
            # A step in flight may still list them, but it begins later and so does not read them.
            if expired := first_block(sequence.computed, window, self._block_size) - table.first:
                self.pool.release(table.blocks[:expired])
                table.first, table.blocks = table.first + expired, table.blocks[expired:]
        if self._states:
            self._states.commit(sequence)

    def release(self, sequence: Sequence) -> None:
        for table in sequence.tables:
            self.pool.release(table.blocks)
        if self._states:
            self._states.release(sequence)
        sequence.forget_blocks()

    def _cached_lengths(self, sequence: Sequence) -> list[int]:
        """The lengths, in blocks, of the prefixes whose keys and values are cached, from 0 upwards."""
        lengths, missing = [0], [-1] * len(self._windows)  # each group's latest block that is not cached
        for block in range(sequence.reusable // self._block_size):
            for group, window in enumerate(self._windows):
                if not self.pool.has(self._key(sequence, group, block)):
                    if not window:
                        return lengths
                    missing[group] = block
            if all(latest < first for latest, first in zip(missing, self._first_blocks(block + 1), strict=True)):
                lengths.append(block + 1)
        return lengths

    def _needed_end(self, length: int, least_end: int, first: int, window: int) -> int:
        """The index up to which a group must have blocks: enough for a whole window, and for the next chunk."""
        size = self._block_size
        return min(-(-length // size), max(first + blocks_held(length, window, size), -(-least_end // size)))

    def _first_blocks(self, blocks: int) -> list[int]:
        """For each group, the earliest block that is read by the first token after a prefix of `blocks` blocks."""
        return [first_block(blocks * self._block_size, window, self._block_size) for window in self._windows]

    def _key(self, sequence: Sequence, group: int, block: int) -> bytes:
        return sequence.block_key(block, self._block_size) + group.to_bytes(2)
