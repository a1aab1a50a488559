"""Cutting a model down to one rank's part. Its own code never learns of it."""

import copy
import math

from torch import nn

from ltserve.layers import MLP, Attention, Embedding, GatedMLP, Linear
from ltserve.layers.weight import weights_of
from ltserve.models.language_model import LanguageModel
from ltserve.parallel import shares
from ltserve.spec.errors import LtserveError
from ltserve.spec.layout import MAX_RANKS, Layout

HEAD_USE = 1 / 3
"""The head runs only for tokens that are sampled, and a prompt's are not."""


def check(model: LanguageModel, layout: Layout) -> None:
    tp, pp, blocks = layout.tp, layout.pp, len(model.blocks)
    if pp > blocks:
        raise LtserveError(f"--pp {pp} needs a block for each stage, and this model has {blocks}; use 1 to {blocks}")
    if tp > 1 and type(model.head) is not Linear:
        raise LtserveError(f"--tp splits the head, which must be a layers.Linear, not a {type(model.head).__name__}")
    sizes = [(layer.heads, "a head") for layer in model.modules() if isinstance(layer, Attention)]
    sizes += [(layer.down.inputs, "an MLP column") for layer in model.modules() if isinstance(layer, MLP | GatedMLP)]
    most, unit = min(sizes, default=(MAX_RANKS, ""))
    if layout.size > MAX_RANKS:
        raise LtserveError(f"--tp {tp} and --pp {pp} make {layout.size} ranks, and the limit is {MAX_RANKS}")
    if tp > most:
        raise LtserveError(f"--tp {tp} needs {unit} for each rank, and this model has {most}; use 1 to {most}")


def part_of(whole: LanguageModel, layout: Layout, rank: int) -> LanguageModel:
    """It shares its tensors with `whole`, whose matrices have their formats by now."""
    if layout.size == 1:
        return whole
    shared = whole.checkpoint, *whole.parameters(), *whole.buffers()
    model = copy.deepcopy(whole, {id(value): value for value in shared})
    stages = shares.of_blocks(list(map(_cost, model.blocks)), HEAD_USE * _cost(model.head), layout.pp)
    if layout.tp > 1:
        share = layout.share(rank), layout.tp
        # Any other layer is computed whole by every rank, which is always right.
        for tag, layer in enumerate(list(model.modules()), 1):  # listed first, as some ranks drop a bias
            if type(layer) in (Attention, MLP, GatedMLP, Embedding):
                assert isinstance(layer, Attention | MLP | GatedMLP | Embedding)
                layer.keep_share(*share, tag)
        assert isinstance(model.head, Linear)
        model.head.keep_outputs([shares.of_width(model.head.outputs, *share)], layout.tp)
    model.keep_blocks(stages[layout.stage(rank)])
    return model


def _cost(layer: nn.Module) -> int:
    return sum(math.prod(part.shape) for weight in weights_of(layer) for part in weight.spec.parts)
