"""Running a new package as a worker would, before anyone can use it."""

import functools

import torch
from torch import Tensor

from ltserve.compile.export import table_width
from ltserve.layers.slots import LoraSlots
from ltserve.layers.weight import weights_of
from ltserve.models.language_model import Encoder, LanguageModel
from ltserve.package.adapter import Lora
from ltserve.package.lora_config import LoraConfig
from ltserve.package.manifest import Projection
from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.worker.graphs import Graphs
from ltserve.worker.pages import shared_pages

# Of each token's norm. Our ops give the same bits both ways; this leaves room for a user's own maths, which Inductor
# may round otherwise. Where activations are then rounded to 16 or 8 bits, a last bit can become a whole step.
TOLERANCE, GPU_TOLERANCE, QUANTIZED_TOLERANCE = 2e-3, 2e-2, 0.1


def verify(package: Package, rank: int, model: LanguageModel) -> None:
    """Compiled must equal eager at the ends of each dynamic size, where lowering may have fixed one in silence.

    A rank runs without its peers here, so each sum over them has one term.
    """
    graphs = Graphs(package, rank)
    native, ours = graphs.native, graphs.rank
    loaded = dict(zip(ours.weights, graphs.weights, strict=True))
    for weight in weights_of(model):
        weight.data = loaded.get(weight.spec, weight.data)

    place, quantized = graphs.device.place, package.manifest.matrices or package.manifest.kv_dtype != "auto"
    compare = functools.partial(
        _compare, tolerance=QUANTIZED_TOLERANCE if quantized else GPU_TOLERANCE if graphs.device.gpu else TOLERANCE
    )
    longest = min(native.max_tokens, model.context_length)
    random, adapters = torch.Generator().manual_seed(0), _two_slots(native.projections, ours.projections, place)
    sizes = (1, 1, 1), (2, 1, 2), (1, longest, table_width(model)), (native.max_tokens, 1, 1)
    for sequences, length, width in sizes:
        each = -(-length // native.block_size)
        table = torch.zeros(sequences, width, dtype=torch.int32)
        table[:, :each] = torch.arange(sequences * each).view(sequences, each)
        ids = torch.randint(package.manifest.vocab_size, (sequences * length,), generator=random, dtype=torch.int32)
        ids = ids if model.first else torch.randn(len(ids), ours.carried, generator=random)
        positions = torch.arange(length, dtype=torch.int32).repeat(sequences)
        rows = torch.arange(sequences, dtype=torch.int32).repeat_interleave(length)
        ids, positions, rows = (each.to(place) for each in (ids, positions, rows))
        tables = graphs.same_tables(table.to(place))
        pages = shared_pages(ours, sequences * each)
        slots = rows % 3 - 1
        hidden = graphs.stage(ids, positions, rows, tables, pages, adapters.choose(slots))
        if not hidden.isfinite().any():
            raise LtserveError("the model computes nothing but NaN or infinite values")
        fault = f"the compiled model differs from the eager one on {sequences} sequences of {length} tokens"
        compare(hidden, model(ids, positions, rows, tables, *adapters.choose(slots), *pages), fault)
        if "head" in ours.graphs:
            compare(graphs.head(hidden), model.head(hidden), fault)
        first = slice(length if isinstance(model, Encoder) else 1)
        alone = graphs.stage(ids[first], positions[first], rows[first], tables, pages)
        compare(alone, hidden[first], "a token's result depends on the other tokens in its step")


def _two_slots(projections: list[Projection], held: list[Projection], place: torch.device) -> LoraSlots:
    names = [projection.name for projection in projections]
    loras = [Lora.fresh(LoraConfig.of(names, projections, rank, 8), projections, seed=0) for rank in (1, 2)]
    slots = LoraSlots(held, torch.empty(2, 1 + loras[1].size, device=place))
    for slot, lora in enumerate(loras):
        for pair in lora.factors.values():
            pair.b.fill(0.01)
        slots.load(slot, lora.factors)
    return slots


def _compare(actual: Tensor, expected: Tensor, fault: str, *, tolerance: float) -> None:
    same = ((actual == expected) | (actual.isnan() & expected.isnan())).all(-1)
    errors = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).masked_fill(same, 0)
    if not (errors <= tolerance).all():
        raise LtserveError(
            f"{fault}, by up to {errors.max():.1%}; a forward pass must not be random, keep state, "
            "look at the number of tokens, or mix tokens other than through Attention"
        )
