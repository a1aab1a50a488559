"""Deciding what each step computes. It knows tokens and block ids: no tensors, no text and no clock."""

from collections import deque
from collections.abc import Iterator
from collections.abc import Sequence as Items

from ltserve.engine.blocks import BlockPool
from ltserve.engine.cache import CacheManager
from ltserve.engine.fairness import AdmissionOrder, TokenBudget
from ltserve.engine.sequence import Sequence
from ltserve.spec.errors import GenerationFailed, InvalidRequest, LtserveError
from ltserve.spec.request import Adapter, Output
from ltserve.spec.step import Masks, StepPlan, StepResult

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
        windows: Items[int] = (0,),
        host_blocks: int = 0,
        max_adapters: int = 0,
        stages: int = 1,
        speculate: bool = False,
    ) -> None:
        self._cache = CacheManager(BlockPool(blocks, host_blocks), block_size, windows)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.in_flight: deque[tuple[StepPlan, list[Sequence]]] = deque()
        self.preemptions = 0
        self.max_tokens, self._max_sequences = max_tokens, max_sequences
        self._max_adapters, self._speculate = max_adapters, speculate
        self._stages, self._steps = stages, 0
        self._suspects: list[Sequence] = []  # were in flight when a worker died. Each runs alone, up to its next token
        self._guessing = False  # the step in flight has guesses, so where its sequences stand is not known
        self._portions = TokenBudget()

    @property
    def pool(self) -> BlockPool:
        return self._cache.pool

    def plan(self) -> StepPlan | None:
        """The next step, if one can be sent now."""
        depth = max(STEPS_IN_FLIGHT, self._stages)
        if len(self.in_flight) == depth or (self.in_flight and self._guessing) or not self._make_room():
            return None
        if not self._suspects and not self._admit_waiting():
            return None
        drafts = self._drafts()
        if drafts and self.in_flight:
            return None  # a guess is likely to follow the token on its way; with none in sight, we run ahead as ever
        portions = self._portions.of(self._ready(bool(drafts)), self.max_tokens, queued=bool(self.in_flight))
        members, chunks, spare = list(portions), [], self.max_tokens - sum(portions.values())
        for sequence, count in portions.items():
            # A chunk is cut to the blocks that are free. Nobody is preempted for a longer one, or for a draft.
            draft, start = drafts.get(sequence, [])[:spare], sequence.scheduled
            covered = self._cache.cover(sequence, start + count + len(draft)) - start
            chunks.append(sequence.next_chunk(min(count, covered), draft[: max(0, covered - count)]))
            spare -= max(0, len(chunks[-1].tokens) - count)
        self._guessing = bool(drafts)
        if not (paging := self.pool.paging()) and not chunks:
            return None
        self._steps += 1
        self.in_flight.append((plan := StepPlan(self._steps, chunks, paging), members))
        return plan

    def apply(self, step: StepResult) -> list[tuple[Sequence, Output | LtserveError]]:
        plan, members = self.in_flight.popleft()
        assert step.number == plan.number, "steps run in order"
        events: list[tuple[Sequence, Output | LtserveError]] = []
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
                self._cache.confirm(sequence, chunk.start)
                if output:
                    self._acquit(sequence)
                    guide = None if output.finish_reason else sequence.request.guide
                    fault = guide and guide.advance(output.tokens)
                    events.append((sequence, InvalidRequest(fault) if fault else output))
                    if output.finish_reason or fault:
                        self.finish(sequence)
        return events

    def masks(self) -> Masks | None:
        """To send after each `apply`, and before another plan."""
        plan, members = self.in_flight[0] if self.in_flight else (StepPlan(0, []), [])
        owed = [
            each for each, chunk in zip(members, plan.chunks, strict=True) if chunk.draw and chunk.draw.allowed is None
        ]
        guides = {each.id: each.request.guide for each in owed if each.request.guide and not each.done}
        return Masks({key: guide.allowed([])[0] for key, guide in guides.items()}) if owed else None

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence, for whatever reason and wherever it is."""
        if not sequence.done:
            sequence.done = True
            self._acquit(sequence)
            (self.running if sequence.tables else self.waiting).remove(sequence)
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
            sequence.tables, sequence.in_flight, sequence.draws_in_flight = [], 0, 0
            sequence.rewind(0)
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        self.in_flight.clear()
        self._cache.pool = self.pool.emptied()
        fatal = [sequence for sequence in self.waiting if sequence.losses == MAX_LOSSES]
        for sequence in fatal:
            self.finish(sequence)
        return fatal

    def _make_room(self) -> bool:
        """Gives every running sequence the blocks that it lacks, at the expense of the youngest if need be."""
        lacking = {sequence: counts for sequence in self.running if any(counts := self._cache.lacking(sequence))}
        while sum(map(sum, lacking.values())) > self.pool.free:
            if self.in_flight:
                return False  # those steps name the blocks that we would take, and may free others
            self._preempt(victim := max(reversed(self.running), key=lambda sequence: sequence.request.background))
            lacking.pop(victim, None)
        for sequence, counts in lacking.items():
            self._cache.grow(sequence, counts)
        return True

    def _preempt(self, victim: Sequence) -> None:
        self.running.remove(victim)
        self._release(victim)
        victim.rewind(0)
        self.waiting.appendleft(victim)
        self.preemptions += 1

    def _drafts(self) -> dict[Sequence, list[int]]:
        most = SPECULATIVE_TOKENS // len(self.running) - 1 if self._speculate and self.running else 0
        return {sequence: draft for sequence in self.running if most > 0 and (draft := sequence.propose(most))}

    def _ready(self, guessing: bool) -> list[Sequence]:
        """Those that the next step may take, oldest first."""
        ready = [sequence for sequence in (self._on_trial() if self._suspects else self.running) if sequence.gap]
        if self._stages == 1:
            return ready
        ready = [each for each in ready if not each.draws_in_flight]  # the first stage cannot fill in the last's token
        # Each stage should have a step to run. But a step with guesses flies alone, so it takes everyone.
        most = None if guessing else -(-len(self.running) // self._stages)
        return sorted(ready, key=lambda each: each.request.background)[:most]

    def _admit_waiting(self) -> bool:
        """False if one must make room for another, and cannot while it is in flight."""
        passed: set[int] = set()
        while self.waiting and (sequence := self._next(standing := AdmissionOrder(self.running), passed)):
            holder = self._slot_holder(sequence)
            if (cached := self._cached(sequence)) is None:
                passed.add(id(sequence.request.prompt))
            elif not holder and len(self.running) < self._max_sequences and self._admit(sequence, cached):
                self._portions.admitted(sequence)
            elif not (rival := holder or standing.rival(sequence)):
                break
            elif rival.in_flight:
                return False
            else:
                self._preempt(rival)
        return True

    def _on_trial(self) -> Iterator[Sequence]:
        suspect = self._suspects[0]
        if not suspect.tables and ((cached := self._cached(suspect)) is None or not self._admit(suspect, cached)):
            yield from self.running  # until they have made room
        elif all(members == [suspect] for _, members in self.in_flight):
            yield suspect

    def _acquit(self, sequence: Sequence) -> None:
        if sequence in self._suspects:
            self._suspects.remove(sequence)

    def _next(self, standing: AdmissionOrder, passed: set[int]) -> Sequence | None:
        """While the first in line waits for an adapter slot, only the base's requests pass it: they keep none busy."""
        line = [sequence for sequence in self.waiting if id(sequence.request.prompt) not in passed]
        if (first := standing.first(line)) and first.request.adapter:
            others = self._adapters(background=first.request.background) - {first.request.adapter}
            if len(others) >= self._max_adapters:
                return standing.first(sequence for sequence in line if not sequence.request.adapter)
        return first

    def _adapters(self, *, background: bool) -> set[Adapter | None]:
        """That are running, with or without those of background work."""
        return {each.request.adapter for each in self.running if background or not each.request.background} - {None}

    def _slot_holder(self, sequence: Sequence) -> Sequence | None:
        """Background work that must leave before `sequence` can have an adapter slot."""
        if (
            not (adapter := sequence.request.adapter)
            or len(self._adapters(background=True) - {adapter}) < self._max_adapters
        ):
            return None
        spare = self._adapters(background=True) - self._adapters(background=False) - {adapter}
        return next(each for each in reversed(self.running) if each.request.adapter in spare)

    def _cached(self, sequence: Sequence) -> int | None:
        """How many of its blocks the prefix cache has. None if the next is on its way, as for another choice."""
        cached = self._cache.cached_blocks(sequence)
        peers = (other for other in self.running if other.request.background <= sequence.request.background)
        return None if any(self._cache.is_computing_next(other, sequence, cached) for other in peers) else cached

    def _admit(self, sequence: Sequence, cached: int) -> bool:
        if not self._cache.admit(sequence, cached):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.confirmed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _release(self, sequence: Sequence) -> None:
        """The one way that blocks go back, and only once no step names them."""
        if not sequence.in_flight:
            self._cache.release(sequence)
