"""Builds a step's input tensors (token ids, positions, block tables, adapter slots), and runs the graph on them."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltserve.layers.images import ImageInputs
from ltserve.layers.slots import LoraSlots
from ltserve.spec.step import LONG_ROPE, MAX_SAVES, Chunk
from ltserve.spec.target import CUDA_GRAPH_SIZES
from ltserve.worker.graphs import Graphs
from ltserve.worker.pages import Pages


class Tokens(NamedTuple):
    ids: list[int]
    positions: list[int]
    rows: list[int]  # each token's row in the block tables

    @classmethod
    def of(cls, chunks: list[Chunk], first_row: int = 0) -> "Tokens":
        tokens = cls([], [], [])
        for row, chunk in enumerate(chunks, first_row):
            tokens.ids.extend(chunk.tokens)
            start = chunk.start + chunk.long_rope * LONG_ROPE
            tokens.positions.extend(range(start, start + len(chunk.tokens)))
            tokens.rows.extend([row] * len(chunk.tokens))
        return tokens


class InputBuilder:
    def __init__(self, graphs: Graphs, pages: list[Tensor], slots: LoraSlots) -> None:
        self._graphs, self._pages, self._slots = graphs, pages, slots

    def run(self, chunks: list[Chunk], slots: list[int] | None, received: Tensor | None) -> Tensor:
        """Returns the hidden states. `slots` has each token's adapter; `received` is the previous stage's output."""
        ids, positions, rows = map(_indices, Tokens.of(chunks))
        width = max(table.end for chunk in chunks for table in chunk.tables)
        filled = np.zeros((len(chunks[0].tables), len(chunks), width), np.int32)
        _fill_tables(filled, chunks)
        tables = list(map(torch.from_numpy, filled))
        if tower := self._graphs.native.tower:
            runs = ((chunk.images, chunk.start, len(chunk.tokens)) for chunk in chunks)
            tables += ImageInputs.of(runs, tower.shape.embedding_width)
        if slot_blocks := self._graphs.native.slot_blocks:
            blocks = np.zeros((sum(1 + len(chunk.saves) for chunk in chunks), slot_blocks), np.int32)
            _fill_state_slots(blocks, saves := np.full(len(ids), -1, np.int32), chunks)
            tables += map(torch.from_numpy, (blocks, saves))
        if self._graphs.device.cuda:
            ids, positions, rows, *tables = (
                x.to(self._graphs.device.torch_device) for x in (ids, positions, rows, *tables)
            )
        adapters = self._slots.choose(_indices(slots)) if slots else None
        first = ids if received is None else received
        return self._graphs.forward(first, positions, rows, tables, self._pages, adapters)


class GpuInputBuilder(InputBuilder):
    """Uploads each step's inputs from a pinned buffer, and a second for recurrent state. The GPU must be idle.

    Padding is a sequence in row 0 of the block tables, which points at the last block of `pages`. Nothing else uses it.
    A step without adapters has CUDA graphs of its own, which leave out the LoRA kernels.
    """

    def __init__(
        self, graphs: Graphs, pages: list[Tensor], slots: LoraSlots, sequences: int, width: int, *, capturable: bool
    ) -> None:
        super().__init__(graphs, pages, slots)
        device, max_tokens = graphs.device, graphs.native.max_tokens
        shape = len(graphs.native.windows), 1 + sequences, -(-width // 4) * 4  # each table starts on 16 bytes
        self._host = torch.zeros(4 * max_tokens + math.prod(shape), dtype=torch.int32, pin_memory=device.cuda)
        self._columns = self._host.numpy()[: 4 * max_tokens].reshape(4, max_tokens)
        self._tables = self._host.numpy()[4 * max_tokens :].reshape(shape)
        self._tables[:, 0] = len(pages[0]) - 1 if pages else 0
        self._columns[3] = -1
        self._buffer = self._host.to(device.torch_device, copy=True)
        slot_shape = 1 + sequences * (1 + MAX_SAVES), graphs.native.slot_blocks
        self._state_host = torch.full(
            (max_tokens + math.prod(slot_shape),), -1, dtype=torch.int32, pin_memory=device.cuda
        )
        self._saves = self._state_host.numpy()[:max_tokens]
        self._state_blocks = self._state_host.numpy()[max_tokens:].reshape(slot_shape)
        self._state_buffer = self._state_host.to(device.torch_device, copy=True)
        self._received = torch.zeros(max_tokens, graphs.rank.input_width, device=device.torch_device)
        self._sizes = [size for size in CUDA_GRAPH_SIZES if size <= max_tokens]
        self._replays: dict[tuple[int, bool], Callable[[], Tensor]] = {}
        if device.cuda and capturable:
            pool = torch.cuda.graph_pool_handle()  # the graphs share it, as each result is used before the next step
            for key in product(reversed(self._sizes), (False, True) if slots.factors.numel() > 1 else (False,)):
                self._replays[key] = _capture(partial(self._forward, *key, 1 + sequences), pool)

    def run(self, chunks: list[Chunk], slots: list[int] | None, received: Tensor | None) -> Tensor:
        tokens = Tokens.of(chunks, first_row=1)
        count = len(tokens.ids)
        size = next((size for size in self._sizes if size >= count), count)
        self._columns[:3, :size], self._columns[3, :size] = 0, -1
        self._columns[:3, :count], self._columns[3, :count] = tokens, slots or -1
        self._columns[1, count:size] = range(size - count)
        _fill_tables(self._tables[:, 1:], chunks)
        used = len(self._host) - self._tables[-1, 1 + len(chunks) :].size
        self._buffer[:used].copy_(self._host[:used], non_blocking=True)
        if self._state_blocks.size:
            self._saves[:size] = -1
            used = (
                len(self._saves)
                + self._state_blocks[: _fill_state_slots(self._state_blocks, self._saves, chunks, 1)].size
            )
            self._state_buffer[:used].copy_(self._state_host[:used], non_blocking=True)
        if received is not None:
            self._received[:count] = received
        replay = self._replays.get((size, bool(slots)))
        return (replay() if replay else self._forward(size, bool(slots), 1 + len(chunks)))[:count]

    def _forward(self, size: int, adapted: bool, table_rows: int) -> Tensor:
        ids, positions, rows, slots = self._buffer[: self._columns.size].view(4, -1)[:, :size]
        tables = list(self._buffer[self._columns.size :].view(self._tables.shape)[:, :table_rows])
        if self._state_blocks.size:
            tables += self._state_buffer[len(self._saves) :].view(self._state_blocks.shape), self._state_buffer[:size]
        first = self._received[:size] if self._graphs.rank.input_width else ids
        adapters = (self._slots if adapted else self._graphs.no_slots).choose(slots)
        return self._graphs.forward(first, positions, rows, tables, self._pages, adapters)


def input_builder(
    graphs: Graphs, pages: Pages, slots: LoraSlots, sequences: int, width: int, *, capturable: bool = True
) -> InputBuilder:
    if graphs.device.gpu:
        return GpuInputBuilder(graphs, pages.tensors, slots, sequences, width, capturable=capturable)
    return InputBuilder(graphs, pages.tensors, slots)


def _fill_tables(tables: np.ndarray, chunks: list[Chunk]) -> None:
    """`tables` is [groups, sequences, blocks]. Entries before a sliding window stay as they are, and are not read."""
    for row, chunk in enumerate(chunks):
        for group, table in enumerate(chunk.tables):
            tables[group, row, table.first : table.end] = table.blocks


def _fill_state_slots(blocks: np.ndarray, saves: np.ndarray, chunks: list[Chunk], first_row: int = 0) -> int:
    """Fills in `StateSlots`: each chunk's source in the chunk's own row, then the saves. Returns the rows in use."""
    slot, first_token = first_row + len(chunks), 0
    for row, chunk in enumerate(chunks, first_row):
        blocks[row] = np.frombuffer(chunk.source, np.int32) if chunk.start else 0
        for save in chunk.saves:
            blocks[slot] = np.frombuffer(save.slot, np.int32)
            saves[first_token + save.position - chunk.start - 1] = slot
            slot += 1
        first_token += len(chunk.tokens)
    return slot


def _capture(run: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    run()  # warm up: a capture may not load kernels or connect ranks
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # NCCL has a watchdog thread
        out = run()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


def _indices(values: list[int]) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))  # several times faster than torch.tensor
