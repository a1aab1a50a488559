"""The tower of Qwen3-VL and Qwen3.5. With DeepStack, some of its blocks also feed the text model's first blocks."""

import math
from typing import Literal

import torch
from msgspec import Struct, field
from torch import Tensor, nn

from ltserve.images.settings import convert
from ltserve.layers import Embedding, LayerNorm, Linear
from ltserve.layers.rope import rotary_frequencies
from ltserve.models.config import Count, Settings, Size
from ltserve.models.vision import tower
from ltserve.models.vision.tower import AfterAttention, AxialRope, Normed, PatchEmbedding, VisionTower
from ltserve.spec.images import TowerShape

_NAME, _EPS = "tower.visual", 1e-6


class QwenVisionConfig(Struct):
    depth: tower.Depth = 27
    hidden_size: Size = 1152
    hidden_act: tower.ActivationName = "gelu_pytorch_tanh"
    intermediate_size: Size = 4304
    num_heads: Size = 16
    in_channels: Literal[3] = 3
    patch_size: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)
    rope_parameters: AxialRope = field(default_factory=AxialRope)


def build(settings: Settings, token_side: int, text_width: int) -> VisionTower:
    config = convert(settings["vision_config"], QwenVisionConfig, "config.json")
    width, heads, frames, merge = (
        config.hidden_size,
        config.num_heads,
        config.temporal_patch_size,
        config.spatial_merge_size,
    )
    head_dim, merged = tower.head_size(width, heads, 4), width * merge**2

    def as_video(pixels: Tensor) -> Tensor:
        return torch.unflatten(pixels, 1, (3, 1, -1)).expand(-1, -1, frames, -1).flatten(1)

    def mlp(name: str, sizes: tuple[int, int, int], activation: tower.ActivationName) -> nn.Module:
        return tower.mlp((f"{name}.linear_fc1", f"{name}.linear_fc2"), sizes, activation)

    def block(name: str) -> tuple[nn.Module, nn.Module]:
        qkv = Linear(width, {f"{name}.attn.qkv": 3 * width}, bias=True)
        out = Linear(width, {f"{name}.attn.proj": width}, bias=True)
        rest = (
            LayerNorm(f"{name}.norm2", width, _EPS),
            mlp(f"{name}.mlp", (width, config.intermediate_size, width), config.hidden_act),
        )
        return Normed(LayerNorm(f"{name}.norm1", width, _EPS), qkv), AfterAttention(out, *rest)

    def merger(name: str, normed: int) -> nn.Module:
        return Normed(LayerNorm(f"{name}.norm", normed, _EPS), mlp(name, (merged, merged, text_width), "gelu"))

    deepstack = config.deepstack_visual_indexes if settings["model_type"].startswith("qwen3_vl") else ()
    levels = sorted((index + 1, i) for i, index in enumerate(deepstack) if index < config.depth)
    mergers = [(config.depth, merger(f"{_NAME}.merger", width))]
    mergers += ((depth, merger(f"{_NAME}.deepstack_merger_list.{i}", merged)) for depth, i in levels)
    frequencies = rotary_frequencies(head_dim // 2, config.rope_parameters.rope_theta or 10000)
    shape = TowerShape(
        *(config.patch_size, merge, width, heads, heads, head_dim, text_width * len(mergers)),
        positions="bilinear",
        side=math.isqrt(config.num_position_embeddings),
        frequencies=tower.axial_frequencies(frequencies, frequencies),
        multi_axis=True,
    )
    patches = Linear(3 * frames * config.patch_size**2, {f"{_NAME}.patch_embed.proj": width}, bias=True)
    embed = PatchEmbedding(
        patches, [Embedding(f"{_NAME}.pos_embed", config.num_position_embeddings, width)] * 4, as_video
    )
    blocks = [block(f"{_NAME}.blocks.{i}") for i in range(config.depth)]
    return VisionTower(shape, embed, blocks, mergers, [tower.flattened("patch_embed.proj")])
