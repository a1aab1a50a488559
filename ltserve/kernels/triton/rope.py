"""Rotary embeddings, with the norms of queries and keys that come before them, and their gradient."""

import triton
import triton.language as tl
from torch import Tensor

from ltserve.kernels.triton.launch import cdiv, launch, next_power_of_2
from ltserve.kernels.triton.norms import inverse_rms, sum_of_squares
from ltserve.kernels.triton.operands import count_pieces, load_sum
from ltserve.spec import step

LONG_ROPE = tl.constexpr(step.LONG_ROPE)
_TILE = 2048  # heads times columns: 16 values for each thread


@triton.jit
def norm_weights(
    query_norm: tl.tensor, key_norm: tl.tensor, is_query: tl.tensor, d: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    weights = tl.load(query_norm + d, mask, 0.0)
    if key_norm is not None:
        weights = tl.where(is_query, weights, tl.load(key_norm + d, mask, 0.0))
    return weights


@triton.jit
def rotate_heads(
    x: tl.tensor, qkv: tl.tensor, positions: tl.tensor, frequencies: tl.tensor, query_norm: tl.tensor,
    key_norm: tl.tensor, head: tl.tensor, d: tl.tensor,
    WIDTH: tl.constexpr, PIECES: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr,
    PAIRS: tl.constexpr, EPS: tl.constexpr, SCALE: tl.constexpr, BACKWARD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads and rotates some of a token's heads. With `BACKWARD`, `x` is a gradient and `qkv` the norms' input."""
    t = tl.program_id(0).to(tl.int64)
    starts, mask = t * WIDTH + head * DIM, (d < DIM) & (head * DIM + d < WIDTH)
    is_query_or_key, is_paired = head < HEADS + KEY_HEADS, d < 2 * PAIRS
    partner = tl.where(d < PAIRS, d + PAIRS, d - PAIRS)  # the other dimension of each pair
    position = tl.load(positions + t)
    frequency = tl.load(frequencies + position // LONG_ROPE * PAIRS + tl.minimum(d, partner), is_paired, 0.0)
    angle = (position % LONG_ROPE).to(tl.float32) * frequency
    cos, sin = SCALE * tl.cos(angle), tl.where(d < PAIRS, -SCALE, SCALE) * tl.sin(-angle if BACKWARD else angle)
    given = load_sum(x, starts + d, mask, WIDTH, PIECES)
    values, partners = given, load_sum(x, starts + partner, is_query_or_key & is_paired, WIDTH, PIECES)
    if query_norm is not None:
        weights = norm_weights(query_norm, key_norm, head < HEADS, d, d < DIM)
        unit = tl.load(qkv + starts + d, mask, 0.0) if BACKWARD else given
        inverse = inverse_rms(sum_of_squares(unit), DIM, EPS)[:, None]
        unit *= inverse
        if not BACKWARD:
            values = unit * weights
            partners = partners * inverse * norm_weights(query_norm, key_norm, head < HEADS, partner, is_paired)
    values = tl.where(is_paired, tl.fma(values, cos, partners * sin), values)
    if query_norm is not None and BACKWARD:
        values *= weights
        values = (values - unit * (tl.sum(values * unit, 1)[:, None] / DIM)) * inverse
    return tl.where(is_query_or_key, values, given)


@triton.jit
def rope_kernel(
    x: tl.tensor, qkv: tl.tensor, positions: tl.tensor, frequencies: tl.tensor, query_norm: tl.tensor,
    key_norm: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, PIECES: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, DIM: tl.constexpr,
    PAIRS: tl.constexpr, EPS: tl.constexpr, SCALE: tl.constexpr, BACKWARD: tl.constexpr, HEAD_TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    head, d = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, COLUMNS)[None, :]
    values = rotate_heads(
        x, qkv, positions, frequencies, query_norm, key_norm, head, d,
        WIDTH, PIECES, HEADS, KEY_HEADS, DIM, PAIRS, EPS, SCALE, BACKWARD,
    )  # fmt: skip
    k = head * DIM + d
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + k, values, (d < DIM) & (k < WIDTH))


def head_tiling(x: Tensor, dim: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the constants of a kernel in which a program has a tile of one token's heads."""
    (tokens, width), columns = x.shape[-2:], next_power_of_2(dim)
    head_tile = min(16, cdiv(_TILE, columns))
    constants = {"WIDTH": width, "PIECES": count_pieces(x), "DIM": dim, "HEAD_TILE": head_tile, "COLUMNS": columns}
    return (tokens, cdiv(width, head_tile * dim)), constants


def rope(
    qkv: Tensor, positions: Tensor, frequencies: Tensor, query_norm: Tensor | None, key_norm: Tensor | None,
    heads: int, key_heads: int, dim: int, eps: float, scale: float,
) -> Tensor:  # fmt: skip
    norms = query_norm, key_norm
    return _run_rope(qkv, None, positions, frequencies, norms, heads, key_heads, dim, eps, scale, backward=False)


def rope_backward(
    qkv: Tensor | None, d_out: Tensor, positions: Tensor, frequencies: Tensor, query_norm: Tensor | None,
    key_norm: Tensor | None, heads: int, key_heads: int, dim: int, eps: float, scale: float,
) -> Tensor:  # fmt: skip
    qkv, norms = qkv if qkv is None else qkv.contiguous(), (query_norm, key_norm)
    return _run_rope(d_out, qkv, positions, frequencies, norms, heads, key_heads, dim, eps, scale, backward=True)


def _run_rope(
    x: Tensor, qkv: Tensor | None, positions: Tensor, frequencies: Tensor, norms: tuple[Tensor | None, ...],
    heads: int, key_heads: int, dim: int, eps: float, scale: float, *, backward: bool,
) -> Tensor:  # fmt: skip
    (grid, tiling), out = head_tiling(x, dim), x.new_empty(x.shape[-2:])
    launch(
        rope_kernel, grid, x.contiguous(), qkv, positions, frequencies.contiguous(), *norms, out, **tiling,
        HEADS=heads, KEY_HEADS=key_heads, PAIRS=frequencies.shape[1], EPS=eps, SCALE=float(scale), BACKWARD=backward,
    )  # fmt: skip
    return out
