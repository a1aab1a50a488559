"""Multi-LoRA for a linear layer, as in Punica: shrink computes x A^T for each token, and expand multiplies by B^T.

A tile of tokens is multiplied once for each adapter slot in it, and each token keeps the result for its own slot. An
entry has the fields of `ops.LORA_ENTRY`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import cdiv, half_dtype, launch, to_half
from ltserve.spec.training import MAX_RANK

LORA_TOKENS = tl.constexpr(16)  # the smallest tile side that tensor cores accept, here and below
LORA_RANKS = tl.constexpr(16)
LORA_DEPTH = tl.constexpr(128)
LORA_MAX_RANK = tl.constexpr(MAX_RANK)
NO_SLOT = tl.constexpr(1 << 30)
_SPANS = 8
LEAST_SLOT_FLOATS = tl.constexpr(4)  # more than the 2 that tracing assumes of every size


@triton.jit
def next_slot(chosen: tl.tensor, after: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(chosen > after, chosen, NO_SLOT))


@triton.jit
def lora_a_pointer(
    factors: tl.tensor, slot: tl.tensor, slot_floats: tl.tensor, entry: tl.tensor, expert: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The address of A, which B follows. Experts' matrices are consecutive, and a dense layer counts as expert 0."""
    each = tl.load(entry + 1) * (INPUTS + tl.load(entry + 3))
    return factors + slot.to(tl.int64) * slot_floats + tl.load(entry) + expert * each


@triton.jit
def lora_shrink(
    x: tl.tensor, x_rows: tl.tensor, chosen: tl.tensor, expert: tl.tensor, factors: tl.tensor, entries: tl.tensor,
    out: tl.tensor, t: tl.tensor, part: tl.tensor, piece: tl.tensor, tokens: tl.tensor, slot_floats: tl.tensor,
    STRIDE: tl.constexpr, PARTS: tl.constexpr, INPUTS: tl.constexpr, SPAN: tl.constexpr, SPLIT: tl.constexpr,
    HALF: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies rows `x_rows` of `x` by their slots' A, and stores the results in rows `t` of `out`."""
    rows, sources = t[:, None].to(tl.int64), x_rows[:, None].to(tl.int64)
    slot = next_slot(chosen, -1)
    while slot != NO_SLOT:
        entry = entries + slot * STRIDE + part * 5
        rank, in_slot = tl.load(entry + 1), chosen[:, None] == slot
        a = lora_a_pointer(factors, slot, slot_floats, entry, expert, INPUTS)
        for first_rank in range(0, rank, LORA_RANKS):
            r = first_rank + tl.arange(0, LORA_RANKS)[None, :]
            total = tl.zeros((LORA_TOKENS, LORA_RANKS), tl.float32)
            for first in range(piece * SPAN, (piece + 1) * SPAN if SPLIT else INPUTS, SPAN):
                acc = tl.zeros((LORA_TOKENS, LORA_RANKS), tl.float32)
                for start in range(first, tl.minimum(first + SPAN, INPUTS), LORA_DEPTH):
                    k = start + tl.arange(0, LORA_DEPTH)
                    left = tl.load(x + sources * INPUTS + k[None, :], in_slot & (k[None, :] < INPUTS), 0.0)
                    right = tl.load(a + r * INPUTS + k[:, None], (r < rank) & (k[:, None] < INPUTS), 0.0)
                    acc = tl.dot(to_half(left, HALF), to_half(right, HALF), acc)
                total += acc
            tl.store(out + ((piece * tokens + rows) * PARTS + part) * LORA_MAX_RANK + r, total, in_slot)
        slot = next_slot(chosen, slot)


@triton.jit(do_not_specialize=["tokens", "slot_floats"])
def shrink_kernel(
    x: tl.tensor, slots: tl.tensor, factors: tl.tensor, entries: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, slot_floats: tl.tensor,
    STRIDE: tl.constexpr, PARTS: tl.constexpr, INPUTS: tl.constexpr, SPAN: tl.constexpr, SPLIT: tl.constexpr,
    HALF: tl.constexpr,
) -> None:  # fmt: skip
    """With `SPLIT`, a program handles one token and one span of its inputs."""
    PER_PROGRAM: tl.constexpr = 1 if SPLIT else LORA_TOKENS
    t, part, piece = tl.program_id(0) * PER_PROGRAM + tl.arange(0, LORA_TOKENS), tl.program_id(1), tl.program_id(2)
    chosen = tl.load(slots + t, (t < tokens) & (tl.arange(0, LORA_TOKENS) < PER_PROGRAM), -1)
    lora_shrink(
        x, t, chosen, 0, factors, entries, out, t, part, piece, tokens, slot_floats,
        STRIDE, PARTS, INPUTS, SPAN, SPLIT, HALF,
    )  # fmt: skip


@triton.jit
def lora_expand(
    values: tl.tensor, t: tl.tensor, outputs: tl.tensor, chosen: tl.tensor, expert: tl.tensor,
    shrunk: tl.tensor, factors: tl.tensor, entries: tl.tensor,
    tokens: tl.tensor, slot_floats: tl.tensor,
    STRIDE: tl.constexpr, PARTS: tl.constexpr, INPUTS: tl.constexpr, PIECES: tl.constexpr, HALF: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the LoRA terms to `values`, a tile of the layer's output that is `[outputs, t]`.

    The matmul shares its registers with this, so nothing is prefetched or hoisted, and no second tile is kept.
    """
    slot = next_slot(chosen, -1)
    while slot != NO_SLOT:
        in_slot = chosen == slot
        for part in tl.range(PARTS, num_stages=1, disable_licm=True):
            entry = entries + slot * STRIDE + part * 5
            rank, n, width = tl.load(entry + 1), outputs - tl.load(entry + 2), tl.load(entry + 3)
            b = lora_a_pointer(factors, slot, slot_floats, entry, expert, INPUTS) + rank * INPUTS
            scale, in_part = tl.load(entry + 4).to(tl.float32, bitcast=True), (n >= 0) & (n < width)
            ranks = rank * tl.max(in_part.to(tl.int32))  # none if the tile lies outside this projection
            for first_rank in tl.range(0, ranks, LORA_RANKS, num_stages=1, disable_licm=True):
                r = first_rank + tl.arange(0, LORA_RANKS)[None, :]
                low = tl.zeros((t.shape[0], LORA_RANKS), tl.float32)
                for piece in tl.range(PIECES, num_stages=1, disable_licm=True):
                    rows = (piece * tokens + t[:, None].to(tl.int64)) * PARTS + part
                    low += tl.load(shrunk + rows * LORA_MAX_RANK + r, in_slot[:, None], 0.0)
                weights = to_half(tl.load(b + r * width + n[:, None], (r < rank) & in_part[:, None], 0.0), HALF)
                # Other tokens add zeros times these weights. So an infinity or a NaN moves to the slot's own tokens.
                finite = tl.abs(weights.to(tl.float32)) < float("inf")
                factor = tl.where(tl.min(finite.to(tl.int32)) == 1, scale, float("nan"))
                low = tl.where(in_slot[:, None], low * factor, 0.0)
                weights = tl.where(finite, weights, tl.zeros_like(weights))
                values = tl.dot(weights, tl.trans(to_half(low, HALF)), values)
        slot = next_slot(chosen, slot)
    return values


@triton.jit
def may_be_adapted(slot_floats: tl.tensor) -> tl.tensor:
    """Tells a step without adapters by an argument, so that its matmuls start without waiting for a load."""
    return slot_floats >= LEAST_SLOT_FLOATS


def if_adapted(programs: int, factors: Tensor) -> int:
    """Empties a grid in a step whose slots can hold no adapter. A graph skips that launch, but it cannot branch."""
    count: int = programs * torch.sym_min(1, factors.shape[1] // LEAST_SLOT_FLOATS.value)
    return count


def shrink_span(inputs: int) -> int:
    depth: int = LORA_DEPTH.value
    return cdiv(inputs, _SPANS * depth) * depth


def shrink(x: Tensor, slots: Tensor, factors: Tensor, entries: Tensor, few: bool) -> Tensor:
    """Returns x A^T as `[splits, tokens, parts, MAX_RANK]`, written only up to the rank of each token's adapter."""
    (tokens, inputs), parts = x.shape, entries.shape[1]
    span = shrink_span(inputs)
    out = x.new_empty(cdiv(inputs, span) if few else 1, tokens, parts, MAX_RANK, dtype=torch.float32)
    launch(
        shrink_kernel, (tokens if few else cdiv(tokens, LORA_TOKENS.value), if_adapted(parts, factors), out.shape[0]),
        x, slots, factors, entries, out, tokens, factors.shape[1],
        STRIDE=entries.stride(0), PARTS=parts, INPUTS=inputs, SPAN=span, SPLIT=few, HALF=half_dtype(),
    )  # fmt: skip
    return out
