"""Pixtral's tower, with the projector of Mistral 3."""

from functools import partial
from typing import Literal

from msgspec import Struct, field
from torch import nn

from ltserve.images.settings import convert
from ltserve.layers import Linear, RMSNorm
from ltserve.layers.rope import rotary_frequencies
from ltserve.models.config import Positive, Settings, Size
from ltserve.models.vision import tower
from ltserve.models.vision.tower import AfterAttention, AxialRope, Function, Normed, PatchEmbedding, VisionTower
from ltserve.spec.images import TowerShape

_NAME, _PROJECTOR, _EPS = "tower.vision_tower", "tower.multi_modal_projector", 1e-5


class PixtralConfig(Struct):
    model_type: Literal["pixtral"] = "pixtral"
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: tower.Depth = 24
    num_attention_heads: Size = 16
    num_channels: Literal[3] = 3
    patch_size: Size = 16
    hidden_act: tower.ActivationName = "gelu"
    rope_theta: Positive = 10000
    rope_parameters: AxialRope = field(default_factory=AxialRope)


class _TextConfig(Struct):
    model_type: str = "mistral"
    rms_norm_eps: Positive | None = None


class ProjectorConfig(Struct):
    text_config: _TextConfig
    projector_hidden_act: tower.ActivationName = "gelu"
    vision_feature_layer: Literal[-1] = -1
    multimodal_projector_bias: bool = False


def build(settings: Settings, token_side: int, text_width: int) -> VisionTower:
    config, outer = (
        convert(settings["vision_config"], PixtralConfig, "config.json"),
        convert(settings, ProjectorConfig, "config.json"),
    )
    width, heads, inner = config.hidden_size, config.num_attention_heads, config.intermediate_size
    head_dim, merge = tower.head_size(width, heads, 4), token_side // config.patch_size

    def block(name: str) -> tuple[nn.Module, nn.Module]:
        qkv = Linear(width, {f"{name}.attention.{part}_proj": width for part in "qkv"})
        mlp = nn.Sequential(
            Linear(width, {f"{name}.feed_forward.{part}_proj": inner for part in ("gate", "up")}),
            Function(partial(tower.gate, activation=config.hidden_act)),
            Linear(inner, {f"{name}.feed_forward.down_proj": width}),
        )
        out, norm = Linear(width, {f"{name}.attention.o_proj": width}), RMSNorm(f"{name}.ffn_norm", width, _EPS)
        return Normed(RMSNorm(f"{name}.attention_norm", width, _EPS), qkv), AfterAttention(out, norm, mlp)

    names, sizes = (f"{_PROJECTOR}.linear_1", f"{_PROJECTOR}.linear_2"), (width, text_width, text_width)
    projector = nn.Sequential(
        Function(lambda x: x.unflatten(1, (-1, width)).mT.flatten(1)),  # the merging layer takes them by channel
        Linear(width * merge**2, {f"{_PROJECTOR}.patch_merger.merging_layer": width}),
        tower.mlp(names, sizes, outer.projector_hidden_act, outer.multimodal_projector_bias),
    )
    eps = outer.text_config.rms_norm_eps or (1e-5 if outer.text_config.model_type == "ministral3" else 1e-6)
    frequencies = rotary_frequencies(head_dim, config.rope_parameters.rope_theta or config.rope_theta)
    shape = TowerShape(
        *(config.patch_size, merge, width, heads, heads, head_dim, text_width),
        frequencies=tower.axial_frequencies(frequencies[::2], frequencies[1::2]),
    )
    patches = Linear(3 * config.patch_size**2, {f"{_NAME}.patch_conv": width})
    return VisionTower(
        shape,
        PatchEmbedding(patches, norm=RMSNorm(f"{_NAME}.ln_pre", width, _EPS)),
        [block(f"{_NAME}.transformer.layers.{i}") for i in range(config.num_hidden_layers)],
        [(config.num_hidden_layers, Normed(RMSNorm(f"{_PROJECTOR}.norm", width, eps), projector))],
        [tower.flattened("patch_conv")],
    )
