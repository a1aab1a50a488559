"""Times each op of a decoder layer, and our matmuls against the library's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ltserve.kernels import ops, packing
from ltserve.kernels.library import BLOCK_SIZE

CONTEXT = 1024  # of each decoding sequence
Work = Callable[[], object]


def matrices(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    qkv = hidden + 2 * config["num_key_value_heads"] * hidden // heads
    return {"qkv": (qkv, hidden), "out": (hidden, hidden), "gate_up": (2 * inner, hidden), "down": (hidden, inner)}


def matmuls(shape: tuple[int, int], formats: list[str], tokens: int, place: str) -> Iterator[tuple[str, Work]]:
    """Yields the library's matmul in bf16, and ours in each format. The time does not depend on the values."""
    x, weight = torch.randn(tokens, shape[1], device=place), torch.randn(shape, device=place).bfloat16()
    yield "library", partial(torch.mm, x.bfloat16(), weight.T)
    for name in formats:
        packed = torch.zeros(packing.packed_bytes(name, *shape), dtype=torch.uint8, device=place)
        if name == "bf16":  # but a GPU's clock does, so the one that is judged gets the library's
            packing.pack(weight, None, None, name, shape[1], packed)
        rounded = x.bfloat16() if x.is_cuda and name != "fp8" else x  # as the op before it does in a graph
        yield name, partial(ops.linear, rounded, packed, None, name, shape[0])


def other_ops(config: dict[str, Any], tokens: int, decoding: bool, place: str) -> Iterator[tuple[str, Work]]:
    """The tokens are those of one prompt, or else each the latest of a sequence that is decoding."""
    sizes, heads = matrices(config), ops.Heads(config["num_attention_heads"], config["num_key_value_heads"])
    x, qkv, gate_up = (torch.randn(tokens, sizes[name][0], device=place) for name in ("out", "qkv", "gate_up"))
    dim, steps = x.shape[1] // heads.queries, torch.arange(tokens, dtype=torch.int32, device=place)
    positions, rows = (steps * 0 + CONTEXT - 1, steps) if decoding else (steps, steps * 0)
    sequences, blocks = (tokens, CONTEXT // BLOCK_SIZE) if decoding else (1, -(-tokens // BLOCK_SIZE))
    tables = torch.arange(sequences * blocks, dtype=torch.int32, device=place).view(sequences, blocks)
    dtype, page = ops.page(heads.kv, dim, "auto")
    pages, frequencies = torch.zeros(tables.numel(), *page, dtype=dtype, device=place), x[:1, : dim // 2].contiguous()
    yield "add_norm", partial(ops.add_norm, x, x, x[0], 1e-5)
    yield "rope", partial(ops.rope, qkv, positions, frequencies, None, None, heads.queries, heads.kv, dim, 0)
    yield "attention", partial(ops.attention, qkv, pages, positions, rows, tables, heads)
    yield "gated_act", partial(ops.gated_act, gate_up)
