"""From logits to tokens and scores. Each row is treated alone, and no random state is kept."""

import hashlib
import math
import struct
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ltserve.spec.request import Sampling, TokenLogprobs
from ltserve.spec.step import SampleRequest
from ltserve.worker.graphs import Graphs

Row = tuple[SampleRequest, int, int]
"""A row of logits' request, its position, and its index within its chunk."""

Sampled = tuple[int, TokenLogprobs | None]
"""A token, or -1 if the logits were not finite, and its score if one was asked for."""

# Maps each byte of a grammar mask to the logit biases of its eight tokens.
_BIASES = np.array([[0 if octet >> bit & 1 else -np.inf for bit in range(8)] for octet in range(256)], np.float32)


def sample(graphs: Graphs, logits: Tensor, rows: list[Row]) -> list[Sampled]:
    """Samples each row of `logits`, overwriting it."""
    settings: list[float] = []
    wanted: dict[int, tuple[Tensor, int]] = {}
    for i, (request, position, index) in enumerate(rows):
        sampling = request.sampling
        if request.logprobs is not None:
            wanted[i] = graphs.log_softmax(logits[i : i + 1].clone()), request.logprobs
        if sampling.logit_bias or request.history or position < request.banned_until:
            _adjust_on_device(logits[i], request, position)
        if sampling.suppress_tokens:  # not a bias, which would make every request to such a model wait for the device
            logits[i].index_fill_(0, _indices_at(sampling.suppress_tokens, logits.device), -math.inf)
        if request.allowed:
            apply_mask(logits[i], request.allowed[index])
        key = noise_key(sampling, position) if sampling.temperature else 0
        settings += sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, key
    sampled: list[Sampled] = [(token, None) for token in graphs.sample(logits, settings)]
    for i, (logprobs, alternatives) in wanted.items():
        (scored,) = scores(logprobs, [max(0, sampled[i][0])], alternatives)
        sampled[i] = sampled[i][0] if is_finite(scored) else -1, scored
    return sampled


def noise_key(sampling: Sampling, position: int) -> int:
    """The key of the Gumbel noise that decides one token. It has 53 bits, as it reaches the kernel in a float64."""
    packed = struct.pack("<qqq", sampling.seed, sampling.choice, position)
    return int.from_bytes(hashlib.sha256(packed).digest()[:8]) >> 11


def adjust(logits: np.ndarray, request: SampleRequest, position: int) -> None:
    sampling, history = request.sampling, request.history[:position]
    logits[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
    if sampling.repetition_penalty != 1:
        seen = logits[history]
        with np.errstate(all="ignore"):  # an overflow fails the request in the sampler
            logits[history] = np.where(seen > 0, seen / sampling.repetition_penalty, seen * sampling.repetition_penalty)
    if output := history[request.prompt_length :]:
        tokens, counts = np.unique(output, return_counts=True)
        logits[tokens] -= (counts * sampling.frequency_penalty + sampling.presence_penalty).astype(np.float32)
    if position < request.banned_until:
        logits[request.banned] = -np.inf


def apply_mask(logits: Tensor, allowed: bytes) -> None:
    """Applies a grammar mask. It adds -inf instead of assigning it, so that a NaN is not hidden."""
    octets = np.frombuffer(allowed, np.uint8)
    if logits.is_cpu:
        row = logits.numpy()
        row += _BIASES.take(octets, axis=0).ravel()[: len(row)]
    else:
        indices = torch.from_numpy(octets.astype(np.int32)).to(logits.device)
        logits += _biases_at(logits.device).index_select(0, indices).view(-1)[: len(logits)]


@cache
def _biases_at(torch_device: torch.device) -> Tensor:
    return torch.from_numpy(_BIASES).to(torch_device)


@cache
def _indices_at(tokens: tuple[int, ...], torch_device: torch.device) -> Tensor:
    return torch.tensor(tokens, device=torch_device)


def _adjust_on_device(logits: Tensor, request: SampleRequest, position: int) -> None:
    if logits.is_cpu:
        adjust(logits.numpy(), request, position)
        return
    touched = torch.tensor(
        list({*request.sampling.logit_bias, *request.history[:position], *request.banned}), dtype=torch.int64
    )
    row, indices = torch.empty(len(logits)), touched.to(logits.device)
    row[touched] = logits[indices].cpu()
    adjust(row.numpy(), request, position)
    logits[indices] = row[touched].to(logits.device)


def scores(logprobs: Tensor, tokens: list[int], alternatives: int) -> list[TokenLogprobs]:
    """Returns the logprob of one token in each row, with that row's top alternatives."""
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])[:, 0]
    values, ids = logprobs.topk(min(alternatives, logprobs.shape[1]))
    rows = zip(chosen.tolist(), ids.tolist(), values.tolist(), strict=True)
    return [TokenLogprobs(logprob, list(zip(*top, strict=True))) for logprob, *top in rows]


def is_finite(score: TokenLogprobs) -> bool:
    return math.isfinite(score.logprob + sum(value for _, value in score.top))
