"""From a row of logits to log-probabilities, to the cross-entropy's gradient, or to a token. Nothing is sorted."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import launch, tiles

CHUNK = tl.constexpr(8192)
_WARPS = 16


@triton.jit
def chunk_of(row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    i = first + tl.arange(0, CHUNK)
    return tl.load(row + i, i < VOCAB, -float("inf"))


@triton.jit
def likeliest(row: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first largest logit and its token, which is -1 if any is NaN or +inf, or none is finite."""
    tops, firsts = tl.full((CHUNK,), -float("inf"), tl.float32), tl.zeros((CHUNK,), tl.int32)
    for first in range(0, VOCAB, CHUNK):
        values = chunk_of(row, first, VOCAB)
        values = tl.where(values == values, values, float("inf"))
        tops, firsts = tl.maximum(tops, values), tl.where(values > tops, first, firsts)
    top = tl.max(tops)
    token = tl.min(tl.where(tops == top, firsts + tl.arange(0, CHUNK), VOCAB))
    return top, tl.where(tl.abs(top) < float("inf"), token, -1)


@triton.jit
def kept_weights(
    row: tl.tensor, first: tl.tensor, top: tl.tensor, sharpness: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """Relative to the likeliest token's. Each filter is a floor on them, so tokens that tie stay together."""
    weights = tl.exp((chunk_of(row, first, VOCAB) - top) * sharpness)
    return tl.where(weights < floor, 0.0, weights)


@triton.jit
def kept_total(
    row: tl.tensor, top: tl.tensor, sharpness: tl.tensor, floor: tl.tensor, COUNT: tl.constexpr, VOCAB: tl.constexpr
) -> tl.tensor:
    totals = tl.zeros((CHUNK,), tl.float32)
    for first in range(0, VOCAB, CHUNK):
        weights = kept_weights(row, first, top, sharpness, floor, VOCAB)
        totals += (weights > 0).to(tl.float32) if COUNT else weights
    return tl.sum(totals)


@triton.jit
def highest_floor(
    row: tl.tensor, top: tl.tensor, sharpness: tl.tensor, floor: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr,
    VOCAB: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """That keeps what is `wanted`, by bisection on the bits, in which positive floats are ordered."""
    low, high = floor.to(tl.int32, bitcast=True), tl.full((), 0x3F800000, tl.int32)
    while low < high:
        middle = low + (high - low + 1) // 2
        enough = kept_total(row, top, sharpness, middle.to(tl.float32, bitcast=True), COUNT, VOCAB) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def sample_kernel(logits: tl.tensor, settings: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> None:
    row, ours = logits + tl.program_id(0).to(tl.int64) * VOCAB, settings + 5 * tl.program_id(0)
    temperature, top_k, top_p = tl.load(ours), tl.load(ours + 1), tl.load(ours + 2)
    top, token = likeliest(row, VOCAB)
    if (token >= 0) & (temperature > 0):
        sharpness = (1 / tl.maximum(temperature, 1e-30)).to(tl.float32)
        floor = tl.full((), 1 << 23, tl.int32).to(tl.float32, bitcast=True)  # the least normal float
        if top_k > 0:
            floor = highest_floor(row, top, sharpness, floor, top_k, True, VOCAB)
        if top_p < 1:
            wanted = top_p * kept_total(row, top, sharpness, floor, False, VOCAB)
            floor = highest_floor(row, top, sharpness, floor, wanted, False, VOCAB)
        floor = tl.maximum(floor, tl.load(ours + 3).to(tl.float32))
        left = tl.load(ours + 4) * kept_total(row, top, sharpness, floor, False, VOCAB)
        first = tl.zeros((), tl.int32)
        while first < VOCAB:  # if rounding leaves the draw just past the end, the likeliest token stands
            weights = kept_weights(row, first, top, sharpness, floor, VOCAB)
            mass = tl.sum(weights)
            if left < mass:
                passed = (tl.cumsum(weights) > left.to(tl.float32)) & (weights > 0)
                found = tl.min(tl.where(passed, first + tl.arange(0, CHUNK), VOCAB))
                token, first = tl.where(found < VOCAB, found, token), tl.where(found < VOCAB, VOCAB, first)
            left, first = left - mass, first + CHUNK
    tl.store(tokens + tl.program_id(0), token)


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """`settings` are float64, and a row has its temperature, top-k, top-p, min-p, and a draw from [0, 1)."""
    tokens = logits.new_empty(logits.shape[0], dtype=torch.int32)
    launch(sample_kernel, (logits.shape[0],), logits, settings, tokens, VOCAB=logits.shape[1], num_warps=_WARPS)
    return tokens


@triton.jit
def log_softmax_kernel(logits: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * VOCAB
    top, _ = likeliest(logits + start, VOCAB)
    log_total = tl.log(kept_total(logits + start, top, 1.0, 0.0, False, VOCAB))
    for first in range(0, VOCAB, CHUNK):
        i = first + tl.arange(0, CHUNK)
        tl.store(out + start + i, chunk_of(logits + start, first, VOCAB) - top - log_total, i < VOCAB)


def log_softmax(logits: Tensor) -> Tensor:
    out = torch.empty_like(logits)
    launch(log_softmax_kernel, (logits.shape[0],), logits, out, VOCAB=logits.shape[1], num_warps=_WARPS)
    return out


@triton.jit
def slope_kernel(logprobs: tl.tensor, places: tl.tensor, held: tl.tensor, VOCAB: tl.constexpr) -> None:
    t, first = tl.program_id(0), tl.program_id(1) * CHUNK
    row, i = logprobs + t.to(tl.int64) * VOCAB, first + tl.arange(0, CHUNK)
    label = tl.where(i == tl.load(places + t), tl.load(held + t), 0.0)
    tl.store(row + i, label - tl.exp(chunk_of(row, first, VOCAB)), i < VOCAB)


def label_gradients(logprobs: Tensor, places: Tensor, held: Tensor) -> None:
    rows, vocab = logprobs.shape
    launch(slope_kernel, (rows, tiles(vocab, CHUNK.value)), logprobs, places, held, VOCAB=vocab, num_warps=_WARPS)
