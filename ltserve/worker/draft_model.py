"""Runs a draft model, which proposes tokens for the served model to verify.

It samples as the request does and with the same noise, so it tends to pick the token that will be sampled. Its cache is
its own: a fixed run of blocks for each of a few sequences, which the front process knows nothing of.
"""

import math
import time
from dataclasses import dataclass, field

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from ltserve.package.reader import Package
from ltserve.profiling.shape import ModelShape
from ltserve.spec.step import (
    CONFIDENCE_LEVELS,
    DRAFT_SEQUENCES,
    BlockTable,
    Chunk,
    DraftRequest,
    DraftResult,
    SavedState,
    Slot,
)
from ltserve.worker import sampling
from ltserve.worker.graphs import Graphs
from ltserve.worker.inputs import input_builder
from ltserve.worker.pages import Pages

FIRST_PASS_TOKENS = 8  # any more of a context that are not cached are read beforehand, and are not timed


@dataclass(eq=False)
class _Context:
    """One sequence's share of the cache."""

    tables: list[BlockTable]
    state: Slot  # the recurrent state after `tokens`
    scratch: Slot  # that after draft tokens, which cannot be rewound
    sequence: int | None = None
    tokens: list[int] = field(default_factory=list)

    def reusable(self, tokens: list[int]) -> int:
        """How many of `tokens` are cached. The last is always computed, for its logits."""
        size = min(len(self.tokens), len(tokens) - 1)
        if self.tokens[:size] != tokens[:size]:
            size = next(i for i, (ours, theirs) in enumerate(zip(self.tokens, tokens, strict=False)) if ours != theirs)
        return 0 if self.state and size < len(self.tokens) else size

    def extend(self, tokens: list[int]) -> Chunk:
        start, self.tokens = len(self.tokens), self.tokens + tokens
        saves = [SavedState(len(self.tokens), self.state)] if self.state else []
        return Chunk(0, start, tokens, self.tables, source=self.state, saves=saves)

    def speculate(self, drafted: list[int]) -> Chunk:
        """The chunk for the latest of the draft tokens."""
        if not self.state:
            return self.extend(drafted[-1:])
        end, source = len(self.tokens) + len(drafted), self.scratch if len(drafted) > 1 else self.state
        return Chunk(0, end - 1, drafted[-1:], self.tables, source=source, saves=[SavedState(end, self.scratch)])


class DraftModel:
    def __init__(self, package: Package, target: Graphs, vocab_size: int) -> None:
        """It uses the `target` model's sampler, for `vocab_size` tokens. Two models may pad one vocabulary unalike."""
        self.graphs, self._target = Graphs(package), target
        self._own_vocab, self._vocab_size = package.manifest.vocab_size, vocab_size
        shape = ModelShape.of(package.manifest, native := self.graphs.native)
        width = shape.table_width(shape.draft_context)
        self.pages = Pages(self.graphs.rank.cache, shape.draft_blocks + target.device.gpu)
        self._builder = input_builder(self.graphs, self.pages, self.graphs.no_slots, DRAFT_SEQUENCES, width)
        self._contexts: list[_Context] = []  # least recently used first
        for blocks in np.arange(shape.draft_blocks, dtype=np.int32).reshape(DRAFT_SEQUENCES, -1):
            state, scratch, paged = np.split(blocks, [native.slot_blocks, 2 * native.slot_blocks])
            tables = [BlockTable(0, table) for table in paged.reshape(-1, width).tolist()]
            self._contexts.append(_Context(tables, state.tobytes(), scratch.tobytes()))
        self.pages.mark_used(shape.draft_blocks - 1)

    @property
    def resident(self) -> int:
        return self.graphs.rank.weight_bytes + self.pages.resident()

    def propose(self, requests: list[DraftRequest]) -> tuple[list[DraftResult], float]:
        """Drafts for all the requests together. Also returns the mean seconds of a pass."""
        torch.ops.ltserve.count_experts(False)
        contexts = self._assign(requests)
        chunks = {i: self._catch_up(contexts[i], request.context) for i, request in enumerate(requests)}
        results, chances = [DraftResult([], []) for _ in requests], [1.0] * len(requests)
        began, passes = time.perf_counter(), 0
        while chunks:
            rows = [_sample_row(requests[i], results[i].tokens) for i in chunks]
            sampled = sampling.sample(self._target, self._logits(list(chunks.values())), rows)
            active, chunks, passes = list(chunks), {}, passes + 1
            for i, (token, score) in zip(active, sampled, strict=True):
                if token < 0 or not score:  # an overflow, which may have reached the cache
                    contexts[i].tokens = []
                    continue
                level = min(CONFIDENCE_LEVELS - 1, int(math.exp(score.logprob) * CONFIDENCE_LEVELS))
                request, result = requests[i], results[i]
                result.tokens.append(token)
                result.levels.append(level)
                chances[i] *= request.chances[level]
                if len(result.tokens) < request.limit and chances[i] >= request.floor and token not in request.stop_ids:
                    chunks[i] = contexts[i].speculate(result.tokens)
        torch.ops.ltserve.count_experts(True)
        return results, (time.perf_counter() - began) / passes

    def _assign(self, requests: list[DraftRequest]) -> list[_Context]:
        """Gives each sequence the context that it had, or else the least recently used."""
        held = {context.sequence: context for context in self._contexts}
        kept = [held.get(request.sequence) for request in requests]
        others = [context for context in self._contexts if context not in kept]
        assigned = [context or others.pop(0) for context in kept]
        for context, request in zip(assigned, requests, strict=True):
            context.sequence = request.sequence
        self._contexts = others + assigned
        return assigned

    def _catch_up(self, context: _Context, tokens: list[int]) -> Chunk:
        """Computes what the cache lacks of `tokens`, apart from the chunk that it returns."""
        if max(tokens) >= self._own_vocab:
            tokens = [min(token, self._own_vocab - 1) for token in tokens]
        del context.tokens[context.reusable(tokens) :]
        while len(missing := tokens[len(context.tokens) :]) > FIRST_PASS_TOKENS:
            self._builder.run([context.extend(missing[:-1][: self.graphs.native.max_tokens])], None, None)
            self.graphs.device.synchronize()
        return context.extend(missing)

    def _logits(self, chunks: list[Chunk]) -> Tensor:
        hidden = self._builder.run(chunks, None, None)
        if len(hidden) > len(chunks):
            hidden = hidden[(np.cumsum([len(chunk.tokens) for chunk in chunks]) - 1).tolist()]
        logits, padding = self.graphs.head(hidden), self._vocab_size - self._own_vocab
        return functional.pad(logits, (0, padding), value=-math.inf) if padding else logits


def _sample_row(request: DraftRequest, drafted: list[int]) -> sampling.Row:
    sample = request.sample
    history, allowed = sample.history and sample.history + drafted, [] if drafted else sample.allowed
    position = request.origin + len(request.context) + len(drafted)
    return replace(sample, logprobs=0, history=history, allowed=allowed), position, 0
