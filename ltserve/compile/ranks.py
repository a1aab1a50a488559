"""Compiles each rank's graphs, which are a package's native code. Ranks share graphs that are identical."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from ltserve.compile import lower
from ltserve.compile.export import Export, Traced, export, max_tokens
from ltserve.compile.tower import TowerBuild
from ltserve.host import limits
from ltserve.kernels import device, library
from ltserve.layers.weight import weights_of
from ltserve.models import sharding
from ltserve.models.language_model import LanguageModel
from ltserve.package import manifest, platforms
from ltserve.package.manifest import Graph, NativeCode, Rank
from ltserve.spec.layout import Layout
from ltserve.worker.weights import held_bytes

MAX_COMPILERS = 4  # running at once; each takes about a gigabyte

Trace = tuple[LanguageModel, Export]


def compile_ranks(
    model: LanguageModel, whole: Export, layout: Layout, kernels: Path, cxx: str, tower: TowerBuild | None
) -> tuple[dict[str, bytes], NativeCode]:
    """Returns the compiled files and their description. A GPU package has CPU kernels too, for host collectives."""
    compiled, traces = _Libraries(cxx), _traces(model, whole, layout)
    if device.current().gpu:  # one rank at a time, since its placeholders take the GPU's memory
        ranks = [rank for trace in traces for rank in compiled.add([trace])]
    else:
        ranks = compiled.add(list(traces))
    described = None
    if tower:
        traced = tower.export()
        described = tower.describe(traced, compiled.compile([("tower", graph, graph.digest({})) for graph in traced]))
    members = {manifest.KERNELS: kernels.read_bytes(), **compiled.members}
    return members, NativeCode(
        platform=platforms.describe(compiled.cpu.features, members.values(), device.current().target),
        ranks=ranks,
        width=whole.width,
        max_tokens=max_tokens(model),
        block_size=library.BLOCK_SIZE,
        windows=model.windows,
        projections=model.peft_projections,
        long_rope_after=model.long_rope_after,
        slot_blocks=sharding.slot_blocks(model, layout),
        tower=described,
    )


def _traces(model: LanguageModel, whole: Export, layout: Layout) -> Iterator[Trace]:
    if layout.size == 1 and not device.current().gpu:
        yield model, whole
        return
    widths: list[int] = []
    for rank in range(layout.size):
        part = sharding.shard_for_rank(model, layout, rank)
        exported = export(part, 0 if part.first else widths[rank - layout.tp], whole)
        widths.append(exported.width)
        yield part, exported
        for weight in weights_of(part) if device.current().cuda else ():
            weight.data.untyped_storage().resize_(0)  # torch's caches hold on to the tensor


class _Libraries:
    def __init__(self, cxx: str) -> None:
        self.members: dict[str, bytes] = {}
        self.cpu, self._cxx = lower.cpu(), cxx
        self._by_key: dict[str, str] = {}

    def add(self, traces: list[Trace]) -> list[Rank]:
        graphs = [
            (role, graph, exported.digest(graph)) for _, exported in traces for role, graph in exported.graphs.items()
        ]
        libraries = {id(graph): name for (_, graph, _), name in zip(graphs, self.compile(graphs), strict=True)}
        return [_describe(part, exported, libraries) for part, exported in traces]

    def compile(self, graphs: Sequence[tuple[str, Traced, str]]) -> list[str]:
        """Compiles the graphs that are new, each given with its role and digest. Returns each one's library."""
        jobs = {key: (role, graph.program) for role, graph, key in graphs if key not in self._by_key}
        order = sorted(jobs, key=lambda key: not jobs[key][0].endswith("stage"))  # the slow graphs compile together
        at_once = 1 if device.current().cuda else max(2, min(limits.cores(), MAX_COMPILERS))  # a fork has no GPU
        for first in range(0, len(order), at_once):
            with ExitStack() as forks:
                for key in order[first + 1 : first + at_once]:
                    forks.enter_context(lower.lowering_in_background(jobs[key][1], key, self._cxx, self.cpu))
                for key in order[first : first + at_once]:
                    folder = f"data/aotinductor/{jobs[key][0]}{len(self._by_key)}/"
                    files = lower.lower(jobs[key][1], key, self._cxx, self.cpu)
                    self.members |= {folder + name: data for name, data in files.items()}
                    self._by_key[key] = folder + next(name for name in files if name.endswith(".so"))
        return [self._by_key[key] for _, _, key in graphs]


def _describe(part: LanguageModel, exported: Export, libraries: dict[int, str]) -> Rank:
    weights = exported.weights
    indices = {spec: i for i, spec in enumerate(weights)}
    return Rank(
        graphs={
            role: Graph(libraries[id(graph)], {name: indices[spec] for name, spec in graph.constants.items()})
            for role, graph in exported.graphs.items()
        },
        input_width=exported.input_width,
        weights=weights,
        weight_bytes=sum(map(held_bytes, weights)),
        layers=len(part.blocks),
        cache=part.cache_layout,
        projections=part.projections,
    )
