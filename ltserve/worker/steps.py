"""Running one step: the stage on all its tokens, then the head on the rows that need logits."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ltserve.kernels import ops
from ltserve.parallel import shares
from ltserve.parallel.mesh import Mesh
from ltserve.profiling.budget import LOGITS_BYTES
from ltserve.spec.step import PENDING, Chunk, ChunkResult, Scoring, StepPlan, StepResult
from ltserve.worker import sampling
from ltserve.worker.adapters import AdapterCache
from ltserve.worker.graphs import Graphs
from ltserve.worker.pages import Pages

Pair = tuple[Chunk, ChunkResult]


class Stepper:
    def __init__(
        self, graphs: Graphs, adapters: AdapterCache, pages: Pages, host: Pages, vocab_size: int, mesh: Mesh
    ) -> None:
        self._graphs, self._adapters, self._mesh = graphs, adapters, mesh
        self._shares = [len(shares.of_width(vocab_size, i, mesh.stage.size)) for i in range(mesh.stage.size)]
        self._pages, self._host = pages, host
        self._head_rows = max(1, LOGITS_BYTES // (4 * vocab_size))
        self._sampled: dict[int, int] = {}
        self._kernel_seconds = 0.0

    def run(self, plan: StepPlan) -> StepResult:
        chunks, mesh = plan.chunks, self._mesh
        if plan.paging:
            self._pages.rearrange(plan.paging, self._host)
        if not chunks:
            return StepResult(plan.number, [], 0)
        for chunk in chunks:
            self._fill_pending(chunk)
        inputs, positions, rows, tables = _inputs(chunks)
        self._pages.use(max(max(chunk.blocks) for chunk in chunks))
        adapters, faults = self._choose_adapters(chunks)
        if earlier := mesh.incoming.get("serving"):
            inputs = earlier.receive(len(inputs), self._graphs.rank.carried)
        hidden, results = self._graphs.stage(inputs, positions, rows, tables, self._pages.tensors, adapters), []
        if onward := mesh.outgoing.get("serving"):
            onward.send(hidden)
        else:
            results = self._finish(chunks, hidden)
        before, self._kernel_seconds = self._kernel_seconds, torch.ops.ltserve.kernel_seconds.default()
        return StepResult(plan.number, results if mesh.speaks else [], self._kernel_seconds - before, faults)

    def _finish(self, chunks: list[Chunk], hidden: Tensor) -> list[ChunkResult]:
        """Every rank of the last stage draws the same tokens from the same bits, so none waits to be told them."""
        results = [ChunkResult() for _ in chunks]
        drawing = list(zip(chunks, results, strict=True))
        # In decoding every row is drawn from, and the sampler's own check for NaN is enough.
        if not all(chunk.draw and len(chunk.tokens) == 1 + chunk.draw.draft and not chunk.scoring for chunk in chunks):
            hidden, drawing = self._read_prompts(hidden, drawing)
        self._draw(hidden, drawing)
        self._sampled = {chunk.sequence: result.tokens[-1] for chunk, result in drawing if result.tokens}
        return results

    def _choose_adapters(self, chunks: list[Chunk]) -> tuple[ops.Adapters | None, dict[int, str]]:
        if not (named := dict.fromkeys(chunk.adapter for chunk in chunks if chunk.adapter)):
            return None, {}
        admitted, slots, faults = self._adapters.admit(named), [], {}
        for i, chunk in enumerate(chunks):
            slot = admitted[chunk.adapter] if chunk.adapter else -1
            if isinstance(slot, str):
                faults[i] = slot
            slots += [-1 if isinstance(slot, str) else slot] * len(chunk.tokens)
        return self._adapters.slots.choose(_indices(slots)), faults

    def _logits(self, hidden: Tensor) -> Tensor:
        ours = self._graphs.head(hidden)
        if len(self._shares) == 1:
            return ours
        parts = self._mesh.stage.gather(functional.pad(ours, (0, max(self._shares) - ours.shape[1])))
        return torch.cat([part[:, :size] for part, size in zip(parts, self._shares, strict=True)], dim=1)

    def _draw(self, hidden: Tensor, drawing: list[Pair]) -> None:
        rows = [(chunk.draw, position) for chunk, _ in drawing if chunk.draw for position in _positions(chunk)]
        drawn: list[sampling.Drawn] = []
        for i in range(0, len(rows), self._head_rows):
            some = slice(i, i + self._head_rows)
            logits = self._logits(hidden[some].clone() if len(rows) > self._head_rows else hidden)
            drawn += sampling.draw(logits, rows[some])
            del logits  # before the next are made
        end = 0
        for chunk, result in drawing:
            first, end = end, end + len(_positions(chunk))
            guesses = chunk.tokens[len(chunk.tokens) - (end - first - 1) :]
            for (token, score), guess in zip(drawn[first:end], [*guesses, None], strict=True):
                if token < 0:
                    result.finite = False
                    break
                result.tokens.append(token)
                result.scores += [score] if score else []
                if token != guess:
                    break

    def _fill_pending(self, chunk: Chunk) -> None:
        if chunk.tokens[-1] == PENDING:
            # If the draw failed, so has the request, and any token will do for a result that nobody reads.
            chunk.tokens[-1] = self._sampled.get(chunk.sequence, 0)
            if chunk.draw and chunk.draw.history:
                chunk.draw.history[-1] = chunk.tokens[-1]

    def _read_prompts(self, hidden: Tensor, pairs: list[Pair]) -> tuple[Tensor, list[Pair]]:
        """Checks and scores each chunk. Returns those that draw, with the hidden states that they draw from."""
        # A NaN in a token's keys or values reaches its own hidden state, so this also guards the prefix cache.
        finite = np.isfinite(hidden.numpy()).all(axis=1).tolist()
        drawing: list[Pair] = []
        last_rows: list[int] = []
        end = 0
        for chunk, result in pairs:
            first, end = end, end + len(chunk.tokens)
            result.finite = all(finite[first:end])
            if result.finite and chunk.scoring:
                self._score(hidden[first:end], chunk.scoring, result)
            if result.finite and chunk.draw:
                drawing.append((chunk, result))
                last_rows += range(end - 1 - chunk.draw.draft, end)
        return hidden[last_rows], drawing

    def _score(self, hidden: Tensor, scoring: Scoring, result: ChunkResult) -> None:
        hidden = hidden[scoring.offset : scoring.offset + len(scoring.targets)]
        for i in range(0, len(hidden), self._head_rows):
            rows = slice(i, i + self._head_rows)
            logprobs = torch.ops.ltserve.log_softmax(self._logits(hidden[rows].clone()))
            for j, target in enumerate(scoring.targets[rows]):
                result.prompt_scores.append(sampling.score(logprobs[j], target, scoring.logprobs))
            del logprobs
        result.finite = all(map(sampling.is_finite, result.prompt_scores))


def _positions(chunk: Chunk) -> range:
    """That the chunk's draws would fill."""
    end = chunk.start + len(chunk.tokens)
    return range(end - chunk.draw.draft, end + 1) if chunk.draw else range(0)


def _inputs(chunks: list[Chunk]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ids: list[int] = []
    positions: list[int] = []
    rows: list[int] = []
    width = max(len(chunk.blocks) for chunk in chunks)
    for row, chunk in enumerate(chunks):
        ids += chunk.tokens
        positions += range(chunk.start, chunk.start + len(chunk.tokens))
        rows += [row] * len(chunk.tokens)
    tables = [chunk.blocks + [0] * (width - len(chunk.blocks)) for chunk in chunks]
    return _indices(ids), _indices(positions), _indices(rows), _indices(tables)


def _indices(values: list[int] | list[list[int]]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))  # several times faster than torch.tensor
