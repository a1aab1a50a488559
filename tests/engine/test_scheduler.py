"""The scheduler against a worker with no weights, whose every answer is a hash of what its KV blocks really hold."""

import random
from collections import deque
from itertools import product

import msgspec
import pytest

from ltserve.engine import fairness
from ltserve.engine.scheduler import Scheduler
from ltserve.engine.sequence import Sequence
from ltserve.engine.snapshots import unpack
from ltserve.engine.speculation import Speculator
from ltserve.spec.errors import GenerationFailed
from ltserve.spec.request import Adapter, Request, Sampling, TokenLogprobs, allows
from ltserve.spec.state import blocks_held
from ltserve.spec.step import MAX_SAVES, PENDING, ChunkResult, DraftResult, StepPlan, StepResult

SIZE, VOCAB, POISON, SLOTS, DRAFT_CONTEXT = 4, 12, 99, 2, 24
ADAPTERS = [None, None, *(Adapter(str(i), "") for i in range(1, 5))]


PARITY_MASKS = [sum(1 << token for token in range(odd, VOCAB, 2)).to_bytes(13, "little") for odd in (0, 1)]


class Parity:
    """A grammar: the tokens are even and odd in turn."""

    def __init__(self):
        self.count = 0

    def allowed(self, propose=None):
        masks = [PARITY_MASKS[self.count % 2]]
        while propose and (token := propose(masks[-1])) is not None:
            assert allows(masks[-1], token)
            masks.append(PARITY_MASKS[(self.count + len(masks)) % 2])
        return masks

    def advance(self, tokens):
        self.count += len(tokens)


def choose(context, choice, banned):
    """Mostly predictable, so that draft tokens are often accepted."""
    likely = context[-1] + 1 if (chance := hash((*context, choice))) % 5 else chance // 5
    return next(token for i in range(VOCAB) if (token := (likely + i) % VOCAB) not in banned)


def score(context):
    return TokenLogprobs(hash(tuple(context)) % 1000, [])


def undisturbed(request):
    tokens = list(request.prompt)
    for i in range(request.max_tokens):
        banned = [*request.stop_ids] * (i < request.min_tokens) + [*range(1 - i % 2, VOCAB, 2)] * bool(request.guide)
        tokens.append(choose(tokens, request.sampling.choice, banned))
        if tokens[-1] in request.stop_ids:
            break
    scored = range(request.first_scored + 1, len(request.prompt) + 1) if request.prompt_logprobs is not None else ()
    return tokens[len(request.prompt) :], [score(tokens[:end]) for end in scored]


def slot_of(table, position):
    assert position // SIZE >= table.first
    return table.blocks[position // SIZE - table.first], position % SIZE


def positions_read(chunk, window):
    return range(max(0, chunk.start + 1 - window) if window else 0, chunk.start + len(chunk.tokens))


class Worker:
    def __init__(self, windows, short_limit):
        self.windows, self.short_limit = windows, short_limit
        self.slots, self.sampled, self.plans, self.computed = {}, {}, deque(), 0
        self.writers, self.host, self.late, self.overflows = {}, {}, None, True
        self.step_seconds, self.pass_seconds, self.drafted = lambda tokens: 0.05 + 0.002 * tokens, 0.002, 0

    def send(self, plan):
        self.plans.append(msgspec.msgpack.decode(msgspec.msgpack.encode(plan), type=StepPlan))

    def step(self):
        plan = self.plans.popleft()
        if plan.drafts:
            return StepResult(plan.number, [], 0, {}, self.pass_seconds, list(map(self.draft, plan.drafts)))
        if plan.paging:
            self.apply_paging(plan.paging)
        assert len({chunk.adapter for chunk in plan.chunks} - {None}) <= SLOTS
        for chunk in plan.chunks:
            self.computed += len(chunk.tokens)
            for group, table in enumerate(chunk.tables):
                # Like keys and values, what is written at a position stands for all the tokens up to it.
                context = self.slots[slot_of(table, chunk.start - 1)] if chunk.start else ()
                for position, token in enumerate(chunk.tokens, chunk.start):
                    context += (self.sampled.get(chunk.sequence, 0) if token == PENDING else token,)
                    self.slots[slot_of(table, position)] = context
                    self.writers[slot_of(table, position)] = chunk.adapter, group, chunk.long_rope
        self.run_recurrent_layers([chunk for chunk in plan.chunks if chunk.saves])
        results = [self.answer(chunk) for chunk in plan.chunks]
        self.late = None
        self.sampled = {c.sequence: r.tokens[-1] for c, r in zip(plan.chunks, results, strict=True) if r.tokens}
        tokens = sum(len(chunk.tokens) for chunk in plan.chunks)
        return StepResult(plan.number, results, 0, {}, self.step_seconds(tokens))

    def draft(self, request):
        """Counts on, as the model mostly does."""
        assert len(request.context) + request.limit <= DRAFT_CONTEXT
        self.drafted += 1
        tokens = [(request.context[-1] + i) % VOCAB for i in range(1, request.limit + 1)]
        return DraftResult(tokens, [4] * len(tokens))

    def run_recurrent_layers(self, chunks):
        """A state stands for all the tokens before it. Each of a slot's blocks has its own part of it."""
        for chunk in chunks:
            end, owner = chunk.start + len(chunk.tokens), (chunk.adapter, "state", chunk.long_rope)
            context = self.slots[slot_of(chunk.tables[0], end - 1)]
            for part, block in enumerate(unpack(chunk.source) if chunk.start else ()):
                assert (self.slots[block, 0], self.writers[block, 0]) == (context[: chunk.start], (*owner, part))
            assert len({save.position for save in chunk.saves}) == len(chunk.saves) <= MAX_SAVES
            for save in chunk.saves:
                assert chunk.start < save.position <= end - (chunk.sample.draft if chunk.sample else 0)
                assert not any({*unpack(save.slot)} & {*unpack(other.source)} for other in chunks if other is not chunk)
                for (part, block), i in product(enumerate(unpack(save.slot)), range(SIZE)):
                    self.slots[block, i], self.writers[block, i] = context[: save.position], (*owner, part)

    def apply_paging(self, paging):
        for copy in paging.copies:
            slots = [(copy.block, i) for i in range(SIZE)]
            if copy.to_host:
                self.host[copy.host_block] = [(self.slots[slot], self.writers[slot]) for slot in slots]
            else:
                for slot, contents in zip(slots, self.host[copy.host_block], strict=True):
                    self.slots[slot], self.writers[slot] = contents
        self.slots = {slot: token for slot, token in self.slots.items() if slot[0] < paging.blocks}

    def answer(self, chunk):
        end = chunk.start + len(chunk.tokens)
        assert not chunk.sample or chunk.long_rope == (0 < self.short_limit < end), "the wrong RoPE factors are used"
        context = self.slots[slot_of(chunk.tables[0], end - 1)]
        for group, (table, window) in enumerate(zip(chunk.tables, self.windows, strict=True)):
            writer = chunk.adapter, group, chunk.long_rope
            for position in positions_read(chunk, window):
                assert self.writers[slot_of(table, position)] == writer, "another's KV is read"
                assert self.slots[slot_of(table, position)] == context[: position + 1], "stale KV is read"
        context = list(context)
        if POISON in context or (
            self.overflows and chunk.sample and chunk.sample.draft and hash(tuple(context)) % 50 == 0
        ):  # a draft token overflows
            return ChunkResult(finite=False)
        result = ChunkResult()
        if scoring := chunk.scoring:
            first = chunk.start + scoring.offset + 1
            result.prompt_scores = [score([*context[:end], t]) for end, t in enumerate(scoring.targets, first)]
        if sample := chunk.sample:
            if sample.sampling.reads_history:
                assert [context[-1] if token == PENDING else token for token in sample.history] == context
            for turn, end in enumerate(range(len(context) - sample.draft, len(context) + 1)):
                banned = sample.banned * (end < sample.banned_until)
                allowed = [self.late.get(chunk.sequence, PARITY_MASKS[0])] if sample.allowed is None else sample.allowed
                banned += (token for token in range(VOCAB) if allowed and not allows(allowed[turn], token))
                result.tokens.append(choose(context[:end], sample.sampling.choice, banned))
                if result.tokens[-1:] != context[end : end + 1]:
                    break
        return result


class Bench:
    def __init__(
        self,
        blocks=16,
        max_tokens=10,
        max_sequences=6,
        speculate=False,
        stages=1,
        host_blocks=0,
        windows=(0,),
        short_limit=0,
        slot_blocks=0,
        draft_model=False,
        image_tokens=0,
    ):
        speculator = Speculator(16, measures=True, draft_context=DRAFT_CONTEXT * draft_model)
        self.scheduler = Scheduler(
            blocks=blocks,
            block_size=SIZE,
            max_tokens=max_tokens,
            max_sequences=max_sequences,
            windows=windows,
            slot_blocks=slot_blocks,
            host_blocks=host_blocks,
            max_adapters=SLOTS,
            speculator=speculator if speculate else None,
            stages=stages,
            image_tokens=image_tokens,
        )
        self.worker, self.events, self.stages = Worker(windows, short_limit), {}, stages
        self.budget = max_tokens + image_tokens

    def submit(self, request, call=None):
        sequence = Sequence(request, 0, len(self.events) if call is None else call, self.worker.short_limit)
        self.scheduler.waiting.append(sequence)
        self.events[sequence] = []
        return sequence

    def advance(self):
        while plan := self.scheduler.plan():
            assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.budget
            assert self.stages == 1 or all(PENDING not in chunk.tokens for chunk in plan.chunks)
            self.worker.send(plan)
        named = {
            slot_of(table, position)[0]
            for plan in self.worker.plans
            for chunk in plan.chunks
            for table, window in zip(chunk.tables, self.worker.windows, strict=True)
            for position in positions_read(chunk, window)
        }
        for chunk in (chunk for plan in self.worker.plans for chunk in plan.chunks):
            named.update(unpack(chunk.source), *(unpack(save.slot) for save in chunk.saves))
        assert not named & self.scheduler.pool._free.keys(), "a step in flight names a free block"
        if self.worker.plans:
            for sequence, event in self.scheduler.apply(self.worker.step()):
                self.events[sequence].append(event)
            if masks := self.scheduler.masks():
                self.worker.late = masks.allowed

    def drain(self):
        for _ in range(20_000):
            if not (self.scheduler.waiting or self.scheduler.running or self.worker.plans):
                return
            self.advance()
        raise AssertionError("the scheduler is stuck")


@pytest.mark.parametrize(
    ("seed", "slot_blocks"),
    [
        pytest.param(seed, blocks, marks=[pytest.mark.slow] * (seed >= 6))
        for seed, blocks in (*product(range(30), [0]), *product(range(12), [3]))
    ],
)
@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("stages", [1, 3])
def test_any_load_gives_undisturbed_answers_and_leaks_no_block(seed, speculate, stages, slot_blocks):
    host_blocks, windows = [0, 3, 40][seed % 3], [(0,), (0, 6, 6), (0,), (21,), (0, 2, 17)][seed % 5]
    blocks = sum(blocks_held(16 * SIZE, window, SIZE) for window in windows)  # for one sequence of the longest
    blocks += slot_blocks * (2 + seed // 4 % 3)
    rng, cancelled = random.Random(seed), set()
    short_limit = [0, 0, 20, 27][seed % 4]
    bench = Bench(blocks, 10, 6, speculate, stages, host_blocks, windows, short_limit, slot_blocks, seed % 7 < 3)
    prefixes = [rng.choices(range(VOCAB), k=24) for _ in range(3)]
    for call in range(200):
        prompt = rng.choice(prefixes)[: rng.randrange(25)] + rng.choices(range(VOCAB), k=rng.randint(1, 9))
        if rng.random() < 0.03:
            prompt[rng.randrange(len(prompt))] = POISON
        options = {
            "max_tokens": rng.choice([0, 1, 2, rng.randint(1, 16 * SIZE - len(prompt))]),
            "stop_ids": frozenset(rng.sample(range(VOCAB), rng.randrange(2))),
            "min_tokens": rng.choice([0, 3]),
            "prompt_logprobs": rng.choice([None, None, 0]),
            "first_scored": 1 + len(prompt) % 3 * SIZE,
            "adapter": rng.choice(ADAPTERS),
            "client": rng.choice("aaab"),
            "background": rng.random() < 0.2,
        }
        for choice in range(rng.choice([1, 2])):
            guide, sampling = Parity() if rng.random() < 0.2 else None, Sampling(choice=choice, presence_penalty=choice)
            bench.submit(Request(prompt, sampling=sampling, guide=guide, **options), call)
        for _ in range(rng.randrange(8)):
            bench.advance()
        if rng.random() < 0.2 and (live := [*bench.scheduler.running, *list(bench.scheduler.waiting)[:2]]):
            cancelled.add(victim := rng.choice(live))
            bench.scheduler.finish(victim)
        if rng.random() < 0.02:
            cancelled.update(bench.scheduler.reset_after_crash())
            bench.worker = Worker(bench.worker.windows, bench.worker.short_limit)
        if seed % 2 and rng.random() < 0.2:  # a job borrows blocks, or returns them
            bench.scheduler.pool.resize(rng.choice([blocks, blocks, rng.randint(1, blocks - 1)]))
    bench.scheduler.pool.resize(blocks)
    bench.drain()

    for sequence, events in bench.events.items():
        if POISON in sequence.request.prompt:
            assert [type(event) for event in events] == [GenerationFailed] * (sequence not in cancelled)
            continue
        tokens, scores = undisturbed(sequence.request)
        got = [token for output in events for token in output.tokens]
        if sequence in cancelled:
            assert got == tokens[: len(got)]
            continue
        assert (got, events[0].prompt_scores) == (tokens, scores)
        reason = "stop" if tokens and tokens[-1] in sequence.request.stop_ids else "length"
        assert [output.finish_reason for output in events] == [None] * (len(events) - 1) + [reason]
    pool = bench.scheduler.pool
    assert pool.free == pool.size
    assert not any(pool._references)
    assert (pool.used, pool.cached, pool._used_beyond_limit, len(pool._host)) == (0, len(pool._keys), 0, host_blocks)
    assert bench.scheduler.cache.restored_tokens or host_blocks < 40
    assert bench.scheduler.preemptions
    assert speculate == any(
        len(getattr(event, "tokens", ())) > 1 for events in bench.events.values() for event in events
    )
    assert any(sequence.cached_tokens for sequence in bench.events)


def test_a_sliding_window_frees_its_blocks_and_the_prefix_cache_still_hits():
    window, windows = 8 * SIZE, (0, *[8 * SIZE] * 5)
    prompt = random.Random(0).choices(range(VOCAB), k=16 * window - 4)
    bench = Bench(blocks=4000, windows=windows)
    requests = [Request(prompt, 4), Request(prompt, 4), Request([*prompt[: 5 * window], 1, 2], 4)]
    for request, cached in zip(requests, (0, len(prompt) - SIZE, 5 * window), strict=True):
        sequence = bench.submit(request)
        bench.drain()
        assert ([token for each in bench.events[sequence] for token in each.tokens], []) == undisturbed(request)
        assert sequence.cached_tokens == cached
    assert bench.scheduler.pool.most_used < len(windows) * 16 * window / SIZE / 3


def test_a_reply_keeps_one_snapshot_and_a_burst_shares_its_system_prompt():
    bench = Bench(blocks=400, slot_blocks=10)
    bench.submit(Request([1] * 20, 200))
    bench.drain()
    assert bench.scheduler.pool.most_cached == (20 + 199) // SIZE + 2 * 10
    burst = [bench.submit(Request([2] * 40 + [token] * 20, 1)) for token in range(3, 8)]
    bench.drain()
    assert [sequence.cached_tokens for sequence in burst] == [0, 0, 40, 40, 40]
    choices = [bench.submit(Request([3] * 50, 1, Sampling(choice=i))) for i in range(3)]
    bench.drain()
    assert [choice.cached_tokens for choice in choices] == [0, 40, 40]


@pytest.mark.parametrize("replied", range(16, 16 + SIZE))
def test_a_reply_is_reused_wherever_it_is_cut_off(replied):
    bench = Bench(blocks=400, slot_blocks=10)
    first = bench.submit(Request([1] * 20, 200))
    while first.generated < replied:
        bench.advance()
    bench.scheduler.finish(first)
    bench.drain()
    second = bench.submit(Request([*first.tokens, 1, 2], 1))
    bench.drain()
    assert second.cached_tokens == (19 + replied) // SIZE * SIZE


def test_concurrent_chats_hit_in_a_pool_of_the_default_size_though_their_reasoning_is_dropped():
    bench, rng = Bench(blocks=4 * 8 * 50, max_sequences=8, slot_blocks=50), random.Random(0)
    chats = [rng.choices(range(VOCAB), k=20) for _ in range(8)]
    for turn in range(3):
        sequences = [bench.submit(Request([*chat, 0, 0], 30)) for chat in chats]
        bench.drain()
        assert [bool(sequence.cached_tokens) for sequence in sequences] == [turn > 0] * 8
        chats = [chat + rng.choices(range(1, VOCAB), k=12) for chat in chats]


def test_blocks_are_lent_only_once_nobody_uses_them():
    bench, prompt = Bench(), [1] * 41
    first = bench.submit(Request(prompt[:33], 8))
    while not bench.events[first]:
        bench.advance()
    bench.scheduler.pool.resize(6)
    bench.advance()
    assert bench.scheduler.pool.kept == 16
    bench.scheduler.finish(first)
    bench.submit(Request(prompt[:20], 2))
    bench.drain()
    assert bench.scheduler.pool.kept == 6
    assert max(block for block, _ in bench.worker.slots) < 6


def test_choices_compute_their_prompt_once():
    bench = Bench(blocks=64, max_tokens=100)
    choices = [bench.submit(Request(list(range(10)) * 4 + [1], 1, Sampling(choice=i))) for i in range(5)]
    bench.drain()
    assert [choice.cached_tokens for choice in choices] == [0, 40, 40, 40, 40]
    assert bench.worker.computed == 41 + 4


@pytest.mark.parametrize("speculate", [False, True])
def test_decoding_runs_a_step_ahead_and_never_past_the_limit(speculate):
    bench = Bench(speculate=speculate)
    bench.submit(Request([1, 2, 3], 2))
    assert [bench.scheduler.plan().chunks[0].tokens for _ in range(2)] == [[1, 2, 3], [PENDING]]
    assert bench.scheduler.plan() is None


def test_a_stream_keeps_its_pace_beside_a_long_prompt():
    bench = Bench(blocks=64)
    stream = bench.submit(Request([1], 50))
    bench.advance()
    bench.submit(Request([2] * 200, 1))
    for _ in range(15):
        bench.advance()
    assert len(bench.events[stream]) == 16


def steps_until_answered(bench, sequence):
    for steps in range(1000):
        if bench.events[sequence]:
            return steps
        bench.advance()
    raise AssertionError("it starves")


def test_a_short_prompt_overtakes_huge_ones_which_still_progress():
    bench = Bench(blocks=400)
    huge = [bench.submit(Request([token] * 300, 1)) for token in (1, 1, 2)]
    bench.advance()
    for _ in range(20):
        assert steps_until_answered(bench, bench.submit(Request([3] * 4, 1))) <= 3  # one was in flight
    assert huge[0].computed >= 40 * 5


@pytest.mark.parametrize("greedy", [{"client": "greedy"}, {"background": True}, {}], ids=["client", "batch", "call"])
@pytest.mark.parametrize("blocks", [400, 24])
def test_a_newcomer_does_not_wait_for_the_greedy(greedy, blocks):
    bench = Bench(blocks=blocks)
    crowd = [bench.submit(Request([i % VOCAB] * 13, 40, **greedy), None if greedy else -1) for i in range(50)]
    for _ in range(10):
        bench.advance()
    assert steps_until_answered(bench, bench.submit(Request([5, 6, 7], 1))) <= 3
    bench.drain()
    assert all(sequence.tokens[13:] == undisturbed(sequence.request)[0] for sequence in crowd)


def test_a_batch_gives_up_its_adapter_slots():
    bench = Bench(blocks=400)
    for adapter in ADAPTERS[2:4] * 2:
        bench.submit(Request([1], 500, adapter=adapter, background=True))
    bench.advance()
    assert steps_until_answered(bench, bench.submit(Request([2], 1, adapter=ADAPTERS[4]))) <= 3


def test_nobody_is_preempted_for_a_choice_that_must_wait_for_its_twin():
    bench = Bench(blocks=800)
    for token in range(5):
        bench.submit(Request([token], 200, client="many"))
    bench.advance()
    twins = [bench.submit(Request([7] * 400, 1, Sampling(choice=i)), -1) for i in range(2)]
    steps_until_answered(bench, twins[1])
    assert bench.scheduler.preemptions <= 1


def test_background_work_is_throttled_after_recent_live_requests(monkeypatch):
    monkeypatch.setattr(fairness, "QUIET_STEPS", 50)  # the worker here takes time quadratic in the prompt's length
    bench = Bench(blocks=400, max_tokens=100)
    bench.submit(Request([1] * 1200, 1, background=True))

    def next_steps():
        bench.advance()
        while plan := bench.scheduler.plan():
            bench.worker.send(plan)
        return [[len(chunk.tokens) for chunk in plan.chunks] for plan in bench.worker.plans]

    assert next_steps() == [[100], [100]]
    bench.submit(Request([2] * 12, 2))
    assert [next_steps() for _ in range(4)] == [[[100], [12]], [[12], [1, 6]], [[1, 6]], [[6]]]
    for _ in range(fairness.QUIET_STEPS):
        bench.advance()
    assert next_steps() == [[100], [100]]


def test_blocks_that_were_used_are_reused_before_fresh_ones():
    bench = Bench()
    for token in range(8):
        bench.submit(Request([token], 2))
        bench.drain()
    assert {block for block, _ in bench.worker.slots} == {0}


def test_a_pipeline_gets_a_step_for_each_stage():
    bench = Bench(blocks=64, max_tokens=100, stages=3)
    for token in range(6):
        bench.submit(Request([token], 20))
    for _ in range(12):
        bench.advance()
        assert [len(plan.chunks) for plan in bench.worker.plans] == [2, 2]


@pytest.mark.parametrize("stages", [1, 2])
def test_no_stream_starves_while_another_speculates(stages):
    bench = Bench(blocks=400, max_tokens=100, stages=stages, speculate=True)
    streams = [bench.submit(Request([*range(VOCAB)] * (3 + i), 300)) for i in range(2)]
    for _ in range(40):
        bench.advance()
    assert all(len(bench.events[stream]) >= 40 // stages - 3 for stream in streams)


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("index", [0, 2, 4])
def test_a_request_that_kills_workers_is_failed_alone(stages, index):
    bench, given_up, deaths = Bench(blocks=64, stages=stages), [], 0
    sequences = [bench.submit(Request([token] * 3, 20)) for token in range(5)]
    deadly = sequences.pop(index)
    while bench.scheduler.running or bench.scheduler.waiting:
        while plan := bench.scheduler.plan():
            bench.worker.send(plan)
        if any(c.sequence == deadly.id and c.start + len(c.tokens) > 9 for c in bench.worker.plans[0].chunks):
            given_up, deaths, bench.worker = given_up + bench.scheduler.reset_after_crash(), deaths + 1, Worker((0,), 0)
        else:
            bench.advance()
    assert (given_up, deaths) == ([deadly], 3)  # once in a batch, and twice alone
    for sequence in sequences:
        tokens = [token for output in bench.events[sequence] for token in output.tokens]
        assert tokens == undisturbed(sequence.request)[0]
