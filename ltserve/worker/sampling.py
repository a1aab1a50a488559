"""From logits to tokens and scores. Each row is treated alone, and no random state is kept."""

import hashlib
import math
import struct

import numpy as np
import torch
from torch import Tensor

from ltserve.spec.request import Sampling, Score
from ltserve.spec.step import Chunk, ChunkResult, Draw


def draw(logits: Tensor, rows: list[tuple[Chunk, ChunkResult]]) -> None:
    """Samples the token that follows each chunk into its result. Overwrites `logits`."""
    settings: list[float] = []
    wanted: dict[int, tuple[Tensor, int]] = {}
    for i, (chunk, _) in enumerate(rows):
        assert chunk.draw is not None
        sampling = chunk.draw.sampling
        if chunk.draw.logprobs is not None:
            wanted[i] = torch.ops.ltserve.log_softmax(logits[i : i + 1])[0], chunk.draw.logprobs
        if sampling.logit_bias or chunk.draw.history or chunk.draw.banned:
            adjust(logits.numpy()[i], chunk.draw)
        chance = uniform(sampling, chunk.start + len(chunk.tokens)) if sampling.temperature else 0
        settings += sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, chance
    for i, token in enumerate(torch.ops.ltserve.sample.default(logits, settings)):
        result = rows[i][1]
        result.finite = token >= 0
        if result.finite:
            result.token = token
            if i in wanted:
                result.score = score(wanted[i][0], token, wanted[i][1])
                result.finite = is_finite(result.score)


def uniform(sampling: Sampling, position: int) -> float:
    key = struct.pack("<qqq", sampling.seed, sampling.choice, position)
    return (int.from_bytes(hashlib.sha256(key).digest()[:8]) >> 11) / 2**53


def adjust(logits: np.ndarray, draw: Draw) -> None:
    sampling = draw.sampling
    logits[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
    if sampling.repetition_penalty != 1:
        seen = logits[draw.history]
        with np.errstate(all="ignore"):  # an overflow fails the request in the sampler
            logits[draw.history] = np.where(
                seen > 0, seen / sampling.repetition_penalty, seen * sampling.repetition_penalty
            )
    if output := draw.history[draw.prompt_length :]:
        tokens, counts = np.unique(output, return_counts=True)
        logits[tokens] -= (counts * sampling.frequency_penalty + sampling.presence_penalty).astype(np.float32)
    logits[draw.banned] = -np.inf


def score(logprobs: Tensor, token: int, alternatives: int) -> Score:
    values, ids = logprobs.topk(min(alternatives, len(logprobs)))
    return Score(float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


def is_finite(score: Score) -> bool:
    return math.isfinite(score.logprob + sum(value for _, value in score.top))
