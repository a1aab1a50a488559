"""The six block-sparse matmuls of an experts layer beside `torch.bmm` on the same work, and time against sparsity.

Usage: python benchmarks/sparse.py      on an idle machine.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from ltserve.kernels import sparse

LAYER = 4096, 1024, 512, 32  # tokens, hidden size, expert size and number of experts
SPARSITIES = 0, 0.5, 0.75, 0.9
PAUSE = 0.02  # seconds in which one pool's threads stop spinning, before the other's start


def medians(works: Sequence[Callable[[], object]], device: str, rounds: int) -> list[float]:
    """The median seconds of each of `works`. They take turns, so that a change in the machine's speed affects all."""
    times, repeats = [[] for _ in works], 10 if device == "cuda" else 1
    for _ in range(1 + rounds):
        for work, own in zip(works, times, strict=True):
            time.sleep(PAUSE * (device == "cpu"))
            began = time.perf_counter()
            for _ in range(repeats):
                work()
            torch.get_device_module(device).synchronize()
            own.append((time.perf_counter() - began) / repeats)
    return [statistics.median(own[1:]) for own in times]


def dtype_on(device: str) -> torch.dtype:
    return torch.float16 if device == "cuda" else torch.float32


def six_matmuls(layer: Sequence[int], device: str, blocking: int, rounds: int) -> Iterator[tuple[str, float, float]]:
    """Yields each matmul's name, its seconds, and the seconds of `bmm`. Tokens are routed evenly."""
    tokens, hidden, inner, experts = layer
    randn, share = partial(torch.randn, device=device, dtype=dtype_on(device)), tokens // experts
    kept = sparse.to_sparse(torch.block_diag(*torch.ones(experts, share // blocking, inner // blocking)))
    data = randn(kept.nnz, blocking, blocking)
    h = sparse.Matrix((tokens, experts * inner), data, kept.row_indices, kept.column_indices, kept.offsets)
    x, up, down = randn(tokens, hidden), randn(hidden, experts * inner), randn(experts * inner, hidden)
    xs, hs = x.view(experts, share, hidden), data.view(experts, share, inner)
    ups, downs = up.view(experts, hidden, inner), down.view(experts, inner, hidden)
    matmuls = {
        "up, forward (sdd)": (lambda: sparse.sdd(x, up, h), xs, ups),
        "up, input's gradient (dsd)": (lambda: sparse.dsd(h, up.T), hs, ups.mT),
        "up, weight's gradient (dds)": (lambda: sparse.dds(x.T, h), xs.mT, hs),
        "down, forward (dsd)": (lambda: sparse.dsd(h, down), hs, downs),
        "down, input's gradient (sdd)": (lambda: sparse.sdd(x, down.T, h), xs, downs.mT),
        "down, weight's gradient (dsd)": (lambda: sparse.dsd(h.t(), x), hs.mT, xs),
    }
    for name, (ours, a, b) in matmuls.items():
        yield name, *medians([ours, partial(torch.bmm, a, b)], device, rounds)


def by_sparsity(side: int, device: str, blocking: int, rounds: int) -> Iterator[tuple[str, list[float]]]:
    """Each matmul's seconds at each of `SPARSITIES`, on square matrices."""
    x = torch.randn(side, side, device=device, dtype=dtype_on(device))
    matrices = [sparse.randn(x.shape, sparsity, blocking).to(x) for sparsity in SPARSITIES]
    matmuls = {"dsd": lambda a: sparse.dsd(a, x), "dds": partial(sparse.dds, x), "sdd": partial(sparse.sdd, x, x)}
    for name, matmul in matmuls.items():
        yield name, medians([partial(matmul, a) for a in matrices], device, rounds)


def main(device: str, blocking: int, rounds: int) -> None:
    print("| Matmul | Ours, ms | bmm, ms | Our speed, of bmm's |\n|---|---|---|---|")
    rows = list(six_matmuls(LAYER, device, blocking, rounds))
    for name, ours, theirs in *rows, ("All six", sum(row[1] for row in rows), sum(row[2] for row in rows)):
        print(f"| {name} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {theirs / ours:.0%} |")
    print("\n| Sparsity |", *(f"{sparsity:.0%} |" for sparsity in SPARSITIES))
    print("|---" * (1 + len(SPARSITIES)) + "|")
    for name, times in by_sparsity(8192 if device == "cuda" else 2048, device, blocking, rounds):
        print(f"| {name}, ms |", *(f"{each * 1e3:.2f} ({each / times[0]:.0%}) |" for each in times))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--blocking", type=int, choices=[16, 32, 64, 128], default=128)
    parser.add_argument("--rounds", type=int, default=9)
    main(**vars(parser.parse_args()))
