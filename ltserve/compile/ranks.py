"""The native part of a package: each rank's graphs, compiled. Ranks whose graphs are the same share them."""

from contextlib import ExitStack
from pathlib import Path

from ltserve.compile import archive, lower
from ltserve.compile.export import Export, Traced, export, max_tokens
from ltserve.host import limits
from ltserve.kernels import library
from ltserve.models import sharding
from ltserve.models.language_model import LanguageModel, attention_layers
from ltserve.package import manifest, platforms
from ltserve.package.manifest import Graph, Native, Rank
from ltserve.spec.layout import Layout
from ltserve.worker.weights import held_bytes

MOST_COMPILERS = 4  # at once; each takes about a gigabyte

Traces = list[tuple[LanguageModel, Export]]  # by rank


def trace(model: LanguageModel, whole: Export, layout: Layout) -> Traces:
    if layout.size == 1:
        return [(model, whole)]
    traces: Traces = []
    for rank in range(layout.size):
        part = sharding.part_of(model, layout, rank)
        traces.append((part, export(part, 0 if part.first else traces[rank - layout.tp][1].width, whole.own)))
    return traces


def native_part(
    model: LanguageModel, whole: Export, traces: Traces, kernels: Path, cxx: str
) -> tuple[dict[str, bytes], Native]:
    cpu, members = lower.target(), {manifest.KERNELS: kernels.read_bytes()}
    keys = {id(graph): exported.digest(graph) for _, exported in traces for graph in exported.graphs}
    jobs = {keys[id(graph)]: graph.program for _, exported in traces for graph in exported.graphs}
    stages = {keys[id(exported.stage)] for _, exported in traces}
    order, libraries = sorted(jobs, key=lambda key: key not in stages), {}
    for first in range(0, len(order), at_once := max(2, min(limits.cores(), MOST_COMPILERS))):
        with ExitStack() as forks:
            for key in order[first + 1 : first + at_once]:
                forks.enter_context(lower.lowering_meanwhile(jobs[key], key, cxx, cpu))
            for number, key in enumerate(order[first : first + at_once], first):
                folder = f"data/aotinductor/{'stage' if key in stages else 'head'}{number}/"
                members |= {folder + file: data for file, data in lower.lower(jobs[key], key, cxx, cpu).items()}
                libraries[key] = next(name for name in members if name.startswith(folder) and name.endswith(".so"))

    def describe(part: LanguageModel, exported: Export) -> Rank:
        weights = exported.weights

        def graph(traced: Traced) -> Graph:
            return Graph(libraries[keys[id(traced)]], {name: weights.index(s) for name, s in traced.constants.items()})

        return Rank(
            stage=graph(exported.stage),
            head=graph(exported.head) if exported.head else None,
            carried=exported.carried,
            weights=weights,
            weight_bytes=sum(map(held_bytes, weights)),
            pages=[archive.describe(*layer.page) for layer in attention_layers(part)],
            projections=part.projections,
        )

    return members, Native(
        platform=platforms.describe(cpu.features, members.values()),
        ranks=[describe(*each) for each in traces],
        width=whole.width,
        max_tokens=max_tokens(model),
        block_size=library.BLOCK_SIZE,
        projections=model.projections,
    )
