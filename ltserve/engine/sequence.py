"""One request's progress."""

import hashlib
import itertools
from array import array
from dataclasses import dataclass, field

from ltserve.engine.drafts import NgramDrafter
from ltserve.spec.request import FinishReason, Output, Request, Score
from ltserve.spec.step import PENDING, BlockTable, Chunk, ChunkResult, SampleRequest, Scoring

_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Sequence:
    """There is no prefill or decode phase, only a gap between the tokens known and the tokens scheduled."""

    request: Request
    index: int
    call: int = 0  # the same for those submitted together
    id: int = field(default_factory=lambda: next(_ids))
    tokens: list[int] = field(init=False)  # the prompt, then each sample that has come back
    tables: list[BlockTable] = field(default_factory=list)  # one for each cache group; none unless it is admitted
    scheduled: int = 0  # tokens sent to the worker
    confirmed: int = 0  # tokens whose KV the worker has written
    in_flight: int = 0  # steps that name its blocks
    draws_in_flight: int = 0
    done: bool = False
    losses: int = 0  # workers that died on steps of its own, since its last token
    cached_tokens: int | None = None  # at its first admission
    drafter: NgramDrafter | None = field(default_factory=NgramDrafter)
    _keys: list[bytes] = field(default_factory=list)
    _prompt_scores: list[Score] = field(default_factory=list)
    _unscored: int = 0  # the first prompt position whose score no step has been asked for

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)
        self.rewind(0)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def length(self) -> int:
        """Tokens that it needs KV for by now. The last token that it may generate is never fed back."""
        return min(
            len(self.tokens) + self.draws_in_flight, len(self.request.prompt) + max(0, self.request.max_tokens - 1)
        )

    @property
    def gap(self) -> int:
        return self.length - self.scheduled

    @property
    def reusable(self) -> int:
        """Tokens that may come from the cache: those whose logits are not needed."""
        return self._unscored if self._unscored < len(self.request.prompt) - 1 else len(self.tokens) - 1

    def block_key(self, block: int, size: int) -> bytes:
        """Stands for the adapter's contents, and every token up to the end of that block."""
        root = self.request.adapter.digest.encode() if self.request.adapter else bytes(32)
        while (known := len(self._keys)) <= block:
            contents = array("i", self.tokens[known * size : (known + 1) * size]).tobytes()
            self._keys.append(hashlib.sha256((self._keys[-1] if known else root) + contents).digest())
        return self._keys[block]

    def rewind(self, tokens: int) -> None:
        """Only the first `tokens` have KV now. With no step in flight, the rest are simply computed again."""
        self.scheduled = self.confirmed = tokens
        scoring = self.request.prompt_logprobs is not None and not self.generated
        self._unscored = len(self._prompt_scores) if scoring else len(self.request.prompt)

    def propose(self, most: int) -> list[int]:
        """Guesses at what follows its known tokens, once all before the last of them are scheduled."""
        if not self.drafter or not self.generated or self.scheduled < len(self.tokens) - 1:
            return []
        return self.drafter.propose(self.tokens, min(most, self.request.max_tokens - self.generated - 1))

    def next_chunk(self, count: int, draft: list[int]) -> Chunk:
        """A `draft` is for a chunk that closes the gap, with no draw in flight."""
        start, end = self.scheduled, self.scheduled + count
        drawing, guide = end == self.length and self.request.max_tokens, self.request.guide
        allowed = [] if not (drawing and guide) else None if self.draws_in_flight else guide.allowed(draft)
        draft = draft[: len(allowed) - 1] if allowed else draft
        unsure = [PENDING] * self.draws_in_flight + draft
        draw = self._draw(unsure, len(draft), allowed) if drawing else None
        tokens, scoring = self.tokens[start:end] + unsure, self._scoring(start, end)
        tables = [BlockTable(table.first, table.blocks[:]) for table in self.tables]
        chunk = Chunk(self.id, start, tokens, tables, draw, scoring, self.request.adapter)
        self.scheduled = end
        self.in_flight += 1
        self.draws_in_flight += draw is not None
        return chunk

    def accept(self, chunk: Chunk, result: ChunkResult) -> Output | None:
        self._prompt_scores += result.prompt_scores
        self.confirmed = chunk.start + len(chunk.tokens) - (chunk.draw.draft if chunk.draw else 0)
        reason: FinishReason | None = None
        tokens = result.tokens
        if not tokens:
            if self.request.max_tokens or self.confirmed < len(self.tokens):
                return None
            reason = "length"
        else:
            if (
                stop := next((i for i, token in enumerate(tokens) if token in self.request.stop_ids), None)
            ) is not None:
                tokens, reason = tokens[: stop + 1], "stop"
            self.tokens += tokens
            self.confirmed += len(tokens) - 1  # the guesses that were right have their KV
            self.scheduled += len(tokens) - 1
            self.losses = 0
            if not reason and self.generated == self.request.max_tokens:
                reason = "length"
        prompt_scores, self._prompt_scores = self._prompt_scores, []
        return Output(self.index, tokens, result.scores[: len(tokens)], prompt_scores, self.cached_tokens or 0, reason)

    def _draw(self, unsure: list[int], draft: int, allowed: list[bytes] | None) -> SampleRequest:
        request, prompt = self.request, len(self.request.prompt)
        history = self.tokens + unsure if request.sampling.reads_history else []
        banned = list(request.stop_ids) if self.generated < request.min_tokens else []
        until = prompt + request.min_tokens
        return SampleRequest(request.sampling, request.logprobs, history, prompt, banned, until, draft, allowed)

    def _scoring(self, start: int, end: int) -> Scoring | None:
        first = max(start, self._unscored)
        if self.request.prompt_logprobs is None or not (targets := self.request.prompt[first + 1 : end + 1]):
            return None
        self._unscored = first + len(targets)
        return Scoring(first - start, targets, self.request.prompt_logprobs)
