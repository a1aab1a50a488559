"""Times the table's candidate tiles on a layer's matmuls, and saves the fastest for this kind of GPU."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import triton

from benchmarks.gpu.kernels import Work, matrices
from ltserve.kernels import device, ops, packing
from ltserve.kernels.triton import layout, linear, tiling
from ltserve.layers.slots import LoraSlots
from ltserve.package.manifest import Projection


def tune(config: dict[str, Any], format: str, counts: list[int], clock: Callable[[Work], float]) -> dict[str, str]:
    """Returns the tile chosen for each case. Raises an error if any candidate changes a bit of a result."""
    target, chosen = device.current().target, {}
    for case, matmuls in _by_case(config, format, counts).items():
        choices, key, times = tiling.choices(target), f"{format}, {case}", []
        expected = [matmul() for matmul in matmuls]
        for index, tile in enumerate(tiling.CANDIDATES[case]):
            choices[key] = index
            try:
                same = all(torch.equal(matmul(), wanted) for matmul, wanted in zip(matmuls, expected, strict=True))
            except triton.OutOfResources:
                times.append(math.inf)
                continue
            if not same:
                raise RuntimeError(f"{tile} changes the result of {key}, so batches would change answers too")
            times.append(sum(map(clock, matmuls)))
        choices[key] = times.index(min(times))
        chosen[key] = f"{tiling.CANDIDATES[case][choices[key]]}, {min(times):.0f} µs; the first takes {times[0]:.0f}"
    return chosen


def _by_case(config: dict[str, Any], format: str, counts: list[int]) -> dict[tiling.Case, list[Any]]:
    found = defaultdict(list)
    for shape in matrices(config).values():
        one_sum = linear.is_one_sum(layout.matrix(format, *shape))
        for count, matmul in zip(counts, _matmuls(shape, format, counts), strict=True):
            found[tiling.case(count < max(counts), one_sum)].append(matmul)
    return found


def _matmuls(shape: tuple[int, int], format: str, counts: list[int]) -> Iterator[Work]:
    """They have the LoRA code that a graph's kernels have, since it takes registers."""
    place = device.current().torch_device
    # Bytes under 64 are finite as any format's codes and scales, and their products cannot overflow.
    packed = torch.randint(40, 64, (packing.packed_bytes(format, *shape),), dtype=torch.uint8, device=place)
    slots = LoraSlots([Projection("only", shape[1], shape[0], 0)], torch.empty(1, 1, device=place))
    for count in counts:
        x, adapters = torch.randn(count, shape[1], device=place), slots.choose(torch.full((count,), -1).int().to(place))
        yield partial(
            ops.linear, x if format == "fp8" else x.bfloat16(), packed, None, format, shape[0], adapters, range(1)
        )
