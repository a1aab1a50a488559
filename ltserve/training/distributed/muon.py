"""Muon on sharded matrices. One rank assembles a matrix's direction, orthogonalizes it and sends the shards back.

The ranks work on as many matrices at once as there are ranks.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
import torch
from torch import Tensor, distributed

from ltserve.kernels import aoti, device
from ltserve.parallel.all_to_all import all_to_all
from ltserve.training.distributed import world
from ltserve.training.distributed.shards import ParameterShard
from ltserve.training.optimizer import muon_direction, muon_update


class _Piece(msgspec.Struct, array_like=True):
    """Where a shard lies in its matrix."""

    row: int
    column: int
    shape: tuple[int, int]
    counts: bool  # of several ranks with the same values, only one sends them

    def within(self, matrix: Tensor) -> Tensor:
        return matrix.narrow(0, self.row, self.shape[0]).narrow(1, self.column, self.shape[1])


class ShardedMuon:
    def __init__(self, shards: Sequence[ParameterShard], shapes: Mapping[str, tuple[int, ...]]) -> None:
        """`shapes` has the matrices that Muon steps, and `shards` this rank's shards of them."""
        self._shapes, self._shards = shapes, defaultdict[str, list[ParameterShard]](list)
        for shard in shards:
            self._shards[shard.part.name].append(shard)
        ours = msgspec.msgpack.encode({name: [*map(_piece, each)] for name, each in self._shards.items()})
        ranks, kind = range(distributed.get_world_size()), dict[str, list[_Piece]]
        self._pieces = [msgspec.msgpack.decode(world.broadcast(ours, rank), type=kind) for rank in ranks]
        names = sorted(shapes, key=lambda name: (shapes[name], name))  # so that a round's matrices take equally long
        names += [""] * (-len(names) % len(ranks))
        self._rounds = [names[first : first + len(ranks)] for first in range(0, len(names), len(ranks))]

    def step(self, clipping: float, rate: float, decay: float) -> None:
        for names in self._rounds:
            held = [self._shards.get(name, []) for name in names]
            ours = names[distributed.get_rank()]
            pieces = [each.get(ours, []) for each in self._pieces]
            directions = [[(s, muon_direction(s.gradient, s.moments[0], clipping)) for s in some] for some in held]
            sources = [[piece for piece in some if piece.counts] for some in pieces]
            arrived = _exchange(
                [[direction for shard, direction in some if shard.counts] for some in directions],
                [[piece.shape for piece in some] for some in sources],
            )
            matrix = _empty(self._shapes.get(ours, (0, 0)))
            for piece, values in zip((piece for some in sources for piece in some), arrived, strict=True):
                piece.within(matrix).copy_(values)
            matrix = aoti.orthogonalize(matrix) if ours else matrix
            returned = _exchange(
                [[piece.within(matrix) for piece in some] for some in pieces],
                [[shard.values.shape for shard in some] for some in held],
            )
            for shard, orthogonal in zip((shard for some in held for shard in some), returned, strict=True):
                muon_update(shard.values, orthogonal, shard.part.shape, rate, decay)


def _piece(shard: ParameterShard) -> _Piece:
    rows, columns = shard.values.shape
    return _Piece(shard.place[0].start, (shard.part.columns or (0,))[0], (rows, columns), shard.counts)


def _empty(shape: Sequence[int]) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device.current().torch_device)


def _exchange(sent: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[Sequence[int]]]) -> list[Tensor]:
    """Sends each rank its tensors. Returns those that arrive, which have the `expected` shapes, in rank order."""
    flat = torch.cat([_empty([0]), *(tensor.flatten() for some in sent for tensor in some)])
    counts = [sum(map(Tensor.numel, some)) for some in sent], [sum(map(math.prod, some)) for some in expected]
    shapes = [shape for some in expected for shape in some]
    pieces = all_to_all(flat, *counts).split([*map(math.prod, shapes), 0])
    return [piece.view(*shape) for piece, shape in zip(pieces, shapes, strict=False)]
