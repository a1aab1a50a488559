"""A one-token all-reduce between two ranks on this host: ours from inside a compiled graph, and Gloo's own.

Usage: python benchmarks/all_reduce.py      Linux, on an idle machine.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch

from ltserve.kernels import aoti, build, library, ops
from ltserve.parallel import mesh
from ltserve.spec.layout import Layout
from ltserve.spec.step import RankPlacement

HIDDEN, CALLS = 960, 100


class Chain(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for tag in range(CALLS):
            x = ops.all_reduce(x, tag)
        return x


def microseconds(call: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.mean(times[rounds // 10 :]) * 1e6


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    library.load(build.library(), 1)
    x, called = torch.zeros(1, HIDDEN), ops.register_shape_rules()
    files = aoti.compile_graph(torch.export.export(Chain(), (x,)), called, folder, cxx=build.compiler(), march=None)
    graph = aoti.GraphRunner(next(file for file in files if file.suffix == ".so"), {}, torch.device("cpu"))
    shared = os.memfd_create("bench")
    rank = 0 if (child := os.fork()) else 1
    _connected = mesh.connect(Layout(tp=2), RankPlacement((0, 2), rank, shared))
    ours = microseconds(lambda: graph.run([x]), 2000) / CALLS
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    gloo = aoti.gloo(store, "bench", rank, 2, "127.0.0.1", timedelta(seconds=60))
    theirs = microseconds(lambda: gloo.allreduce([x]).wait(), 2000)
    if rank:
        os._exit(0)
    os.waitpid(child, 0)
    print(f"ours {ours:.2f} us, Gloo {theirs:.0f} us, ratio {theirs / ours:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
