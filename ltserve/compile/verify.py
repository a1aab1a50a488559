"""Checks a new package by running it as a worker would, before anyone can use it."""

import functools

import torch
from torch import Tensor

from ltserve.layers.slots import LoraSlots, shard_factors, size_of
from ltserve.layers.weight import weights_of
from ltserve.models.language_model import Encoder, LanguageModel
from ltserve.package.adapter import Lora
from ltserve.package.lora_config import LoraConfig
from ltserve.package.manifest import Projection, WeightSpec
from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.worker import weights
from ltserve.worker.graphs import Graphs
from ltserve.worker.pages import shared_pages

# Relative to each token's norm. Our ops give the same bits both ways, but Inductor may round a user's own maths
# differently. Where activations are then rounded to 16 or 8 bits, the last bit can become a whole step.
TOLERANCE, GPU_TOLERANCE, QUANTIZED_TOLERANCE = 2e-3, 2e-2, 0.1
MAX_LOADED_BYTES = 1 << 30  # a larger model is checked on stand-in weights, so that it need not fit in memory


def verify(package: Package, rank: int, model: LanguageModel) -> None:
    """Checks that compiled equals eager at the extremes of each dynamic size, which Inductor may silently specialize.

    A rank runs without its peers here, so each all-reduce has one term.
    """
    is_large = package.native().ranks[rank].weight_bytes > MAX_LOADED_BYTES
    graphs = Graphs(package, rank, _one_of_each_shape(package, rank) if is_large else None)
    native, shard = graphs.native, graphs.rank
    loaded = dict(zip(shard.weights, graphs.weights, strict=True))
    for weight in weights_of(model):
        weight.data = loaded.get(weight.spec, weight.data)

    place, quantized = graphs.device.torch_device, package.manifest.matrices or package.manifest.kv_dtype != "auto"
    check = functools.partial(
        compare, tolerance=QUANTIZED_TOLERANCE if quantized else GPU_TOLERANCE if graphs.device.gpu else TOLERANCE
    )
    longest, widest = min(native.max_tokens, model.context_length), -(-model.context_length // native.block_size)
    random, adapters = torch.Generator().manual_seed(0), _two_slots(native.projections, shard.projections, place)
    sizes = (1, 1, 1), (2, 1, 2), (1, longest, widest), (native.max_tokens, 1, 1)
    for sequences, length, width in sizes:
        each = -(-length // native.block_size)
        table = torch.zeros(sequences, width, dtype=torch.int32)
        table[:, :each] = torch.arange(sequences * each).view(sequences, each)
        ids = torch.randint(package.manifest.vocab_size, (sequences * length,), generator=random, dtype=torch.int32)
        ids = ids if model.first else torch.randn(len(ids), shard.input_width, generator=random)
        positions = torch.arange(length, dtype=torch.int32).repeat(sequences)
        rows = torch.arange(sequences, dtype=torch.int32).repeat_interleave(length)
        ids, positions, rows = (each.to(place) for each in (ids, positions, rows))
        tables = graphs.same_tables(table.to(place), positions)
        pages = shared_pages(shard.cache, sequences * each)
        slots = rows % 3 - 1
        hidden = graphs.forward(ids, positions, rows, tables, pages, adapters.choose(slots))
        if not is_large and not hidden.isfinite().any():
            raise LtserveError("the model computes nothing but NaN or infinite values")
        reason = f"the compiled model differs from the eager one on {sequences} sequences of {length} tokens"
        check(hidden, model(ids, positions, rows, tables, *adapters.choose(slots), *pages), reason)
        if "head" in shard.graphs:
            check(graphs.head(hidden), model.head(hidden), reason)
        first = slice(length if isinstance(model, Encoder) else 1)
        tables = graphs.same_tables(tables[0], positions[first])
        alone = graphs.forward(ids[first], positions[first], rows[first], tables, pages)
        check(alone, hidden[first], "a token's result depends on the other tokens in its step")


def _one_of_each_shape(package: Package, rank: int) -> list[Tensor]:
    """Loads a rank's weights, with one matrix standing in for all of its shape. The graphs are the same either way."""
    specs, firsts = package.native().ranks[rank].weights, dict[object, WeightSpec]()
    kinds = ((spec.format, *(part.held for part in spec.parts)) if spec.layout == "packed" else spec for spec in specs)
    stand_ins = [firsts.setdefault(kind, spec) for kind, spec in zip(kinds, specs, strict=True)]
    loaded = dict(zip(firsts.values(), weights.load(package, list(firsts.values())), strict=True))
    return [loaded[spec] for spec in stand_ins]


def _two_slots(projections: list[Projection], held: list[Projection], place: torch.device) -> LoraSlots:
    names = [projection.name for projection in projections]
    loras = [Lora.fresh(LoraConfig.of(names, projections, rank, 8), projections, seed=0) for rank in (1, 2)]
    slots = LoraSlots(held, torch.empty(2, 1 + size_of(shard_factors(held, loras[1].factors)), device=place))
    for slot, lora in enumerate(loras):
        for pair in lora.factors.values():
            pair.b.fill(0.01)
        slots.load(slot, lora.factors)
    return slots


def compare(actual: Tensor, expected: Tensor, reason: str, *, tolerance: float) -> None:
    same = ((actual == expected) | (actual.isnan() & expected.isnan())).all(-1)
    errors = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).masked_fill(same, 0)
    if not (errors <= tolerance).all():
        raise LtserveError(
            f"{reason}, by up to {errors.max():.1%}; a forward pass must not be random, keep state, "
            "look at the number of tokens, or mix tokens other than through Attention and the recurrent layers"
        )
