"""Decides which draft tokens a step verifies: those that give the most tokens a second, and none if none would pay.

A draft token is accepted only if it is the token that was sampled, so no decision here can change an answer.
"""

from typing import NamedTuple

from ltserve.engine.drafts import LEAST_CHANCE, Draft, Drafter
from ltserve.engine.sequence import Sequence
from ltserve.engine.step_costs import StepCosts
from ltserve.spec.step import DRAFT_SEQUENCES, DraftRequest, StepPlan, StepResult

ROUND_TRIP_SECONDS = 0.0004  # how long the worker idles when a step cannot be sent until the one before has returned
GAIN_MEMORY = 0.9  # what remains of the recent gain after each step

MODEL_PRIOR = 0.7  # the chance of acceptance that a request's draft model starts with
MODEL_MEMORY = 0.99  # what remains of its trials after a step without it, so that it is tried again in time
MODEL_TOKENS = 8  # the most that it drafts at a time
FRESH_CONTEXT = 512  # how many tokens it reads to start with, and again when its context is full
READ_PER_GENERATED = 32  # it starts once the reply is long enough to suggest that reading them will pay

Chains = dict[Sequence, list[float]]
"""For each sequence, the chance that each of its draft tokens is accepted, with all those before it."""


class _Choice(NamedTuple):
    speedup: float  # over a step without draft tokens
    counts: dict[Sequence, int]


class Speculator:
    def __init__(self, most_tokens: int, *, measures: bool, draft_context: int = 0) -> None:
        """`most_tokens` bounds a speculative step. `draft_context` is 0 without a draft model."""
        self._most_tokens, self._measures, self._draft_context = most_tokens, measures, draft_context
        self._costs = StepCosts(most_tokens)
        self._recent_gain = 0.0  # the speedup, less 1, that drafts have lately promised
        self._drafting: list[Drafter] = []  # for which the draft model is running

    def choose(self, batch: list[Sequence]) -> dict[Sequence, Draft]:
        """Returns the drafts for a step of these sequences. None of them may have a sample in flight."""
        if not (drafts := self._drafts(batch)):
            return {}
        speedup, counts = self._best(batch, _chains(drafts))
        self._note_gain(speedup)
        return {sequence: drafts[sequence].cut(count) for sequence, count in counts.items()}

    def is_worth_waiting(self, batch: list[Sequence]) -> bool:
        """Whether to wait for the pending tokens so as to draft after them. It goes by the tokens before those."""
        if not (drafts := self._drafts(batch)):
            return False
        speedup = max(self._best(batch, _chains(drafts)).speedup, self._with_model(batch, drafts)[0])
        if max(speedup - 1, self._recent_gain) * self._costs.seconds(len(batch)) > ROUND_TRIP_SECONDS:
            return True
        self._note_gain(speedup)
        return False

    def ask_model(self, batch: list[Sequence]) -> list[DraftRequest]:
        """Returns the work for the draft model, if running it before this step would pay."""
        drafts = self._drafts(batch) if self._draft_context else {}
        speedup, asked = self._with_model(batch, drafts)
        if not asked or speedup <= self._best(batch, _chains(drafts)).speedup:
            return []
        # One more token pays if it adds tokens at a higher rate than the whole step gives them.
        rate = speedup * len(batch) / self._costs.seconds(len(batch))
        marginal = self._costs.marginal_seconds(len(batch) + 1) + self._costs.draft_seconds / len(asked)
        self._drafting = list(asked.values())
        return [self._request(*pair, batch, rate * marginal) for pair in asked.items()]

    def observe(self, plan: StepPlan, result: StepResult) -> None:
        if plan.drafts:
            for drafter, proposed in zip(self._drafting, result.drafts, strict=True):
                drafter.add_model_draft(proposed)
            self._costs.record_draft(result.seconds)
            self._drafting = []
        elif self._measures and plan.chunks:
            batch = [chunk.sequence for chunk in plan.chunks]
            decodes = all(chunk.sample and chunk.start >= chunk.sample.prompt_length for chunk in plan.chunks)
            self._costs.record_step(batch, sum(len(chunk.tokens) for chunk in plan.chunks), result.seconds * decodes)

    def reset_after_crash(self, sequences: list[Sequence]) -> None:
        """Stops drafting for the sequences that the draft model was running, in case they caused the crash."""
        for sequence in sequences:
            sequence.drafter = None if sequence.drafter in self._drafting else sequence.drafter
        self._drafting = []

    def _note_gain(self, speedup: float) -> None:
        self._recent_gain += (1 - GAIN_MEMORY) * (speedup - 1 - self._recent_gain)

    def _spare(self, batch: list[Sequence]) -> int:
        return self._most_tokens - sum(sequence.unscheduled for sequence in batch)

    def _drafts(self, batch: list[Sequence]) -> dict[Sequence, Draft]:
        if (spare := self._spare(batch)) < len(batch):
            return {}
        limits = ((sequence, min(spare, sequence.draft_limit)) for sequence in batch)
        return {seq: seq.drafter.propose(seq.tokens, limit) for seq, limit in limits if seq.drafter and limit > 0}

    def _best(self, batch: list[Sequence], chains: Chains, pass_seconds: float = 0) -> _Choice:
        """Adds draft tokens, likeliest first. Each position of the longest draft costs a further `pass_seconds`."""
        best, spare = _Choice(1, {}), self._spare(batch)
        counts: dict[Sequence, int] = {}
        expected, tokens = float(len(batch)), self._most_tokens - spare
        plain_rate = expected / (seconds := self._costs.seconds(tokens))
        ranked = sorted(((chance, seq) for seq, chain in chains.items() for chance in chain), key=lambda pair: -pair[0])
        for chance, sequence in ranked[:spare]:
            counts[sequence] = counts.get(sequence, 0) + 1
            replayed = chance if sequence.slot else 0  # a recurrent state computes an accepted token again
            seconds += self._costs.marginal_seconds(tokens) * (1 + replayed)
            expected, tokens = expected + chance, tokens + 1
            if (speedup := expected / (seconds + pass_seconds * max(counts.values())) / plain_rate) > best.speedup:
                best = _Choice(speedup, dict(counts))
        return best

    def _with_model(
        self, batch: list[Sequence], drafts: dict[Sequence, Draft]
    ) -> tuple[float, dict[Sequence, Drafter]]:
        """The speedup to expect if the draft model drafts wherever it should beat the other sources, and where."""
        chains, asked = _chains(drafts), {}
        for sequence, draft in list(drafts.items())[: DRAFT_SEQUENCES if self._draft_context else 0]:
            drafter, context = sequence.drafter, min(len(sequence.tokens), FRESH_CONTEXT)
            if not drafter or drafter.model_draft or sequence.generated * READ_PER_GENERATED < context:
                continue
            drafter.model_acceptance.forget(MODEL_MEMORY)
            chance = drafter.model_acceptance.chance(MODEL_PRIOR)
            if chance > (draft.chances[0] if draft.chances else LEAST_CHANCE):
                chains[sequence] = [chance**n for n in range(1, 1 + self._model_limit(sequence, batch))]
                asked[sequence] = drafter
        return self._best(batch, chains, self._costs.draft_seconds).speedup if asked else 1, asked

    def _model_limit(self, sequence: Sequence, batch: list[Sequence]) -> int:
        return min(MODEL_TOKENS, self._draft_context // 2, sequence.draft_limit, self._spare(batch))

    def _request(self, sequence: Sequence, drafter: Drafter, batch: list[Sequence], needed: float) -> DraftRequest:
        """`needed` is the chance that a further draft token must have, with all those before it."""
        length, limit, origin = len(sequence.tokens), self._model_limit(sequence, batch), drafter.model_origin
        if origin is None or length + limit - origin > self._draft_context:
            origin = drafter.model_origin = max(0, length - min(FRESH_CONTEXT, self._draft_context // 2))
        guide, floor = sequence.request.guide, needed / drafter.model_acceptance.chance(MODEL_PRIOR)
        sample = sequence.sample_request([], 0, guide.allowed() if guide else [])
        ending = limit, drafter.model_chances, floor, sequence.request.stop_ids
        return DraftRequest(sequence.id, origin, sequence.tokens[origin:], sample, *ending)


def _chains(drafts: dict[Sequence, Draft]) -> Chains:
    return {sequence: draft.chances for sequence, draft in drafts.items()}
