"""Runs a vision tower on one tile, in slices of time, so that steps can run in between.

The graphs treat each patch alone, and are called on a few hundred at a time. RoPE and attention run between them. A
graph and its weights are loaded when first needed, so a server that is sent no image holds none of them.
"""

import time
from collections.abc import Generator, Iterator

import numpy as np
import torch
from torch import Tensor

from ltserve.kernels import ops
from ltserve.kernels.aoti import GraphRunner
from ltserve.kernels.library import BLOCK_SIZE
from ltserve.package.manifest import TOWER_ROWS, Graph, Tower
from ltserve.package.reader import Package
from ltserve.spec.images import EncodedTile, EncodeTile, Tile
from ltserve.worker import weights
from ltserve.worker.graphs import load_graph
from ltserve.worker.memory import Region
from ltserve.worker.patches import Patches

MIN_SLICE_SECONDS, MAX_SLICE_SECONDS = 0.04, 1
ATTENTION_SCORES = 1 << 19  # for each head in one call, which then takes some 20 ms on two cores
QUERY_TILE = 24  # the attention kernel's

Work = Generator[None, None, bytes]


class TowerRunner:
    def __init__(self, package: Package, tower: Tower) -> None:
        self._package, self._tower, self._shape = package, tower, tower.shape
        self._weights: dict[int, Tensor] = {}
        self._runners: dict[int, GraphRunner] = {}  # by the graph's id
        self._work: Work | None = None
        self._state: Region | None = None
        self._paused = 0.0

    @property
    def resident(self) -> int:
        return sum(each.nbytes for each in self._weights.values()) + (self._state.resident() if self._state else 0)

    def run(self, message: EncodeTile) -> EncodedTile:
        """Works for as long as other work has taken since the last slice, so that the two share the time evenly."""
        began = time.perf_counter()
        if message.tile:
            self._work, self._paused = self._encode(message.tile), began
        deadline = began + min(MAX_SLICE_SECONDS, max(MIN_SLICE_SECONDS, began - self._paused))
        embeddings = None
        try:
            while self._work and not message.abandon and time.perf_counter() < deadline:
                next(self._work)
        except StopIteration as done:
            embeddings = done.value
        if embeddings is not None or message.abandon:
            self._work = self._state = None
        self._paused = time.perf_counter()
        return EncodedTile(embeddings)

    def graph(self, graph: Graph) -> GraphRunner:
        if id(graph) not in self._runners:
            missing = sorted(set(graph.constants.values()) - self._weights.keys())
            self._weights |= zip(
                missing, weights.load(self._package, [self._tower.weights[i] for i in missing]), strict=True
            )
            self._runners[id(graph)] = load_graph(self._package, graph, self._weights)
        return self._runners[id(graph)]

    def _encode(self, tile: Tile) -> Work:
        shape, tower, patches = self._shape, self._tower, Patches.of(tile, self._shape)
        count, merged = len(patches.places), shape.merge**2
        dtype, page = ops.page(shape.kv_heads, shape.head_dim, "auto")
        blocks = -(-count // BLOCK_SIZE)
        self._state = Region([4 * count * shape.width, 4 * count * shape.qkv_width, blocks * 2 * int(np.prod(page))])
        x, qkv = (each.view(torch.float32).view(count, -1) for each in self._state.tensors[:2])
        pages = self._state.tensors[2].view(dtype).view(blocks, *page)
        embeddings = np.empty(
            (count // merged, len(tower.mergers), shape.embedding_width // len(tower.mergers)), np.float32
        )

        for rows in _slices(count, TOWER_ROWS):
            x[rows] = self.graph(tower.embed).run(
                [patches.normalized(rows, shape), patches.indices[rows], patches.weights[rows]]
            )
            yield
        for depth, (before, after) in enumerate(tower.blocks, 1):
            yield from self._block(before, after, x, qkv, pages, patches.places)
            for level in (level for level, merger in enumerate(tower.mergers) if merger[0] == depth):
                for rows in _slices(count // merged, TOWER_ROWS // merged):
                    embeddings[rows, level] = (
                        self.graph(tower.mergers[level][1]).run([x.view(count // merged, -1)[rows]]).numpy()
                    )
                    yield
        return embeddings.tobytes()

    def _block(
        self, before: Graph, after: Graph, x: Tensor, qkv: Tensor, pages: Tensor, places: Tensor
    ) -> Iterator[None]:
        shape, count = self._shape, len(x)
        heads, frequencies = ops.Heads(shape.heads, shape.kv_heads, scale=shape.scale), torch.tensor(shape.frequencies)
        positions, tables = torch.arange(count, dtype=torch.int32), torch.arange(len(pages), dtype=torch.int32)[None]
        sequence, reach = torch.zeros_like(positions), torch.full_like(positions, count - 1)
        for rows in _slices(count, TOWER_ROWS):
            projected = self.graph(before).run([x[rows]])
            if shape.frequencies:
                projected = ops.rope(projected, places[rows], frequencies, None, None, *heads[:2], shape.head_dim, 0)
            ops.write_kv(projected, pages, positions[rows], sequence[rows], tables, heads)
            qkv[rows] = projected
            yield
        for rows in _slices(count, TOWER_ROWS):
            attended = []
            for part in _slices(rows.stop, max(1, ATTENTION_SCORES // count // QUERY_TILE) * QUERY_TILE, rows.start):
                paging = pages, positions[part], sequence[part], tables
                attended.append(ops.attention(qkv[part], *paging, heads, reach=reach[part]).numpy().copy())
                yield
            x[rows] = self.graph(after).run([x[rows], torch.from_numpy(np.concatenate(attended))])
            yield


def _slices(stop: int, size: int, start: int = 0) -> Iterator[slice]:
    return (slice(first, min(stop, first + size)) for first in range(start, stop, size))
