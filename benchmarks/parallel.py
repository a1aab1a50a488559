"""Each operation of `ltserve.parallel`, forward and backward, beside its plain torch.distributed version.

Usage: python benchmarks/parallel.py [--ranks 2] [--device cuda]      On an idle machine, with a core or a GPU a rank.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch.distributed.nn import functional as plain
from torch.nn import functional

from ltserve import parallel
from ltserve.training.distributed.world import interface_of

TOKENS, HIDDEN, INNER, HEADS, KV_HEADS, HEAD_DIM = 4096, 1024, 2048, 16, 4, 64
Work = Callable[[], Tensor]


def gathered(x: Tensor) -> Tensor:
    return torch.cat(plain.all_gather(x))


def scattered(x: Tensor) -> Tensor:
    shares = x.chunk(distributed.get_world_size())
    return plain.reduce_scatter(torch.empty_like(shares[0]), list(shares))


def cases(rank: int, ranks: int) -> Iterator[tuple[str, Work, Work]]:
    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, requires_grad=True)

    x, up = randn(TOKENS // ranks, HIDDEN), randn(HIDDEN, INNER // ranks)
    y, down = randn(TOKENS, INNER // ranks), randn(INNER // ranks, HIDDEN)
    yield "all_gather", lambda: parallel.all_gather(x), lambda: gathered(x)
    yield "with a matmul", lambda: parallel.all_gather(x, product=lambda rows: rows @ up), lambda: gathered(x) @ up
    yield "reduce_scatter", lambda: parallel.reduce_scatter(y), lambda: scattered(y)
    yield (
        "with a matmul",
        lambda: parallel.reduce_scatter(y, product=lambda rows: rows @ down),
        lambda: scattered(y @ down),
    )

    q, k, v = (randn(TOKENS // ranks, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    places = [parallel.zigzag(TOKENS, each, ranks) for each in range(ranks)]
    seen = torch.cat(places) <= places[rank][:, None]

    def attend_to_gathered() -> Tensor:
        heads = (each.transpose(0, 1)[None] for each in (q, gathered(k), gathered(v)))
        return functional.scaled_dot_product_attention(*heads, seen, enable_gqa=True)[0].transpose(0, 1)

    yield "ring_attention", lambda: parallel.ring_attention(q, k, v), attend_to_gathered


def seconds(work: Work, device: str) -> float:
    distributed.barrier()
    began = time.perf_counter()
    work().sum().backward()
    torch.get_device_module(device).synchronize()
    distributed.barrier()
    return time.perf_counter() - began


def run(rank: int, ranks: int, device: str, rounds: int, file: str) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    store, backend = distributed.FileStore(file, ranks), "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    with torch.device(device):
        every = list(cases(rank, ranks))
    for name, *works in every:
        torch.testing.assert_close(*(work() for work in works), rtol=1e-3, atol=1e-3)
        times = [[seconds(work, device) for work in works] for _ in range(1 + rounds)][1:]
        ours, theirs = map(statistics.median, zip(*times, strict=True))
        if rank == 0:
            print(f"{name:16} ours {ours * 1e3:7.1f} ms, plain {theirs * 1e3:7.1f} ms, {theirs / ours:.2f}x")
    distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface_of("127.0.0.1")
    with tempfile.TemporaryDirectory() as folder:
        arguments = given.ranks, given.device, given.rounds, str(Path(folder, "store"))
        torch.multiprocessing.spawn(run, arguments, given.ranks)
