"""The recurrence of Gated DeltaNet and Mamba 2, and its gradient.

A program keeps one page of the state in registers, and walks through a run token by token, in prefill as in decode.
"""

import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.library import MAX_SEGMENT, SCAN_COLUMNS
from ltserve.kernels.triton.launch import cdiv, launch, next_power_of_2
from ltserve.kernels.triton.norms import inverse_rms
from ltserve.kernels.triton.slots import page_constants, page_offset, starts_run

COLUMNS, SEGMENT = tl.constexpr(SCAN_COLUMNS), tl.constexpr(MAX_SEGMENT)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # adding 1 to a very small one would round most of it away
    return tl.where(x > 0, x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def advance(
    state: tl.tensor, key: tl.tensor, value: tl.tensor, decay: tl.tensor, strength: tl.tensor, DELTA: tl.constexpr
) -> tl.tensor:
    state *= decay
    if DELTA:
        value -= tl.sum(state * key[:, None], 0)
    return tl.fma(key[:, None], (strength * value)[None, :], state)


@triton.jit(do_not_specialize=["tokens"])
def scan_kernel(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, steps: tl.tensor, betas: tl.tensor, log_rate: tl.tensor,
    step_bias: tl.tensor, skip: tl.tensor, pages: tl.tensor, positions: tl.tensor, rows: tl.tensor, blocks: tl.tensor,
    saves: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LINES: tl.constexpr,
    PER_HEAD: tl.constexpr, MIN_STEP: tl.constexpr, MAX_STEP: tl.constexpr,
    FIRST_PAGE: tl.constexpr, PER_BLOCK: tl.constexpr, SLOT_BLOCKS: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    first, page = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if not starts_run(positions, rows, first, tokens):
        return
    end = first * 0 + tokens  # found first, since Triton 3.6 cannot compile the loop below as a `while`
    for start in range(first + 1, tokens, 512):
        later = start + tl.arange(0, 512).to(tl.int64)
        end = tl.minimum(end, tl.min(tl.where(starts_run(positions, rows, later, tokens), later, end)))
    head, i, c = page // PER_HEAD, tl.arange(0, LINES), tl.arange(0, COLUMNS)
    column, tile, in_page = page % PER_HEAD * COLUMNS + c, i[:, None] * COLUMNS + c, i[:, None] < KEY_DIM
    state = tl.zeros((LINES, COLUMNS), tl.float32)
    if tl.load(positions + first) > 0:
        row = tl.load(rows + first)
        source = page_offset(blocks, row, page, FIRST_PAGE, PER_BLOCK, SLOT_BLOCKS, STRIDE, KEY_DIM * COLUMNS)
        state = tl.load(pages + source + tile, in_page, 0.0)
    rate, bias = tl.exp(tl.load(log_rate + head)), tl.load(step_bias + head)
    for t in range(first, end):
        key_at = (t * GROUPS + head // (HEADS // GROUPS)) * KEY_DIM + i
        value_at = (t * HEADS + head) * VALUE_DIM + column
        query, key = tl.load(queries + key_at, i < KEY_DIM, 0.0), tl.load(keys + key_at, i < KEY_DIM, 0.0)
        value = tl.load(values + value_at, column < VALUE_DIM, 0.0)
        step = softplus(tl.load(steps + t * HEADS + head) + bias)
        step = tl.where(step < MIN_STEP, MIN_STEP, tl.where(step > MAX_STEP, MAX_STEP, step))
        strength = step
        if betas is not None:
            query *= inverse_rms(tl.sum(query * query), 1, 1e-6) * KEY_DIM**-0.5
            key *= inverse_rms(tl.sum(key * key), 1, 1e-6)
            strength = 1 / (1 + tl.exp(-tl.load(betas + t * HEADS + head)))
        state = advance(state, key, value, tl.exp(-rate * step), strength, betas is not None)
        result = tl.sum(state * query[:, None], 0)
        if skip is not None:
            result += tl.load(skip + head) * value
        tl.store(out + value_at, result, column < VALUE_DIM)
        save = tl.load(saves + t)
        if save >= 0:
            target = page_offset(blocks, save, page, FIRST_PAGE, PER_BLOCK, SLOT_BLOCKS, STRIDE, KEY_DIM * COLUMNS)
            tl.store(pages + target + tile, state, in_page)


def scan(
    queries: Tensor, keys: Tensor, values: Tensor, steps: Tensor, betas: Tensor | None, log_rate: Tensor,
    step_bias: Tensor, skip: Tensor | None, groups: int, min_step: float, max_step: float,
    pages: Tensor, positions: Tensor, rows: Tensor, blocks: Tensor, saves: Tensor, first_page: int,
) -> Tensor:  # fmt: skip
    (tokens, heads), out = steps.shape, values.new_empty(values.shape)
    sizes = _sizes(groups, heads, keys.shape[1] // groups, values.shape[1] // heads)
    inputs = (x if x is None else x.contiguous() for x in (keys, values, steps, betas))
    launch(
        scan_kernel, (tokens, heads * sizes["PER_HEAD"]), queries.contiguous(), *inputs, log_rate, step_bias, skip,
        pages, positions, rows, blocks, saves, out, tokens,
        num_stages=1, MIN_STEP=min_step, MAX_STEP=max_step, **sizes, **page_constants(pages, blocks, first_page),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens", "count", "first_page"])
def scan_backward_kernel(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, decays: tl.tensor, strengths: tl.tensor, d_out: tl.tensor,
    segments: tl.tensor, ends: tl.tensor, states: tl.tensor, d_values: tl.tensor, terms: tl.tensor,
    tokens: tl.tensor, count: tl.tensor, first_page: tl.tensor,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LINES: tl.constexpr,
    PER_HEAD: tl.constexpr, DELTA: tl.constexpr,
) -> None:  # fmt: skip
    """Visits the `count` segments forwards, to find their last states, and then backwards, recomputing each one's.

    `ends` starts as zeros. For each segment, after one that stands for the root, it has that state and its gradient.
    """
    SIZE: tl.constexpr = LINES * COLUMNS
    program, i, c = tl.program_id(0).to(tl.int64), tl.arange(0, LINES), tl.arange(0, COLUMNS)
    head, column = (first_page + program) // PER_HEAD, (first_page + program) % PER_HEAD * COLUMNS + c
    tile, has_key, has_value = i[:, None] * COLUMNS + c, i < KEY_DIM, column < VALUE_DIM
    key_at, value_at = head // (HEADS // GROUPS) * KEY_DIM + i, head * VALUE_DIM + column
    end_at, state_at = (program * (count + 1) + 1) * 2 * SIZE + tile, program * SEGMENT * SIZE + tile
    for visit in range(2 * count):
        s = tl.where(visit < count, visit, 2 * count - 1 - visit).to(tl.int64)
        first, end = tl.load(segments + 3 * s).to(tl.int64), tl.load(segments + 3 * s + 1).to(tl.int64)
        parent_at = end_at + tl.load(segments + 3 * s + 2).to(tl.int64) * 2 * SIZE
        state = tl.load(ends + parent_at)
        for t in range(first, end):
            tl.store(states + state_at + (t - first) * SIZE, state, visit >= count)
            key = tl.load(keys + t * GROUPS * KEY_DIM + key_at, has_key, 0.0)
            value = tl.load(values + t * HEADS * VALUE_DIM + value_at, has_value, 0.0)
            decay, strength = tl.load(decays + t * HEADS + head), tl.load(strengths + t * HEADS + head)
            state = advance(state, key, value, decay, strength, DELTA)
        tl.store(ends + end_at + s * 2 * SIZE, state)
        tl.debug_barrier()
        if visit >= count:
            d_state = tl.load(ends + end_at + (2 * s + 1) * SIZE)
            for back in range(end - first):
                t = end - 1 - back
                before = tl.load(states + state_at + (t - first) * SIZE)
                query = tl.load(queries + t * GROUPS * KEY_DIM + key_at, has_key, 0.0)[:, None]
                key = tl.load(keys + t * GROUPS * KEY_DIM + key_at, has_key, 0.0)[:, None]
                error = tl.load(values + t * HEADS * VALUE_DIM + value_at, has_value, 0.0)
                d_y = tl.load(d_out + t * HEADS * VALUE_DIM + value_at, has_value, 0.0)[None, :]
                decay, strength = tl.load(decays + t * HEADS + head), tl.load(strengths + t * HEADS + head)
                if DELTA:
                    error -= decay * tl.sum(before * key, 0)
                d_state += query * d_y
                d_written = tl.sum(d_state * key, 0)
                d_key = d_state * (strength * error)[None, :]
                if DELTA:
                    d_recalled = (-strength * d_written)[None, :]
                    d_key += decay * before * d_recalled
                    d_state += key * d_recalled
                term = terms + (program * tokens + t) * (2 * KEY_DIM + 2)
                tl.store(term + i, tl.sum(state * d_y, 1), has_key)
                tl.store(term + KEY_DIM + i, tl.sum(d_key, 1), has_key)
                tl.store(term + 2 * KEY_DIM, tl.sum(d_state * before))
                tl.store(term + 2 * KEY_DIM + 1, tl.sum(d_written * error))
                tl.store(d_values + t * HEADS * VALUE_DIM + value_at, strength * d_written, has_value)
                state, d_state = before, d_state * decay
            tl.store(ends + parent_at + SIZE, tl.load(ends + parent_at + SIZE) + d_state)
        tl.debug_barrier()


def scan_backward(
    queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor, delta: bool, d_out: Tensor,
    segments: Tensor, first_page: int, pages: int, d_values: Tensor,
) -> Tensor:  # fmt: skip
    (tokens, groups, key_dim), (heads, value_dim) = keys.shape, values.shape[1:]
    sizes, terms = _sizes(groups, heads, key_dim, value_dim), keys.new_empty(pages * tokens, 2 * key_dim + 2)
    size = sizes["LINES"] * SCAN_COLUMNS
    ends, states = keys.new_zeros(pages, 1 + len(segments), 2, size), keys.new_empty(pages, MAX_SEGMENT, size)
    launch(
        scan_backward_kernel, (pages,), queries, keys, values, decay, strength, d_out, segments, ends, states,
        d_values, terms, tokens, len(segments), first_page, DELTA=delta, num_warps=8, num_stages=1, **sizes,
    )  # fmt: skip
    return terms


def _sizes(groups: int, heads: int, key_dim: int, value_dim: int) -> dict[str, int]:
    page = {"LINES": next_power_of_2(key_dim), "PER_HEAD": cdiv(value_dim, SCAN_COLUMNS)}
    return {"GROUPS": groups, "HEADS": heads, "KEY_DIM": key_dim, "VALUE_DIM": value_dim, **page}
