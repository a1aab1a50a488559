"""Measures a language model's worker: its memory by purpose, and its kernel calls."""

import re
import time

import numpy as np
import torch
from msgspec.structs import replace

from ltserve.profiling.ledger import MemoryTracker
from ltserve.spec.memory import KernelCall, KernelLog, MemoryReading
from ltserve.worker.adapters import AdapterCache
from ltserve.worker.arena import Arena
from ltserve.worker.draft_model import DraftModel
from ltserve.worker.gpu_memory import GpuArena
from ltserve.worker.graphs import Graphs
from ltserve.worker.pages import Pages
from ltserve.worker.tower import TowerRunner

LATEST_CALLS = 600  # about two steps


class WorkerProfiler:
    def __init__(
        self,
        tracker: MemoryTracker,
        arena: Arena | GpuArena,
        graphs: Graphs,
        adapters: AdapterCache,
        pages: Pages,
        host: Pages,
        draft: DraftModel | None,
        tower: TowerRunner | None,
    ) -> None:
        self._tracker, self._arena, self._adapters, self._pages, self._host = tracker, arena, adapters, pages, host
        self._weight_bytes = sum(weight.nbytes for weight in graphs.weights)
        pairs = zip(graphs.rank.weights, graphs.weights, strict=True)
        self._layers = {data.data_ptr(): _layer(spec.parts[0].name) for spec, data in pairs if spec.layout == "packed"}
        self._draft, self._tower = draft, tower
        self._layers |= {data.data_ptr(): "draft model" for data in (draft.graphs.weights if draft else ())}
        head = graphs.rank.graphs["head"].constants.values() if "head" in graphs.rank.graphs else ()
        self._moe_layers = range(sum(each.kind == "router" for each in graphs.native.projections))
        self._timed = not graphs.device.gpu
        self._head = [graphs.weights[i].data_ptr() for i in head]

    def read(self, kernels: bool = False) -> MemoryReading:
        held = self._arena.held()
        held["weights"], held["kv_free"] = self._weight_bytes, self._pages.resident()
        held["adapters"] = held.get("adapters", 0) + self._adapters.on_device.region.resident()
        held["offloaded"] = self._host.resident() + self._adapters.host.region.resident()
        held["draft_model"] = self._draft.resident if self._draft else 0
        held["images"] = self._tower.resident if self._tower else 0
        reading = self._tracker.read(held)
        log = self._log() if kernels and self._timed else None
        load = {layer: counts for layer in self._moe_layers if (counts := torch.ops.ltserve.expert_load(layer))}
        return replace(reading, adapter_loads=dict(self._adapters.loads), kernels=log, expert_load=load)

    def _log(self) -> KernelLog:
        now, (names, table) = time.time(), torch.ops.ltserve.recorded_calls()
        kernel, address, ago, took, live, nested = table.numpy().T
        layers = list(dict.fromkeys([*self._layers.values(), "head"]))
        layer = np.full(len(address), -1)
        for each, name in self._layers.items():
            layer[address == each] = layers.index(name)
        embeds = kernel == (names.index("embed") if "embed" in names else -1)
        layer[np.isin(address, self._head) & ~embeds] = len(layers) - 1  # it may be tied to the embedding
        # A call without a weight belongs to the layer of the last one that had one, in the same step or pass.
        for calls in np.flatnonzero(nested), np.flatnonzero(1 - nested):
            known = layer[calls]
            layer[calls] = known[np.maximum.accumulate(np.arange(len(known)) * (known >= 0))].clip(0)
        peaks = np.zeros(len(layers), np.int64)
        np.maximum.at(peaks, layer, live - (1 - nested) * self._arena.job_bytes)
        columns = (column[-LATEST_CALLS:].tolist() for column in (kernel, layer, now - ago / 1e9, took / 1e9))
        return KernelLog(
            dict(zip(names, np.bincount(kernel).tolist(), strict=True)),
            dict(zip(names, (np.bincount(kernel, took) / 1e9).tolist(), strict=True)),
            dict(zip(layers, peaks.tolist(), strict=True)),
            [KernelCall(names[i], layers[j], *times) for i, j, *times in zip(*columns, strict=True)],
        )


def _layer(name: str) -> str:
    """Shortens a weight's name to its layer's. All weights of a transformer block get the block's name."""
    return re.sub(r"(\.\d+)\..*|\.weight$", r"\1", name)
