"""The table of matmul tiles. A tile decides which program computes an output, and never the order of its sum.

So `make gpu-check` may time the candidates and save the fastest for its kind of GPU, and no answer changes.
"""

import functools
import json
from pathlib import Path
from typing import Literal, NamedTuple

from ltserve.host.files import cache_folder, digest, write_file
from ltserve.kernels.triton import config
from ltserve.spec.target import Target

Case = Literal["few", "many", "many in one sum"]


class Tile(NamedTuple):
    tokens: int
    rows: int  # of the weight
    warps: int
    stages: int  # of the pipeline that loads it


# The first of each is the default. Two accumulators of 128 by 128 take half the registers of eight warps.
CANDIDATES: dict[Case, list[Tile]] = {
    "few": [Tile(64, 64, 4, 4), Tile(64, 64, 4, 3), Tile(64, 64, 4, 6), Tile(64, 128, 8, 4)],
    "many": [Tile(128, 128, 8, 4), Tile(128, 128, 8, 6), Tile(128, 64, 4, 4), Tile(64, 128, 8, 4)],
    "many in one sum": [Tile(128, 128, 8, 4), Tile(256, 128, 8, 4), Tile(128, 256, 8, 4), Tile(128, 128, 4, 3)],
}
_DEFAULTS = {"fp8-block, many": 3}  # its scales need a third accumulator


def case(few: bool, one_sum: bool) -> Case:
    return "few" if few else "many in one sum" if one_sum else "many"


def choose(format: str, case: Case) -> Tile:
    return CANDIDATES[case][choices(config.target).get(f"{format}, {case}", 0)]


@functools.cache
def choices(target: Target) -> dict[str, int]:
    """The index of the candidate to use, by format and case."""
    return _DEFAULTS | (json.loads(_path(target).read_bytes()) if _path(target).exists() else {})


def save(target: Target) -> None:
    """Keeps `choices`, as the tuner has changed them, for later builds and jobs."""
    write_file(_path(target), json.dumps(choices(target)).encode())


def _path(target: Target) -> Path:
    return cache_folder("tiles") / f"{target.arch}-{digest(repr(CANDIDATES))}.json"
