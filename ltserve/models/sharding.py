"""Shards a model for tensor, pipeline and expert parallelism, with no help from the model's own code."""

import copy
import math

import torch
from torch import Tensor, nn

from ltserve.kernels import device
from ltserve.layers import MLP, Attention, Embedding, Experts, GatedMLP, Linear
from ltserve.layers.attention_variants import (
    FullWidthNormAttention,
    GatedAttention,
    PositionScaledAttention,
    SharedKvAttention,
)
from ltserve.layers.latent_attention import LatentAttention
from ltserve.layers.mixers import GatedDeltaNet, GatedShortConv, InterleavedGatedDeltaNet, Mamba2
from ltserve.layers.recurrent import Scan
from ltserve.layers.weight import weights_of
from ltserve.models.language_model import LanguageModel, attention_layers, expert_layers, recurrent_layers
from ltserve.parallel import partition
from ltserve.spec.errors import LtserveError
from ltserve.spec.layout import MAX_RANKS, Layout

HEAD_WEIGHT = 1 / 3  # discounts the head when balancing stages: it runs for sampled tokens, but not for a prompt's

# The layers that tensor parallelism splits. Any other, even a subclass of one, is replicated, which is always correct.
_SPLIT = (
    Embedding,
    MLP,
    GatedMLP,
    Attention,
    PositionScaledAttention,
    FullWidthNormAttention,
    SharedKvAttention,
    GatedAttention,
    LatentAttention,
    GatedShortConv,
    GatedDeltaNet,
    InterleavedGatedDeltaNet,
    Mamba2,
)


def check(model: LanguageModel, layout: Layout) -> None:
    tp, pp, blocks = layout.tp, layout.pp, len(model.blocks)
    if pp > blocks:
        raise LtserveError(f"--pp {pp} needs a block for each stage, and this model has {blocks}; use 1 to {blocks}")
    if tp > 1 and type(model.head) is not Linear:
        raise LtserveError(f"--tp splits the head, which must be a layers.Linear, not a {type(model.head).__name__}")
    sizes = [(layer.head_config.queries, "a head") for layer in attention_layers(model)]
    sizes += [(layer.heads, "a head") for layer in model.modules() if isinstance(layer, Scan)]
    sizes += [(layer.down.inputs, "an MLP column") for layer in model.modules() if isinstance(layer, MLP | GatedMLP)]
    mixtures = expert_layers(model)
    if layout.ep and not mixtures:
        raise LtserveError("--ep splits experts among ranks, and this model has none")
    sizes += [(layer.count, "an expert") if layout.ep else (layer.inner, "an expert's column") for layer in mixtures]
    most, unit = min(sizes, default=(MAX_RANKS, ""))
    if layout.size > MAX_RANKS:
        raise LtserveError(f"--tp {tp} and --pp {pp} make {layout.size} ranks, and the limit is {MAX_RANKS}")
    if tp > most:
        raise LtserveError(f"--tp {tp} needs {unit} for each rank, and this model has {most}; use 1 to {most}")


def shard_for_rank(whole: LanguageModel, layout: Layout, rank: int, spread: tuple[int, int] = (0, 1)) -> LanguageModel:
    """Returns one rank's shard of `whole`, whose formats must be set. It shares tensors, or copies them to the GPU.

    `spread` is its index among the data-parallel ranks that divide its experts further, and their number.
    """
    place = device.current().torch_device
    if layout.size == spread[1] == 1 and place == device.HOST:
        return whole
    attributes = (value for layer in whole.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    shared = {id(weight.data): torch.empty(0) for weight in weights_of(whole)} if place != device.HOST else {}
    tensors = (each for each in (*whole.parameters(), *whole.buffers(), *attributes) if id(each) not in shared)
    shared |= {id(each): _moved(each, place) for each in tensors}
    model = copy.deepcopy(whole, {id(whole.checkpoint): whole.checkpoint, **shared})
    stages = partition.of_blocks(list(map(_cost, model.blocks)), HEAD_WEIGHT * _cost(model.head), layout.pp)
    if layout.tp > 1:
        share = layout.tp_rank(rank), layout.tp
        for tag, layer in enumerate(list(model.modules()), 1):  # listed first, as some ranks drop a bias
            if type(layer) in _SPLIT:
                assert isinstance(layer, _SPLIT)
                layer.keep_shard(*share, tag)
            elif type(layer) is Experts:
                (layer.keep_experts if layout.ep else layer.keep_shard)(*share, tag)
        assert isinstance(model.head, Linear)
        model.head.keep_outputs([partition.aligned_shard_range(model.head.outputs, *share)], layout.tp)
    for mixture in expert_layers(model) if spread[1] > 1 else ():
        mixture.spread_experts(*spread)
    model.slot_blocks = slot_blocks(whole, layout)
    model.keep_blocks(stages[layout.stage(rank)])
    return model


def slot_blocks(whole: LanguageModel, layout: Layout) -> int:
    """The blocks in a slot of recurrent state. Ranks that replicate KV heads have larger blocks for their share."""
    kv_heads = max((layer.head_config.kv for layer in attention_layers(whole)), default=layout.tp)
    page_sizes = {layer.state.page_bytes for layer in recurrent_layers(whole)}  # each needs a block of its own
    return max(len(page_sizes), math.ceil(whole.slot_blocks * min(kv_heads, layout.tp) / layout.tp))


def can_split_tokens(model: LanguageModel) -> bool:
    """Whether sequence parallelism can train the model. Routers and most mixers need every token."""
    plain = all(type(layer) in (Attention, PositionScaledAttention) for layer in attention_layers(model))
    return plain and not expert_layers(model) and not recurrent_layers(model)


def origin(tensor: Tensor) -> Tensor:
    """Returns the whole model's tensor that a shard's was copied from, or `tensor` itself if it is no copy."""
    return getattr(tensor, "moved_from", tensor)


def _moved(tensor: Tensor, place: torch.device) -> Tensor:
    if tensor.device == place:
        return tensor
    moved = tensor.detach().to(place)
    moved = nn.Parameter(moved, requires_grad=False) if isinstance(tensor, nn.Parameter) else moved
    moved.moved_from = tensor  # type: ignore[attr-defined]
    return moved


def _cost(layer: nn.Module) -> int:
    return sum(math.prod(part.shape) for weight in weights_of(layer) for part in weight.spec.parts)
