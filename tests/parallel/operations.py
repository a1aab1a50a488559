"""One of several ranks. Each checks its share of every public operation against all the work done on its own."""

import functools
import os
import sys
from itertools import product
from pathlib import Path
from unittest import mock

import psutil
import torch
from torch import distributed
from torch.nn import functional

from ltserve import parallel
from ltserve.kernels import build, library
from ltserve.parallel import wire
from ltserve.parallel.groups import Gloo, SharedMemory

RANKS = int(os.environ.get("RANKS", 4))


def same(out, inputs, expected, whole_inputs, d_whole, ours, rows):
    """`ours` are this rank's rows of the output, and `rows` of each input."""
    found = torch.autograd.grad(out, inputs, d_whole[ours])
    wanted = [each[at] for each, at in zip(torch.autograd.grad(expected, whole_inputs, d_whole), rows, strict=True)]
    torch.testing.assert_close((out, *found), (expected[ours], *wanted), rtol=1e-4, atol=1e-4)


def leaves(*tensors):
    return [each.detach().clone().requires_grad_() for each in tensors]


def matmuls(rank, multiplies):
    x, w = leaves(
        torch.randn(RANKS, 3, 5), torch.randn(RANKS, 5, 5) if multiplies else torch.eye(5).repeat(RANKS, 1, 1)
    )
    ours = leaves(x[rank], w[rank])[: 1 + multiplies]
    multiply = (lambda rows: rows @ ours[1]) if multiplies else None
    out, whole = parallel.all_gather(ours[0], product=multiply), x.flatten(0, 1) @ w
    same(out, ours, whole, [x, w][: len(ours)], torch.randn_like(whole), rank, [rank] * len(ours))

    (x,) = leaves(torch.randn(RANKS, RANKS * 3, 5))
    ours = leaves(x[rank], w[rank])[: 1 + multiplies]
    out, whole = parallel.reduce_scatter(ours[0], product=multiply), (x @ w).sum(0).view(RANKS, 3, 5)
    same(out, ours, whole, [x, w][: len(ours)], torch.randn_like(whole), rank, [rank] * len(ours))


def attention(rank, tokens, window, packed):
    q, k, v = leaves(*(torch.randn(tokens, heads, 12) for heads in (6, 2, 2)))
    order, tree = torch.arange(tokens), {}
    positions, ends = order.clone(), torch.full((tokens,), tokens)
    if packed:  # two sequences that share five tokens, and a third
        a, b = tokens // 3, tokens - 2
        positions[a:b], positions[b:], ends[:b], ends[5:a] = order[5 : 5 + b - a], order[:2], b, a
        tree = {"positions": positions, "ends": ends}
    seen = (order <= order[:, None]) & (order[:, None] < ends) & (positions[:, None] - positions < (window or tokens))
    heads = (each.transpose(0, 1) for each in (q, k, v))
    whole = functional.scaled_dot_product_attention(*heads, seen, scale=0.4, enable_gqa=True).transpose(0, 1)
    rows = parallel.zigzag(tokens, rank, RANKS)
    ours = leaves(q[rows], k[rows], v[rows])
    out = parallel.ring_attention(*ours, scale=0.4, window=window, **tree)
    same(out, ours, whole, [q, k, v], torch.randn_like(whole), rows, [rows] * 3)


def sums(rank, folder):
    """Both ways of summing give the bits of a sum in rank order, over both transports."""
    library.load(build.library(), 1)
    size = 128 + RANKS * torch.ops.ltserve.seat_bytes()
    memory = torch.from_file(f"{folder}/shared", True, size, dtype=torch.uint8)
    distributed.barrier()
    for group in Gloo(distributed.group.WORLD), SharedMemory(memory, 128, rank, RANKS):
        for count in 1, 1000, 300_001:
            parts, before = torch.randn(RANKS, count), psutil.Process().io_counters().write_chars
            assert torch.equal(group.sum(parts[rank].clone()), functools.reduce(torch.add, parts))
            assert count < 1e5 or psutil.Process().io_counters().write_chars - before < 2 * 4 * count


def wires(rank):
    parts = torch.randn(RANKS, 1001) * torch.logspace(-20, 20, 8).repeat_interleave(128)[:1001] ** 0.1
    for name, rounding in (None, 1e-6), ("bf16", 2**-8), ("fp8", 2**-4):
        wire.all_reduce(total := parts[rank].clone(), distributed.group.WORLD, name)
        assert (total - parts.sum(0)).norm() < rounding * parts.sum(0).norm()
        distributed.broadcast(first := total.clone(), 0)
        assert torch.equal(total, first)
        wire.all_reduce(
            total := torch.tensor([1.0, torch.inf if rank == 1 else 1] * 300), distributed.group.WORLD, name
        )
        assert not total[1::2].isfinite().any()


def main(rank, file):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    distributed.init_process_group("gloo", store=distributed.FileStore(file, RANKS), rank=rank, world_size=RANKS)
    sums(rank, Path(file).parent)
    wires(rank)
    for multiplies in False, True:
        matmuls(rank, multiplies)
    for fused, case in product([True, False], product([6 * RANKS, 50 * RANKS], [None, 7], [False, True])):
        with (
            mock.patch("ltserve.kernels.tiles._fused", return_value=fused),
            mock.patch("ltserve.parallel.ring._TILE", 16),
        ):
            attention(rank, *case)
    distributed.barrier()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
