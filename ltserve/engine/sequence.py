"""One request's progress."""

import hashlib
import itertools
from array import array
from dataclasses import dataclass, field

from ltserve.spec.request import FinishReason, Output, Request, Score
from ltserve.spec.step import PENDING, Chunk, ChunkResult, Draw, Scoring

_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Sequence:
    """There is no prefill or decode phase, only a gap between the tokens known and the tokens scheduled."""

    request: Request
    index: int
    id: int = field(default_factory=lambda: next(_ids))
    tokens: list[int] = field(init=False)  # the prompt, then each sample that has come back
    blocks: list[int] = field(default_factory=list)
    scheduled: int = 0  # tokens sent to the worker
    confirmed: int = 0  # tokens whose KV the worker has written
    in_flight: int = 0  # steps that name its blocks
    draws_in_flight: int = 0
    done: bool = False
    losses: int = 0  # workers that died on its steps since its last token
    cached_tokens: int | None = None  # at its first admission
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
    def reusable(self) -> int:
        """Tokens that may come from the cache: those whose logits are not needed."""
        return self._unscored if self._unscored < len(self.request.prompt) - 1 else len(self.tokens) - 1

    def block_key(self, block: int, size: int) -> bytes:
        """Stands for every token up to the end of that block."""
        while (known := len(self._keys)) <= block:
            contents = array("i", self.tokens[known * size : (known + 1) * size]).tobytes()
            self._keys.append(hashlib.sha256(b"".join(self._keys[-1:]) + contents).digest())
        return self._keys[block]

    def rewind(self, tokens: int) -> None:
        """Only the first `tokens` have KV now. With no step in flight, the rest are simply computed again."""
        self.scheduled = self.confirmed = tokens
        scoring = self.request.prompt_logprobs is not None and not self.generated
        self._unscored = len(self._prompt_scores) if scoring else len(self.request.prompt)

    def next_chunk(self, count: int) -> Chunk:
        start, end = self.scheduled, self.scheduled + count
        pending = [PENDING] * self.draws_in_flight
        draw = self._draw(pending) if end == self.length and self.request.max_tokens else None
        chunk = Chunk(self.id, start, self.tokens[start:end] + pending, self.blocks[:], draw, self._scoring(start, end))
        self.scheduled = end
        self.in_flight += 1
        self.draws_in_flight += draw is not None
        return chunk

    def accept(self, result: ChunkResult) -> Output | None:
        """Takes in the result of the chunk that ended at `confirmed`."""
        self._prompt_scores += result.prompt_scores
        reason: FinishReason | None = None
        if result.token is None:
            if self.request.max_tokens or self.confirmed < len(self.tokens):
                return None
            tokens, reason = [], "length"
        else:
            tokens = [result.token]
            self.tokens += tokens
            self.losses = 0
            if result.token in self.request.stop_ids:
                reason = "stop"
            elif self.generated == self.request.max_tokens:
                reason = "length"
        prompt_scores, self._prompt_scores = self._prompt_scores, []
        scores = [result.score] if result.score else []
        return Output(self.index, tokens, scores, prompt_scores, self.cached_tokens or 0, reason)

    def _draw(self, pending: list[int]) -> Draw:
        request = self.request
        banned = list(request.stop_ids) if self.generated + len(pending) < request.min_tokens else []
        history = self.tokens + pending if request.sampling.reads_history else []
        return Draw(request.sampling, banned, request.logprobs, history, len(request.prompt))

    def _scoring(self, start: int, end: int) -> Scoring | None:
        first = max(start, self._unscored)
        if self.request.prompt_logprobs is None or not (targets := self.request.prompt[first + 1 : end + 1]):
            return None
        self._unscored = first + len(targets)
        return Scoring(first - start, targets, self.request.prompt_logprobs)
