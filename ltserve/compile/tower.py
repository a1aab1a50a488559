"""A vision tower's share of a build: its weights' formats, its graphs, and the check of those against eager."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.export import Dim

from ltserve.compile import precision, tensors, tracing
from ltserve.compile.export import Traced, placeholders, used_constants
from ltserve.compile.progress import console
from ltserve.compile.tower_merge import MergedTower
from ltserve.compile.verify import QUANTIZED_TOLERANCE, compare
from ltserve.layers import Linear
from ltserve.layers.weight import weights_of
from ltserve.models.language_model import LanguageModel
from ltserve.models.store import TensorStore
from ltserve.models.vision import families
from ltserve.models.vision.tower import VisionTower
from ltserve.package.manifest import TOWER_ROWS, Graph, Tower, WeightSpec
from ltserve.package.reader import Package
from ltserve.spec.images import TowerShape
from ltserve.spec.options import BuildSpec
from ltserve.spec.target import Target
from ltserve.worker import weights
from ltserve.worker.graphs import load_graph
from ltserve.worker.patches import TAPS


@dataclass
class TowerBuild:
    tower: VisionTower
    store: TensorStore

    @classmethod
    def of(cls, model: LanguageModel, spec: BuildSpec, target: Target, *, read_weights: bool = True) -> Self | None:
        """Builds the model's tower and chooses its formats, unless it has none or is to be left out."""
        found = None if spec.text_only or target.arch else families.build_tower(model)
        if not found or (read_weights and not found[1].names()):  # some checkpoints have been stripped of theirs
            if read_weights and not spec.text_only and model.checkpoint.config.get("vision_config"):
                console.print("Note: the package will read no images; docs/reference/images.md says which models do")
            return None
        tower, store = found
        if spec.merge and read_weights:
            store = MergedTower(store, tower, Path(spec.merge))
        if read_weights:
            tensors.check_names(store, (weight.spec for weight in weights_of(tower.parts)))
        precision.assign_tower(tower.parts, store, spec.quant, read_weights=read_weights)
        return cls(tower, store)

    @property
    def specs(self) -> list[WeightSpec]:
        return list(dict.fromkeys(weight.spec for weight in weights_of(self.tower.parts)))

    @property
    def shape(self) -> TowerShape:
        linears = ([each for each in part.modules() if isinstance(each, Linear)] for part in self.tower.parts)
        row = max(sum(each.inputs + 2 * each.outputs for each in layers) for layers in linears)
        loading = 2 * max(2 * sum(math.prod(part.shape) for part in spec.parts) for spec in self.specs)
        sizes = {"weight_bytes": sum(map(weights.held_bytes, self.specs)), "step_bytes": 4 * TOWER_ROWS * row + loading}
        return replace(self.tower.shape, **sizes)

    def export(self) -> list[Traced]:
        """Traces each part. Blocks differ only in their weights, so they will share one compiled graph."""
        specs, rows, traced = placeholders(self.tower.parts), Dim("rows", min=1, max=TOWER_ROWS), []
        for part, inputs in self._with_inputs(7):
            program = tracing.export(part.eval(), inputs, ({0: rows},) * len(inputs))
            traced.append(Traced(program, {name: specs[id(data)] for name, data in used_constants(program).items()}))
        return traced

    def describe(self, traced: list[Traced], libraries: list[str]) -> Tower:
        indices, blocks = {spec: i for i, spec in enumerate(self.specs)}, 2 * len(self.tower.blocks)
        embed, *graphs = (
            Graph(library, {name: indices[spec] for name, spec in graph.constants.items()})
            for graph, library in zip(traced, libraries, strict=True)
        )
        halves = list(zip(graphs[:blocks:2], graphs[1:blocks:2], strict=True))
        mergers = [(depth, graph) for (depth, _), graph in zip(self.tower.mergers, graphs[blocks:], strict=True)]
        return Tower(self.shape, self.specs, embed, halves, mergers)

    def stored(self) -> Iterator[tuple[str, Tensor]]:
        return tensors.stored(self.store, self.specs)

    def verify(self, package: Package) -> None:
        """Compares each distinct graph with its module, at both extremes of its size."""
        tower = package.native().tower
        assert tower
        graphs = (
            tower.embed,
            *(half for block in tower.blocks for half in block),
            *(graph for _, graph in tower.mergers),
        )
        for i in {graph.library: i for i, graph in enumerate(graphs)}.values():
            used = list(graphs[i].constants.values())
            loaded = dict(zip(used, weights.load(package, [tower.weights[index] for index in used]), strict=True))
            runner = load_graph(package, graphs[i], loaded)
            for weight in weights_of(self.tower.parts[i]):
                weight.data = loaded[tower.weights.index(weight.spec)]
            for rows in 1, TOWER_ROWS:
                part, inputs = self._with_inputs(rows)[i]
                reason = f"the compiled vision tower differs from the eager one on {rows} patches"
                compare(runner.run(list(inputs)), part(*inputs), reason, tolerance=QUANTIZED_TOLERANCE)

    def _with_inputs(self, rows: int) -> list[tuple[nn.Module, tuple[Tensor, ...]]]:
        tower, shape, random = self.tower, self.tower.shape, torch.Generator().manual_seed(0)
        sizes = 3 * shape.patch**2, TAPS, shape.width, shape.heads * shape.head_dim, shape.width * shape.merge**2
        pixels, taps, x, attended, merged = (torch.randn(rows, size, generator=random) for size in sizes)
        indices = torch.randint(max(1, shape.side), (rows, TAPS), generator=random, dtype=torch.int32)
        inputs = [
            (pixels, indices, taps),
            *[(x,), (x, attended)] * len(tower.blocks),
            *[(merged,)] * len(tower.mergers),
        ]
        return list(zip(tower.parts, inputs, strict=True))
