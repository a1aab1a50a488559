"""Decides what each step computes. It deals in tokens and block ids: no tensors, no text and no clock.

`plan` allocates blocks, admits waiting sequences and builds the next step. `apply` takes in that step's result.
"""

from collections import deque
from collections.abc import Iterator
from collections.abc import Sequence as Items

from ltserve.engine.blocks import BlockPool
from ltserve.engine.cache import CacheHit, CacheManager
from ltserve.engine.drafts import Draft
from ltserve.engine.fairness import AdmissionOrder, TokenBudget
from ltserve.engine.sequence import Sequence
from ltserve.engine.speculation import Speculator
from ltserve.spec.errors import GenerationFailed, InvalidRequest, LtserveError
from ltserve.spec.request import Adapter, Output
from ltserve.spec.step import Chunk, ChunkResult, Masks, StepPlan, StepResult

STEPS_IN_FLIGHT = 2
"""One step runs while the next is queued, so the worker never waits for the scheduler. PENDING reaches back only one
step, so there can be no more. Pipeline parallelism has a step in flight for each stage, and does not use PENDING.
"""

MAX_CRASHES = 2
"""A sequence fails once this many workers have crashed on steps that it ran alone, or it would be retried for ever."""


class Scheduler:
    def __init__(
        self,
        *,
        blocks: int,
        block_size: int,
        max_tokens: int,
        max_sequences: int,
        windows: Items[int] = (0,),
        slot_blocks: int = 0,
        host_blocks: int = 0,
        max_adapters: int = 0,
        stages: int = 1,
        speculator: Speculator | None = None,
        image_tokens: int = 0,
    ) -> None:
        """A step may exceed `max_tokens` by `image_tokens`, to finish an image whose tokens see each other."""
        self.cache = CacheManager(BlockPool(blocks, host_blocks), block_size, windows, slot_blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.in_flight: deque[tuple[StepPlan, list[Sequence]]] = deque()
        self.preemptions = self.most_running = 0
        self.max_tokens, self._max_sequences = max_tokens, max_sequences
        self._max_adapters, self._speculator = max_adapters, speculator
        self._stages, self._steps, self._image_tokens = stages, 0, image_tokens
        self._suspects: list[Sequence] = []  # in flight at a crash; each runs alone until its next token
        self._speculating = False  # the latest step makes or verifies draft tokens, so the next positions are unknown
        self._budget = TokenBudget()

    @property
    def pool(self) -> BlockPool:
        return self.cache.pool

    def plan(self) -> StepPlan | None:
        """The next step, if one can be sent now."""
        depth = max(STEPS_IN_FLIGHT, self._stages)
        if len(self.in_flight) == depth or (self.in_flight and self._speculating) or not self._make_room():
            return None
        if not self._suspects and not self._admit_waiting():
            return None
        ready, drafts = self._ready(), {}
        if speculator := None if self._suspects else self._speculator:
            if any(sequence.samples_in_flight for sequence in ready):
                if speculator.is_worth_waiting(ready):
                    return None
            elif not self.in_flight and (requests := speculator.ask_model(ready)):
                return self._send(StepPlan(self._steps + 1, [], drafts=requests), [])
            else:
                drafts = speculator.choose(ready)
        counts = self._budget.allocate(ready, self.max_tokens, queued=bool(self.in_flight))
        if self._image_tokens:
            counts = self._with_whole_images(ready, counts)
        chunks, spare = [], max(0, self.max_tokens - sum(counts.values()))
        for sequence, count in counts.items():
            chunks.append(self.cache.next_chunk(sequence, count, drafts.get(sequence, Draft()).cut(spare)))
            spare -= max(0, len(chunks[-1].tokens) - count)
        if not (paging := self.pool.take_paging()) and not chunks:
            return None
        return self._send(StepPlan(self._steps + 1, chunks, paging), list(counts))

    def _with_whole_images(self, ready: list[Sequence], counts: dict[Sequence, int]) -> dict[Sequence, int]:
        """Moves each chunk's end out of an image: to its end if there is room, oldest first, or to its start."""
        room, whole = self._image_tokens, {}
        for sequence in filter(counts.__contains__, ready):
            end = planned = sequence.scheduled + counts[sequence]
            if (image := sequence.image_cut_at(end)) and image.end - end <= room:
                end = image.end
            if image := sequence.image_cut_at(end := self.cache.allocate_up_to(sequence, end)):
                end = image.start
            room -= max(0, end - planned)
            if end > sequence.scheduled:
                whole[sequence] = end - sequence.scheduled
        return whole

    def _send(self, plan: StepPlan, members: list[Sequence]) -> StepPlan:
        self._steps = plan.number
        self.in_flight.append((plan, members))
        # A pipeline never plans for a sequence that has a sample in flight, so its other sequences can go on.
        verifies = self._stages == 1 and any(chunk.sample and chunk.sample.draft for chunk in plan.chunks)
        self._speculating = verifies or bool(plan.drafts)
        return plan

    def apply(self, step: StepResult) -> list[tuple[Sequence, Output | LtserveError]]:
        """Takes in the oldest step's result. Returns the new output, or the error, of each sequence that has one."""
        plan, members = self.in_flight.popleft()
        assert step.number == plan.number, "steps run in order"
        if self._speculator:
            self._speculator.observe(plan, step)
        events: list[tuple[Sequence, Output | LtserveError]] = []
        for i, (sequence, chunk, result) in enumerate(zip(members, plan.chunks, step.chunks, strict=True)):
            sequence.in_flight -= 1
            sequence.samples_in_flight -= chunk.sample is not None
            if sequence.done:
                self._release(sequence)
            elif event := self._advance(sequence, chunk, result, step.errors.get(i)):
                events.append((sequence, event))
                if isinstance(event, LtserveError) or event.finish_reason:
                    self.finish(sequence)
                elif sequence.outgrew_short_rope:  # its limit has kept any later step of it from being sent
                    self._requeue(sequence)
                    sequence.switch_to_long_rope()
        return events

    def _advance(
        self, sequence: Sequence, chunk: Chunk, result: ChunkResult, error: str | None
    ) -> Output | LtserveError | None:
        if error is not None:
            return GenerationFailed(error)
        if not result.finite and chunk.sample and chunk.sample.draft:
            sequence.drafter = None  # retry without drafts: a wrong draft token must not fail the request
            self._requeue(sequence)  # a recurrent state has moved on, and cannot be rewound
            return None
        if not result.finite:
            return GenerationFailed("the model computed NaN or infinite values for this request")
        output = sequence.accept(chunk, result)
        self.cache.commit(sequence, chunk.start)
        if output:
            self._clear_suspect(sequence)
            guide = None if output.finish_reason else sequence.request.guide
            if guide and (error := guide.advance(output.tokens)):
                return InvalidRequest(error)
        return output

    def masks(self) -> Masks | None:
        """The grammar masks that the step in flight is waiting for. Send them after `apply`, before another plan."""
        plan, members = self.in_flight[0] if self.in_flight else (StepPlan(0, []), [])
        pairs = zip(members, plan.chunks, strict=True)
        unmasked = [seq for seq, chunk in pairs if chunk.sample and chunk.sample.allowed is None]
        guides = {seq.id: seq.request.guide for seq in unmasked if seq.request.guide and not seq.done}
        return Masks({key: guide.allowed()[0] for key, guide in guides.items()}) if unmasked else None

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence, whether it is waiting, running or in flight."""
        if not sequence.done:
            sequence.done = True
            self._clear_suspect(sequence)
            (self.running if sequence.tables else self.waiting).remove(sequence)
            self._release(sequence)

    @property
    def sequences_in_flight(self) -> list[Sequence]:
        return list(dict.fromkeys(member for _, members in self.in_flight for member in members))

    def halve_step_size(self) -> bool:
        """Halves `max_tokens` after a step has run out of memory. Returns False if it was already 1."""
        before, self.max_tokens = self.max_tokens, max(1, self.max_tokens // 2)
        self._max_sequences = min(self._max_sequences, self.max_tokens)
        return self.max_tokens < before

    def reset_after_crash(self, *, blame: bool = True) -> list[Sequence]:
        """Requeues every sequence, as the KV cache is gone. Returns those that end for crashing too many workers."""
        if len(affected := self.sequences_in_flight) == 1 and blame:
            affected[0].crashes += 1
        self._suspects += (sequence for sequence in affected if not sequence.done and sequence not in self._suspects)
        for sequence in *self.running, *affected:
            sequence.in_flight = sequence.samples_in_flight = 0
            sequence.forget_blocks()
            sequence.rewind(0)
        if self._speculator:
            self._speculator.reset_after_crash(self.running)
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        self.in_flight.clear()
        self.pool.reset()
        failed = [sequence for sequence in self.waiting if sequence.crashes == MAX_CRASHES]
        for sequence in failed:
            self.finish(sequence)
        return failed

    def _make_room(self) -> bool:
        """Allocates the blocks that running sequences need, preempting background work and the youngest if need be."""
        needed = {sequence: counts for sequence in self.running if any(counts := self.cache.blocks_needed(sequence))}
        while sum(map(sum, needed.values())) > self.pool.free:
            if self.in_flight:
                return False  # the steps in flight use the blocks that we would take, and may free others
            self._preempt(victim := max(reversed(self.running), key=lambda sequence: sequence.request.background))
            needed.pop(victim, None)
        for sequence, counts in needed.items():
            self.cache.grow(sequence, counts)
        return True

    def _preempt(self, victim: Sequence) -> None:
        self._requeue(victim)
        self.preemptions += 1
        victim.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        """Discards a running sequence's KV, and puts it first in the queue to be computed again."""
        self.running.remove(sequence)
        self._release(sequence)
        sequence.rewind(0)
        self.waiting.appendleft(sequence)

    def _ready(self) -> list[Sequence]:
        """The sequences that may join the next step, oldest first."""
        candidates = self._isolate_suspect() if self._suspects else self.running
        ready = [sequence for sequence in candidates if sequence.unscheduled]
        if self._stages == 1:
            return ready
        ready = [seq for seq in ready if not seq.samples_in_flight]  # only the last stage knows a pending token
        limit = -(-len(self.running) // self._stages)  # so that each stage has a step to run
        return sorted(ready, key=lambda seq: seq.request.background)[:limit]

    def _admit_waiting(self) -> bool:
        """Admits sequences while they fit. Returns False if it must preempt one that is still in flight."""
        deferred: set[int] = set()  # ids of the prompts whose next block a running sequence is computing
        while self.waiting and (sequence := self._next_waiting(order := AdmissionOrder(self.running), deferred)):
            holder = self._slot_holder(sequence)
            if (hit := self._cache_hit(sequence)) is None:
                deferred.add(id(sequence.request.prompt))
            elif not holder and len(self.running) < self._max_sequences and self._admit(sequence, hit):
                self._budget.admitted(sequence)
            elif not (victim := holder or order.victim_for(sequence)):
                break
            elif victim.in_flight:
                return False
            else:
                self._preempt(victim)
        return True

    def _isolate_suspect(self) -> Iterator[Sequence]:
        """Yields the first suspect alone, so that another crash can be blamed on it."""
        suspect = self._suspects[0]
        if not suspect.tables and ((hit := self._cache_hit(suspect)) is None or not self._admit(suspect, hit)):
            yield from self.running  # the suspect does not fit until some of these finish
        elif all(members == [suspect] for _, members in self.in_flight):
            yield suspect

    def _clear_suspect(self, sequence: Sequence) -> None:
        if sequence in self._suspects:
            self._suspects.remove(sequence)

    def _next_waiting(self, order: AdmissionOrder, deferred: set[int]) -> Sequence | None:
        """The next to admit. While it waits for an adapter slot, only requests without an adapter may overtake it."""
        candidates = [
            sequence
            for sequence in self.waiting
            if id(sequence.request.prompt) not in deferred and sequence.has_embeddings
        ]
        if (first := order.first(candidates)) and self._lacks_slots(first, background=first.request.background):
            return order.first(sequence for sequence in candidates if not sequence.request.adapter)
        return first

    def _lacks_slots(self, sequence: Sequence, *, background: bool) -> bool:
        """Whether the running sequences' adapters leave too few slots for this one's."""
        if not (adapter := sequence.request.adapter):
            return False
        needed = self._adapters(background=background) | {adapter: sequence.request.adapter_slots}
        return sum(needed.values()) > self._max_adapters

    def _adapters(self, *, background: bool) -> dict[Adapter, int]:
        """The running sequences' adapters and the slots of each, with or without those of background work."""
        requests = (seq.request for seq in self.running if background or not seq.request.background)
        return {request.adapter: request.adapter_slots for request in requests if request.adapter}

    def _slot_holder(self, sequence: Sequence) -> Sequence | None:
        """The background sequence to preempt so that `sequence` can have its adapter slots. None if they are free."""
        if not self._lacks_slots(sequence, background=True):
            return None
        spare = self._adapters(background=True).keys() - self._adapters(background=False) - {sequence.request.adapter}
        return next(seq for seq in reversed(self.running) if seq.request.adapter in spare)

    def _cache_hit(self, sequence: Sequence) -> CacheHit | None:
        """The prefix-cache hit, or None to wait because a running sequence is computing what follows it."""
        hit = self.cache.look_up(sequence)
        peers = (other for other in self.running if other.request.background <= sequence.request.background)
        return None if any(self.cache.is_computing_next(other, sequence, hit) for other in peers) else hit

    def _admit(self, sequence: Sequence, hit: CacheHit) -> bool:
        if not self.cache.admit(sequence, hit):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.most_running = max(self.most_running, len(self.running))
        return True

    def _release(self, sequence: Sequence) -> None:
        """Frees a sequence's blocks, unless a step in flight uses them. Then `apply` calls this again."""
        if not sequence.in_flight:
            self.cache.release(sequence)
