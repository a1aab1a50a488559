"""One request's progress."""

import hashlib
import itertools
from array import array
from dataclasses import dataclass, field

from ltserve.engine.drafts import Draft, Drafter
from ltserve.spec.images import ImageSpan, ImageTokens, with_embeddings
from ltserve.spec.request import FinishReason, Output, Request, TokenLogprobs
from ltserve.spec.step import (
    PENDING,
    BlockTable,
    Chunk,
    ChunkResult,
    PromptLogprobsRequest,
    SampleRequest,
    SavedState,
    Slot,
)

_ids = itertools.count()


@dataclass(eq=False, slots=True)
class Sequence:
    """There is no prefill or decode phase: a step computes some of the tokens that are known but not yet scheduled."""

    request: Request
    index: int
    call: int = 0  # identifies the `submit` call, which may have several sequences
    short_limit: int = 0  # while it uses LongRoPE's short factors, the most tokens that they may compute; else 0
    long_rope: bool = False  # whether it has passed that limit, and uses the long factors
    bidirectional_images: bool = False  # whether an image's tokens see each other, and so must be computed together
    embeddings: dict[bytes, bytes] = field(default_factory=dict)  # its images', by digest, once all are encoded
    id: int = field(default_factory=lambda: next(_ids))
    tokens: list[int] = field(init=False)  # the prompt, then the generated tokens
    tables: list[BlockTable] = field(default_factory=list)  # one for each cache group; none unless it is admitted
    # These four are for a model with recurrent layers. See `snapshots.py`.
    slot: Slot = b""
    snapshots: list[SavedState] = field(default_factory=list)  # those that its next steps read or write
    snapshot_positions: list[int] = field(default_factory=list)  # where it will take them, apart from in its reply
    reply_snapshot: list[bytes] = field(default_factory=list)  # the keys of the latest that it took in its reply
    scheduled: int = 0  # tokens sent to the worker
    computed: int = 0  # tokens whose KV the worker has written
    in_flight: int = 0  # steps in flight that use its blocks
    samples_in_flight: int = 0  # those of them that sample a token
    done: bool = False
    preemptions: int = 0
    crashes: int = 0  # worker crashes on steps that it ran alone, since its last token
    cached_tokens: int | None = None  # its prefix-cache hit when it was first admitted
    drafter: Drafter | None = field(init=False)  # None once drafts have been given up for it
    _keys: list[bytes] = field(default_factory=list)
    _prompt_scores: list[TokenLogprobs] = field(default_factory=list)
    _unscored: int = 0  # the first prompt position whose logprob has not been scheduled

    def __post_init__(self) -> None:
        self.tokens, self.drafter = list(self.request.prompt), Drafter(self.request)
        self.rewind(0)
        if self.outgrew_short_rope:
            self.switch_to_long_rope()

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def length(self) -> int:
        """How many tokens need KV, counting pending ones. The token that reaches `max_tokens` is never fed back."""
        limit = len(self.request.prompt) + max(0, self.request.max_tokens - 1)
        return min(len(self.tokens) + self.samples_in_flight, limit, self.short_limit or limit)

    @property
    def has_embeddings(self) -> bool:
        return bool(self.embeddings) or not self.request.images

    def image_cut_at(self, position: int) -> ImageSpan | None:
        """The image, if any, that forbids a chunk to end at `position`."""
        spans = (span for image in self.request.images for span in image.spans) if self.bidirectional_images else ()
        return next((span for span in spans if span.start < position < span.end), None)

    def least_end(self, start: int) -> int:
        """Where the shortest chunk from `start` ends."""
        return span.end if self.bidirectional_images and (span := self.image_cut_at(start + 1)) else start + 1

    @property
    def outgrew_short_rope(self) -> bool:
        return 0 < self.short_limit < len(self.tokens)

    def switch_to_long_rope(self) -> None:
        """Changes the factors of every position, as transformers does. The caller must discard the computed KV."""
        self.short_limit, self.long_rope, self._keys = 0, True, []

    @property
    def unscheduled(self) -> int:
        return self.length - self.scheduled

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache: those whose logits are not needed."""
        return self._unscored if self._unscored < len(self.request.prompt) - 1 else len(self.tokens) - 1

    def block_key(self, block: int, size: int) -> bytes:
        """A block's prefix-cache key: a hash of the adapter, the RoPE factors, and all tokens and images so far."""
        root = self.request.adapter.digest.encode() if self.request.adapter else bytes(32)
        root += b"long" * self.long_rope
        while (known := len(self._keys)) <= block:
            contents = array("i", self.tokens[known * size : (known + 1) * size]).tobytes()
            for image in self.request.images:
                if (start := image.spans[0].start) // size == known:
                    contents += start.to_bytes(4) + image.file.digest
            self._keys.append(hashlib.sha256((self._keys[-1] if known else root) + contents).digest())
        return self._keys[block]

    def forget_blocks(self) -> None:
        self.tables, self.slot, self.snapshots = [], b"", []

    def rewind(self, tokens: int) -> None:
        """Marks all but the first `tokens` to be computed again. No step of this sequence may be in flight."""
        self.scheduled = self.computed = tokens
        scoring = self.request.prompt_logprobs is not None and not self.generated
        skipped = self.request.first_scored - 1
        self._unscored = skipped + len(self._prompt_scores) if scoring else len(self.request.prompt)

    @property
    def draft_limit(self) -> int:
        """The most draft tokens that may follow its known tokens. There are none before its first sample."""
        limit = self.request.max_tokens - self.generated - 1 if self.generated else 0
        return min(limit, self.short_limit - len(self.tokens)) if self.short_limit else limit

    def next_chunk(self, count: int, draft: Draft, source: Slot, saves: list[SavedState]) -> Chunk:
        """Schedules `count` more tokens. A `draft` needs a chunk that ends the sequence, and no sample in flight."""
        start, end = self.scheduled, self.scheduled + count
        samples, guide = end == self.length and self.request.max_tokens, self.request.guide
        allowed: list[bytes] | None = []
        if samples and guide:  # if it is None, `Scheduler.masks` sends the mask later
            allowed = None if self.samples_in_flight else draft.masks or guide.allowed()
        unconfirmed = [PENDING] * self.samples_in_flight + draft.tokens
        sample = self.sample_request(unconfirmed, len(draft.tokens), allowed) if samples else None
        tokens, scoring = self.tokens[start:end] + unconfirmed, self._scoring(start, end)
        tables = [BlockTable(table.first, table.blocks[:]) for table in self.tables]
        images = [
            with_embeddings(ImageTokens(each.file.digest, each.spans), self.embeddings[each.file.digest], start, end)
            for each in self.request.images
        ]
        adapter = self.request.adapter
        chunk = Chunk(self.id, start, tokens, tables, sample, scoring, adapter, self.long_rope, source, saves, images)
        self.scheduled = end
        self.in_flight += 1
        self.samples_in_flight += sample is not None
        return chunk

    def accept(self, chunk: Chunk, result: ChunkResult) -> Output | None:
        self._prompt_scores += result.prompt_scores
        self.computed = chunk.start + len(chunk.tokens) - (chunk.sample.draft if chunk.sample else 0)
        reason: FinishReason | None = None
        tokens = result.tokens
        if not tokens:
            if self.request.max_tokens or self.computed < len(self.tokens):
                return None  # more of the prompt is to come
            reason = "length"
        else:
            stop = next((i for i, token in enumerate(tokens) if token in self.request.stop_ids), None)
            if stop is not None:
                tokens, reason = tokens[: stop + 1], "stop"
            self.tokens += tokens
            if not self.slot:  # accepted draft tokens have their KV, but a recurrent state must replay them
                self.computed += len(tokens) - 1
                self.scheduled += len(tokens) - 1
            self.crashes = 0
            if not reason and self.generated == self.request.max_tokens:
                reason = "length"
        prompt_scores, self._prompt_scores = self._prompt_scores, []
        return Output(self.index, tokens, result.scores[: len(tokens)], prompt_scores, self.cached_tokens or 0, reason)

    def sample_request(self, unconfirmed: list[int], draft: int, allowed: list[bytes] | None) -> SampleRequest:
        request, prompt = self.request, len(self.request.prompt)
        history = self.tokens + unconfirmed if request.sampling.reads_history else []
        banned = list(request.stop_ids) if self.generated < request.min_tokens else []
        until = prompt + request.min_tokens
        return SampleRequest(request.sampling, request.logprobs, history, prompt, banned, until, draft, allowed)

    def _scoring(self, start: int, end: int) -> PromptLogprobsRequest | None:
        first = max(start, self._unscored)
        if self.request.prompt_logprobs is None or not (targets := self.request.prompt[first + 1 : end + 1]):
            return None
        self._unscored = first + len(targets)
        return PromptLogprobsRequest(first - start, targets, self.request.prompt_logprobs)
