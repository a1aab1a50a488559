"""Deciding what each step computes. It knows tokens and block ids: no tensors, no text and no clock."""

from collections import deque
from collections.abc import Iterator

from ltserve.engine.blocks import BlockPool
from ltserve.engine.sequence import Sequence
from ltserve.spec.errors import GenerationFailed
from ltserve.spec.request import Output
from ltserve.spec.step import Chunk, StepPlan, StepResult

STEPS_IN_FLIGHT = 2
"""One runs and one waits, so the worker never waits for us. PENDING can reach back no further. A pipeline has one
for each stage, and no PENDING.
"""

SPECULATIVE_TOKENS = 8
"""In a step with guesses. Up to about here they ride on weights that must be read anyway; beyond, they cost."""

MAX_LOSSES = 2
"""A sequence that workers keep dying on would otherwise be retried for ever. Only steps that it ran alone count."""


class Scheduler:
    def __init__(
        self,
        *,
        blocks: int,
        block_size: int,
        max_tokens: int,
        max_sequences: int,
        host_blocks: int = 0,
        max_adapters: int = 0,
        stages: int = 1,
        speculate: bool = False,
    ) -> None:
        self.pool = BlockPool(blocks, host_blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.in_flight: deque[tuple[StepPlan, list[Sequence]]] = deque()
        self.preemptions = 0
        self._block_size, self.max_tokens, self._max_sequences = block_size, max_tokens, max_sequences
        self._max_adapters, self._speculate = max_adapters, speculate
        self._stages, self._steps = stages, 0
        self._suspects: list[Sequence] = []  # were in flight when a worker died. Each runs alone, up to its next token
        self._guessing = False  # the step in flight has guesses, so where its sequences stand is not known

    def plan(self) -> StepPlan | None:
        """The next step, if one can be sent now."""
        depth = max(STEPS_IN_FLIGHT, self._stages)
        if len(self.in_flight) == depth or (self.in_flight and self._guessing) or not self._make_room():
            return None
        drafts = self._drafts()
        if drafts and self.in_flight:
            return None  # a guess is likely to follow the token on its way; with none in sight, we run ahead as ever
        self._guessing = bool(drafts)
        budget = self.max_tokens
        members: list[Sequence] = []
        chunks: list[Chunk] = []
        # Each stage of a pipeline should have a step to run, and a sequence can be in only one of them.
        # A step with guesses flies alone, so it takes everyone.
        most = -(-min(len(self.running) + len(self.waiting), self._max_sequences) // (1 if drafts else self._stages))
        for sequence in self._on_trial() if self._suspects else self._candidates():
            if self._stages > 1 and sequence.draws_in_flight:
                continue  # its token is the last stage's, and the first cannot fill it in
            if count := min(sequence.length - sequence.scheduled, budget):
                members.append(sequence)
                chunks.append(
                    sequence.next_chunk(count, self._fit(sequence, drafts.get(sequence, [])[: budget - count]))
                )
                if not (budget := budget - len(chunks[-1].tokens)) or len(chunks) == most:
                    break
        if not (paging := self.pool.paging()) and not chunks:
            return None
        self._steps += 1
        self.in_flight.append((plan := StepPlan(self._steps, chunks, paging), members))
        return plan

    def apply(self, step: StepResult) -> list[tuple[Sequence, Output | GenerationFailed]]:
        plan, members = self.in_flight.popleft()
        assert step.number == plan.number, "steps run in order"
        events: list[tuple[Sequence, Output | GenerationFailed]] = []
        for i, (sequence, chunk, result) in enumerate(zip(members, plan.chunks, step.chunks, strict=True)):
            sequence.in_flight -= 1
            sequence.draws_in_flight -= chunk.draw is not None
            if sequence.done:
                self._release(sequence)
            elif i in step.faults:
                events.append((sequence, GenerationFailed(step.faults[i])))
                self.finish(sequence)
            elif not result.finite and chunk.draw and chunk.draw.draft:
                sequence.drafter = None  # a wrong guess may be to blame, and guesses must not change the outcome
                sequence.rewind(chunk.start)
            elif not result.finite:
                events.append(
                    (sequence, GenerationFailed("the model computed NaN or infinite values for this request"))
                )
                self.finish(sequence)
            else:
                output = sequence.accept(chunk, result)
                for block in range(chunk.start // self._block_size, sequence.confirmed // self._block_size):
                    self.pool.publish(sequence.blocks[block], sequence.block_key(block, self._block_size))
                if output:
                    self._acquit(sequence)
                    events.append((sequence, output))
                    if output.finish_reason:
                        self.finish(sequence)
        return events

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence, for whatever reason and wherever it is."""
        if not sequence.done:
            sequence.done = True
            self._acquit(sequence)
            (self.running if sequence.blocks else self.waiting).remove(sequence)
            self._release(sequence)

    @property
    def present(self) -> list[Sequence]:
        """In the steps in flight."""
        return list(dict.fromkeys(member for _, members in self.in_flight for member in members))

    def shed(self) -> bool:
        """Halves the steps from now on, if they can be smaller."""
        before, self.max_tokens = self.max_tokens, max(1, self.max_tokens // 2)
        self._max_sequences = min(self._max_sequences, self.max_tokens)
        return self.max_tokens < before

    def forget_worker(self, *, blame: bool = True) -> list[Sequence]:
        """Its pages and steps are gone. Every sequence starts again from its tokens, but for those returned."""
        if len(present := self.present) == 1 and blame:
            present[0].losses += 1
        self._suspects += (sequence for sequence in present if not sequence.done and sequence not in self._suspects)
        for sequence in *self.running, *present:
            sequence.blocks, sequence.in_flight, sequence.draws_in_flight = [], 0, 0
            sequence.rewind(0)
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        self.in_flight.clear()
        self.pool = self.pool.emptied()
        fatal = [sequence for sequence in self.waiting if sequence.losses == MAX_LOSSES]
        for sequence in fatal:
            self.finish(sequence)
        return fatal

    def _make_room(self) -> bool:
        """Gives every running sequence the blocks that it lacks, at the expense of the youngest if need be."""
        while sum(map(self._lacking, self.running)) > self.pool.free:
            if self.in_flight:
                return False  # those steps name the blocks that we would take, and may free others
            victim = self.running.pop()
            self._release(victim)
            victim.rewind(0)
            self.waiting.appendleft(victim)
            self.preemptions += 1
        for sequence in self.running:
            if lacking := self._lacking(sequence):
                sequence.blocks += self.pool.acquire([], lacking)
        return True

    def _drafts(self) -> dict[Sequence, list[int]]:
        most = SPECULATIVE_TOKENS // len(self.running) - 1 if self._speculate and self.running else 0
        return {sequence: draft for sequence in self.running if most > 0 and (draft := sequence.propose(most))}

    def _fit(self, sequence: Sequence, draft: list[int]) -> list[int]:
        """As much of `draft` as has blocks. Nobody is preempted for a guess."""
        if draft:
            sequence.blocks += self.pool.acquire([], min(self._lacking(sequence, len(draft)), self.pool.free))
        return draft[: len(sequence.blocks) * self._block_size - sequence.length]

    def _candidates(self) -> Iterator[Sequence]:
        """Oldest first. Only the youngest can be short of a whole prompt, so no stream waits behind a prefill."""
        yield from self.running
        while len(self.running) < self._max_sequences and (sequence := self._next()) and self._admit(sequence):
            self.waiting.remove(sequence)
            self.running.append(sequence)
            yield sequence

    def _on_trial(self) -> Iterator[Sequence]:
        suspect = self._suspects[0]
        if not suspect.blocks:
            if not self._admit(suspect):
                yield from self.running  # until they have made room
                return
            self.waiting.remove(suspect)
            self.running.append(suspect)
        if all(members == [suspect] for _, members in self.in_flight):
            yield suspect

    def _acquit(self, sequence: Sequence) -> None:
        if sequence in self._suspects:
            self._suspects.remove(sequence)

    def _next(self) -> Sequence | None:
        """While the first in line waits for an adapter slot, only the base's requests pass it: they keep none busy."""
        if not self.waiting:
            return None
        if adapter := self.waiting[0].request.adapter:
            others = {sequence.request.adapter for sequence in self.running} - {None, adapter}
            if len(others) >= self._max_adapters:
                return next((sequence for sequence in self.waiting if not sequence.request.adapter), None)
        return self.waiting[0]

    def _admit(self, sequence: Sequence) -> bool:
        size = self._block_size
        shared: list[bytes] = []
        for i in range(sequence.reusable // size):
            key = sequence.block_key(i, size)
            if not self.pool.has(key):
                if any(self._is_computing(other, i, key) for other in self.running):
                    return False  # such as another choice for the same prompt: it will be cached in a step or two
                break
            shared.append(key)
        # Blocks for the whole prompt at once, or a long one might be preempted again and again near its end.
        new = self._lacking(sequence) - len(shared)
        if self.pool.cost(shared, new) > self.pool.free:
            return False
        sequence.blocks = self.pool.acquire(shared, new)
        sequence.rewind(len(shared) * size)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.confirmed
        return True

    def _is_computing(self, sequence: Sequence, block: int, key: bytes) -> bool:
        end = (block + 1) * self._block_size
        return (
            sequence.confirmed < end <= len(sequence.request.prompt)
            and sequence.block_key(block, self._block_size) == key
        )

    def _release(self, sequence: Sequence) -> None:
        """The one way that blocks go back, and only once no step names them."""
        if not sequence.in_flight:
            self.pool.release(sequence.blocks)
            sequence.blocks = []

    def _lacking(self, sequence: Sequence, extra: int = 0) -> int:
        return max(0, -(-(sequence.length + extra) // self._block_size) - len(sequence.blocks))
