"""Gemma 4's tower: a norm before and after each layer, and linear layers that may clip their inputs and outputs."""

import torch
from msgspec import Struct, field
from torch import Tensor, nn
from torch.nn import functional

from ltserve.images.settings import convert
from ltserve.layers import Embedding, Linear, RMSNorm
from ltserve.layers.rope import rotary_frequencies
from ltserve.layers.weight import Weight, weights_of
from ltserve.models.config import Positive, Settings, Size
from ltserve.models.mapped import Piece, Rule, Split
from ltserve.models.vision import tower
from ltserve.models.vision.tower import AxialRope, PatchEmbedding, VisionTower
from ltserve.spec.images import TowerShape

_NAME = "tower.vision_tower"
_BOUNDS = "input_min", "input_max", "output_min", "output_max"
_RULES: list[Rule] = [
    Split("position_embedding_table$", {"columns.weight": Piece(expert=0), "rows.weight": Piece(expert=1)}),
    # A bound that does not clip is infinite, and a package holds only finite values.
    *(Split(f"{name}$", {name: Piece(convert=lambda bound: bound.nan_to_num(torch.nan).view(1))}) for name in _BOUNDS),
]


class Gemma4VisionConfig(Struct):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: tower.Depth = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: tower.ActivationName = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    rope_parameters: AxialRope = field(default_factory=AxialRope)
    pooling_kernel_size: Size = 3
    patch_size: Size = 16
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


class ClippedLinear(nn.Module):
    def __init__(self, name: str, inputs: int, outputs: int, config: Gemma4VisionConfig) -> None:
        super().__init__()
        self.linear = Linear(inputs, {f"{name}.linear": outputs})
        self.bounds = nn.ModuleList(Weight.vector({name: 1}, bound) for bound in _BOUNDS * config.use_clipped_linears)

    def forward(self, x: Tensor) -> Tensor:
        bounds = [weight.data for weight in weights_of(self.bounds)]
        out: Tensor = self.linear(x.clamp(*bounds[:2]) if bounds else x)
        return out.clamp(*bounds[2:]) if bounds else out


class BeforeAttention(nn.Module):
    def __init__(self, name: str, config: Gemma4VisionConfig) -> None:
        super().__init__()
        width, self._dim, self._eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        heads = {"q": config.num_attention_heads, "k": config.num_key_value_heads, "v": config.num_key_value_heads}
        self.norm = RMSNorm(f"{name}.input_layernorm", width, self._eps)
        self.projections = nn.ModuleList(
            ClippedLinear(f"{name}.self_attn.{part}_proj", width, count * self._dim, config)
            for part, count in heads.items()
        )
        self.head_norms = nn.ModuleList(RMSNorm(f"{name}.self_attn.{part}_norm", self._dim, self._eps) for part in "qk")

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)[0]
        *rotated, values = (projection(normed).view(-1, self._dim) for projection in self.projections)
        # Gemma rotates each half of a head on its own. Swapping the middle quarters pairs them up as our RoPE does.
        parts = [
            norm(each)[0].unflatten(1, (2, 2, -1)).transpose(1, 2)
            for norm, each in zip(self.head_norms, rotated, strict=True)
        ]
        parts.append(functional.rms_norm(values, [self._dim], eps=self._eps))
        return torch.cat([part.reshape(x.shape[0], -1) for part in parts], dim=1)


class AfterAttention(nn.Module):
    def __init__(self, name: str, config: Gemma4VisionConfig) -> None:
        super().__init__()
        width, inner, self._activation = config.hidden_size, config.intermediate_size, config.hidden_activation
        self.out = ClippedLinear(
            f"{name}.self_attn.o_proj", config.num_attention_heads * config.head_dim, width, config
        )
        self.gate, self.up = (ClippedLinear(f"{name}.mlp.{part}_proj", width, inner, config) for part in ("gate", "up"))
        self.down = ClippedLinear(f"{name}.mlp.down_proj", inner, width, config)
        self.after_attention, self.before_mlp, self.after_mlp = (
            RMSNorm(f"{name}.{place}_layernorm", width, config.rms_norm_eps)
            for place in ("post_attention", "pre_feedforward", "post_feedforward")
        )

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        x, stream = self.before_mlp(self.after_attention(self.out(attended))[0], x)
        out: Tensor = self.after_mlp(self.down(tower.ACTIVATIONS[self._activation](self.gate(x)) * self.up(x)))[0]
        return out.add(stream)


class Pooler(nn.Module):
    def __init__(self, config: Gemma4VisionConfig, text_width: int) -> None:
        super().__init__()
        self._width, self._eps, names = config.hidden_size, config.rms_norm_eps, ("std_bias", "std_scale")
        self.statistics = nn.ModuleList(
            Weight.vector({_NAME: self._width}, name) for name in names * config.standardize
        )
        self.projection = Linear(self._width, {"tower.embed_vision.embedding_projection": text_width})

    def forward(self, x: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, self._width)).mean(1) * self._width**0.5
        if statistics := [weight.data for weight in weights_of(self.statistics)]:
            x = (x - statistics[0]) * statistics[1]
        out: Tensor = self.projection(functional.rms_norm(x, [self._width], eps=self._eps))
        return out


def build(settings: Settings, token_side: int, text_width: int) -> VisionTower:
    config = convert(settings["vision_config"], Gemma4VisionConfig, "config.json")
    width, name, head_dim = config.hidden_size, f"{_NAME}.patch_embedder", tower.head_size(config.head_dim, 1, 4)
    frequencies = rotary_frequencies(head_dim // 2, config.rope_parameters.rope_theta or 100)
    shape = TowerShape(
        *(config.patch_size, config.pooling_kernel_size, width, config.num_attention_heads, config.num_key_value_heads),
        *(head_dim, text_width, "axes", config.position_embedding_size),
        frequencies=tower.axial_frequencies(frequencies, frequencies)[::-1],  # a patch's column comes first
        scale=1,
        bidirectional=settings["text_config"].get("use_bidirectional_attention") == "vision",
    )
    embed = PatchEmbedding(
        Linear(3 * config.patch_size**2, {f"{name}.input_proj": width}),
        [Embedding(f"{name}.{axis}", config.position_embedding_size, width) for axis in ("columns", "rows")],
        lambda pixels: 2 * (pixels.unflatten(1, (3, -1)).mT.flatten(1) - 0.5),
    )
    names = (f"{_NAME}.encoder.layers.{i}" for i in range(config.num_hidden_layers))
    blocks: list[tuple[nn.Module, nn.Module]] = [(BeforeAttention(n, config), AfterAttention(n, config)) for n in names]
    return VisionTower(shape, embed, blocks, [(config.num_hidden_layers, Pooler(config, text_width))], _RULES)
