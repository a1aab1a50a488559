"""Log-softmax, the cross-entropy gradient and sampling over rows of logits. Sampling needs no sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import cdiv, launch

CHUNK = tl.constexpr(8192)
_WARPS = 16


@triton.jit
def load_chunk(row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    i = first + tl.arange(0, CHUNK)
    return tl.load(row + i, i < VOCAB, -float("inf"))


@triton.jit
def row_argmax(row: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest logit and its first token. The token is -1 if any logit is NaN or +inf, or none is finite."""
    tops, firsts = tl.full((CHUNK,), -float("inf"), tl.float32), tl.zeros((CHUNK,), tl.int32)
    for first in range(0, VOCAB, CHUNK):
        values = load_chunk(row, first, VOCAB)
        values = tl.where(values == values, values, float("inf"))
        tops, firsts = tl.maximum(tops, values), tl.where(values > tops, first, firsts)
    top = tl.max(tops)
    token = tl.min(tl.where(tops == top, firsts + tl.arange(0, CHUNK), VOCAB))
    return top, tl.where(tl.abs(top) < float("inf"), token, -1)


@triton.jit
def kept_weights(
    row: tl.tensor, first: tl.tensor, top: tl.tensor, inv_temp: tl.tensor, cutoff: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """Probabilities relative to the top token's, or 0 below `cutoff`. Filters are cutoffs, so ties stay together."""
    weights = tl.exp((load_chunk(row, first, VOCAB) - top) * inv_temp)
    return tl.where(weights < cutoff, 0.0, weights)


@triton.jit
def kept_total(
    row: tl.tensor, top: tl.tensor, inv_temp: tl.tensor, cutoff: tl.tensor, COUNT: tl.constexpr, VOCAB: tl.constexpr
) -> tl.tensor:
    totals = tl.zeros((CHUNK,), tl.float32)
    for first in range(0, VOCAB, CHUNK):
        weights = kept_weights(row, first, top, inv_temp, cutoff, VOCAB)
        totals += (weights > 0).to(tl.float32) if COUNT else weights
    return tl.sum(totals)


@triton.jit
def highest_cutoff(
    row: tl.tensor, top: tl.tensor, inv_temp: tl.tensor, cutoff: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest cutoff that keeps the `wanted` count or mass. It bisects on the bits, which order positive floats."""
    low, high = cutoff.to(tl.int32, bitcast=True), tl.full((), 0x3F800000, tl.int32)
    while low < high:
        middle = low + (high - low + 1) // 2
        enough = kept_total(row, top, inv_temp, middle.to(tl.float32, bitcast=True), COUNT, VOCAB) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def variates(first: tl.tensor, key: tl.tensor) -> tl.tensor:
    """An exponential variate for each token of a chunk. See `race` in cpu/sample.h."""
    tokens = (first + tl.arange(0, CHUNK)).to(tl.uint32)
    u = (mix(mix(tokens + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32)).to(tl.float32) + 0.5) * 2.0**-32
    # 1 - u would lose a small u, and those are the ones that win.
    return tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(tl.maximum(1 - u, 1e-30)))


@triton.jit
def sample_kernel(logits: tl.tensor, settings: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> None:
    row, params = logits + tl.program_id(0).to(tl.int64) * VOCAB, settings + 5 * tl.program_id(0)
    temperature, top_k, top_p = tl.load(params), tl.load(params + 1), tl.load(params + 2)
    top, token = row_argmax(row, VOCAB)
    if (token >= 0) & (temperature > 0):
        inv_temp = (1 / tl.maximum(temperature, 1e-30)).to(tl.float32)
        cutoff = tl.full((), 1 << 23, tl.int32).to(tl.float32, bitcast=True)  # the smallest normal float
        if top_k > 0:
            cutoff = highest_cutoff(row, top, inv_temp, cutoff, top_k, True, VOCAB)
        if top_p < 1:
            wanted = top_p * kept_total(row, top, inv_temp, cutoff, False, VOCAB)
            cutoff = highest_cutoff(row, top, inv_temp, cutoff, wanted, False, VOCAB)
        cutoff = tl.maximum(cutoff, tl.load(params + 3).to(tl.float32))
        key = tl.load(params + 4).to(tl.int64)
        scores, firsts = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.int32)
        for first in range(0, VOCAB, CHUNK):
            values = kept_weights(row, first, top, inv_temp, cutoff, VOCAB) / variates(first, key)
            scores, firsts = tl.maximum(scores, values), tl.where(values > scores, first, firsts)
        token = tl.min(tl.where(scores == tl.max(scores), firsts + tl.arange(0, CHUNK), VOCAB))
    tl.store(tokens + tl.program_id(0), token)


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """Samples a token per row. A float64 row of `settings` is temperature, top-k, top-p, min-p and the noise's key."""
    tokens = logits.new_empty(logits.shape[0], dtype=torch.int32)
    launch(sample_kernel, (logits.shape[0],), logits, settings, tokens, VOCAB=logits.shape[1], num_warps=_WARPS)
    return tokens


@triton.jit
def log_softmax_kernel(logits: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * VOCAB
    top, _ = row_argmax(logits + start, VOCAB)
    log_total = tl.log(kept_total(logits + start, top, 1.0, 0.0, False, VOCAB))
    for first in range(0, VOCAB, CHUNK):
        i = first + tl.arange(0, CHUNK)
        tl.store(out + start + i, load_chunk(logits + start, first, VOCAB) - top - log_total, i < VOCAB)


def log_softmax(logits: Tensor) -> Tensor:
    out = torch.empty_like(logits)
    launch(log_softmax_kernel, (logits.shape[0],), logits, out, VOCAB=logits.shape[1], num_warps=_WARPS)
    return out


@triton.jit
def label_grad_kernel(logprobs: tl.tensor, labels: tl.tensor, is_local: tl.tensor, VOCAB: tl.constexpr) -> None:
    t, first = tl.program_id(0), tl.program_id(1) * CHUNK
    row, i = logprobs + t.to(tl.int64) * VOCAB, first + tl.arange(0, CHUNK)
    label = tl.where(i == tl.load(labels + t), tl.load(is_local + t), 0.0)
    tl.store(row + i, label - tl.exp(load_chunk(row, first, VOCAB)), i < VOCAB)


def label_gradients(logprobs: Tensor, labels: Tensor, is_local: Tensor) -> None:
    rows, vocab = logprobs.shape
    grid = rows, cdiv(vocab, CHUNK.value)
    launch(label_grad_kernel, grid, logprobs, labels, is_local, VOCAB=vocab, num_warps=_WARPS)
