"""Runs one step: this rank's layers on all its tokens, then the LM head and the sampler on the rows that need them."""

import time
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from ltserve.parallel import partition
from ltserve.parallel.mesh import Mesh
from ltserve.spec.step import PENDING, Chunk, ChunkResult, Masks, PromptLogprobsRequest, StepPlan, StepResult
from ltserve.worker import sampling
from ltserve.worker.adapters import AdapterCache
from ltserve.worker.disk import DiskWaits
from ltserve.worker.draft_model import DraftModel
from ltserve.worker.graphs import Graphs
from ltserve.worker.inputs import InputBuilder
from ltserve.worker.pages import Pages

Pair = tuple[Chunk, ChunkResult]


class ModelRunner:
    def __init__(
        self,
        graphs: Graphs,
        builder: InputBuilder,
        adapters: AdapterCache,
        pages: Pages,
        host: Pages,
        vocab_size: int,
        mesh: Mesh,
        disk: DiskWaits,
        draft: DraftModel | None,
    ) -> None:
        self._graphs, self._builder, self._adapters, self._mesh = graphs, builder, adapters, mesh
        tp_size = mesh.tp_group.size
        self._vocab_shards = [len(partition.aligned_shard_range(vocab_size, i, tp_size)) for i in range(tp_size)]
        self._pages, self._host, self._disk, self._draft = pages, host, disk, draft
        self._head_rows = graphs.device.target.head_rows(vocab_size)
        self._sampled: dict[int, int] = {}
        self._kernel_seconds = 0.0

    def run(self, plan: StepPlan, masks: Callable[[], Masks]) -> StepResult:
        chunks, mesh = plan.chunks, self._mesh
        if plan.paging:
            self._pages.apply_paging(plan.paging, self._host)
        if plan.drafts and self._draft:
            began = time.perf_counter()
            drafts, seconds = self._draft.propose(plan.drafts)
            return StepResult(plan.number, [], self._seconds_since(began), {}, seconds, drafts)
        if not chunks:
            return StepResult(plan.number, [], 0)
        for chunk in chunks:
            self._fill_pending(chunk)
        written = [table.blocks for chunk in chunks for table in chunk.tables]
        if saved := b"".join(save.slot for chunk in chunks for save in chunk.saves):
            written.append([int(np.frombuffer(saved, np.int32).max())])
        self._pages.mark_used(max(map(max, written)))
        (slots, errors), received = self._choose_adapters(chunks), None
        if previous := mesh.incoming.get("serving"):
            received = previous.receive(sum(len(chunk.tokens) for chunk in chunks), self._graphs.rank.input_width)
        began = time.perf_counter()
        hidden, results = self._builder.run(chunks, slots, received), []
        if following := mesh.outgoing.get("serving"):
            following.send(hidden)
        else:
            results = self._finish(_with_masks(chunks, masks), hidden)
        kernel_seconds, results = self._seconds_since(began), results if mesh.is_output_rank else []
        return StepResult(plan.number, results, kernel_seconds, errors, time.perf_counter() - began)

    def _seconds_since(self, began: float) -> float:
        """The step's time in kernels. GPU kernels are not timed one by one, so there it is the time since `began`."""
        if self._graphs.device.gpu:
            self._graphs.device.synchronize()
            return time.perf_counter() - began
        before, self._kernel_seconds = self._kernel_seconds, torch.ops.ltserve.kernel_seconds.default()
        return float(self._kernel_seconds - before)

    def _finish(self, chunks: list[Chunk], hidden: Tensor) -> list[ChunkResult]:
        """Scores and samples. The last stage's ranks have identical logits, so they need not broadcast tokens."""
        results = [ChunkResult() for _ in chunks]
        to_sample = list(zip(chunks, results, strict=True))
        # When decoding, every row is sampled from, and the sampler's own check for NaN is enough.
        if not all(
            chunk.sample and len(chunk.tokens) == 1 + chunk.sample.draft and not chunk.scoring for chunk in chunks
        ):
            hidden, to_sample = self._process_prompts(hidden, to_sample)
        self._sample(hidden, to_sample)
        self._sampled = {chunk.sequence: result.tokens[-1] for chunk, result in to_sample if result.tokens}
        return results

    def _choose_adapters(self, chunks: list[Chunk]) -> tuple[list[int] | None, dict[int, str]]:
        if not (named := dict.fromkeys(chunk.adapter for chunk in chunks if chunk.adapter)):
            return None, {}
        absent = any(adapter.folder and adapter.digest not in self._adapters.on_device.by_digest for adapter in named)
        with self._disk.waiting() if absent else nullcontext():
            admitted = self._adapters.admit(named)
        slots, errors = [], {}
        for i, chunk in enumerate(chunks):
            slot = admitted[chunk.adapter] if chunk.adapter else -1
            if isinstance(slot, str):
                errors[i] = slot
            slots += [-1 if isinstance(slot, str) else slot] * len(chunk.tokens)
        return slots, errors

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self._graphs.head(hidden)
        if len(self._vocab_shards) == 1:
            return logits
        parts = self._mesh.tp_group.gather(functional.pad(logits, (0, max(self._vocab_shards) - logits.shape[1])))
        return torch.cat([part[:, :size] for part, size in zip(parts, self._vocab_shards, strict=True)], dim=1)

    def _sample(self, hidden: Tensor, to_sample: list[Pair]) -> None:
        rows = [
            (chunk.sample, at, i) for chunk, _ in to_sample if chunk.sample for i, at in enumerate(_positions(chunk))
        ]
        sampled: list[sampling.Sampled] = []
        for i in range(0, len(rows), self._head_rows):
            part = slice(i, i + self._head_rows)
            logits = self._logits(hidden[part].clone() if len(rows) > self._head_rows else hidden)
            sampled += sampling.sample(self._graphs, logits, rows[part])
            del logits  # free them before the next slice is computed
        end = 0
        for chunk, result in to_sample:
            first, end = end, end + len(_positions(chunk))
            drafts = chunk.tokens[len(chunk.tokens) - (end - first - 1) :]
            for (token, score), draft_token in zip(sampled[first:end], [*drafts, None], strict=True):
                if token < 0:
                    result.finite = False
                    break
                result.tokens.append(token)
                result.scores += [score] if score else []
                if token != draft_token:
                    break

    def _fill_pending(self, chunk: Chunk) -> None:
        if chunk.tokens[-1] == PENDING:
            # If sampling failed, so has the request: nobody reads this result, and any token will do.
            chunk.tokens[-1] = self._sampled.get(chunk.sequence, 0)
            if chunk.sample and chunk.sample.history:
                chunk.sample.history[-1] = chunk.tokens[-1]

    def _process_prompts(self, hidden: Tensor, pairs: list[Pair]) -> tuple[Tensor, list[Pair]]:
        """Checks each chunk for NaN, and scores its prompt. Returns the hidden states and the chunks to sample."""
        # A NaN in a token's keys or values reaches its own hidden state, so this also guards the prefix cache.
        finite = (np.isfinite(hidden.numpy()) if hidden.is_cpu else hidden.isfinite()).all(1).tolist()
        to_sample: list[Pair] = []
        last_rows: list[int] = []
        end = 0
        for chunk, result in pairs:
            first, end = end, end + len(chunk.tokens)
            result.finite = all(finite[first:end])
            if result.finite and chunk.scoring:
                self._score(hidden[first:end], chunk.scoring, result)
            if result.finite and chunk.sample:
                to_sample.append((chunk, result))
                last_rows += range(end - 1 - chunk.sample.draft, end)
        return hidden[last_rows], to_sample

    def _score(self, hidden: Tensor, scoring: PromptLogprobsRequest, result: ChunkResult) -> None:
        hidden = hidden[scoring.offset : scoring.offset + len(scoring.targets)]
        for i in range(0, len(hidden), self._head_rows):
            rows = slice(i, i + self._head_rows)
            logprobs = self._graphs.log_softmax(self._logits(hidden[rows].clone()))
            result.prompt_scores += sampling.scores(logprobs, scoring.targets[rows], scoring.logprobs)
            del logprobs
        result.finite = all(map(sampling.is_finite, result.prompt_scores))


def _with_masks(chunks: list[Chunk], masks: Callable[[], Masks]) -> list[Chunk]:
    if not any(chunk.sample and chunk.sample.allowed is None for chunk in chunks):
        return chunks
    allowed_by_id = masks().allowed
    return [
        replace(chunk, sample=replace(chunk.sample, allowed=[allowed_by_id[chunk.sequence]]))
        if chunk.sample and chunk.sequence in allowed_by_id
        else chunk
        for chunk in chunks
    ]


def _positions(chunk: Chunk) -> range:
    """The positions of the tokens that the chunk samples."""
    end = chunk.start + len(chunk.tokens)
    return range(end - chunk.sample.draft, end + 1) if chunk.sample else range(0)
