"""SigLIP's tower, with the projectors of Idefics3 and SmolVLM, and of Gemma 3."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from torch import nn

from ltserve.images.settings import convert
from ltserve.layers import Embedding, LayerNorm, Linear, RMSNorm
from ltserve.models.config import Positive, Settings, Size
from ltserve.models.mapped import Piece, Rename, Skip, Split
from ltserve.models.vision import tower
from ltserve.models.vision.tower import AfterAttention, Function, Normed, PatchEmbedding, VisionTower
from ltserve.spec.errors import LtserveError
from ltserve.spec.images import TowerShape

_IDEFICS3 = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


class SiglipConfig(Struct):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: tower.Depth = 12
    num_attention_heads: Size = 12
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 16
    hidden_act: tower.ActivationName = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6


def _tower(name: str, config: SiglipConfig, merge: int, text_width: int, projector: nn.Module) -> VisionTower:
    width, heads, side = config.hidden_size, config.num_attention_heads, config.image_size // config.patch_size

    def norm(name: str) -> LayerNorm:
        return LayerNorm(name, width, config.layer_norm_eps)

    def block(name: str) -> tuple[nn.Module, nn.Module]:
        qkv = Linear(width, {f"{name}.self_attn.{part}_proj": width for part in "qkv"}, bias=True)
        out = Linear(width, {f"{name}.self_attn.out_proj": width}, bias=True)
        mlp = tower.mlp(
            (f"{name}.mlp.fc1", f"{name}.mlp.fc2"), (width, config.intermediate_size, width), config.hidden_act
        )
        return Normed(norm(f"{name}.layer_norm1"), qkv), AfterAttention(out, norm(f"{name}.layer_norm2"), mlp)

    patches = Linear(3 * config.patch_size**2, {f"{name}.embeddings.patch_embedding": width}, bias=True)
    head_dim = tower.head_size(width, heads)
    return VisionTower(
        TowerShape(config.patch_size, merge, width, heads, heads, head_dim, text_width, "grid", side),
        PatchEmbedding(patches, [Embedding(f"{name}.embeddings.position_embedding", side**2, width)]),
        [block(f"{name}.encoder.layers.{i}") for i in range(config.num_hidden_layers)],
        [(config.num_hidden_layers, Normed(norm(f"{name}.post_layernorm"), projector))],
        [tower.flattened("patch_embedding")],
    )


def build_idefics3(settings: Settings, token_side: int, text_width: int) -> VisionTower:
    config = convert(_IDEFICS3 | settings["vision_config"], SiglipConfig, "config.json")
    merge = token_side // config.patch_size
    projector = Linear(config.hidden_size * merge**2, {"tower.connector.modality_projection.proj": text_width})
    built = _tower("tower.vision_model", config, merge, text_width, projector)
    built.shape = replace(built.shape, positions="buckets")
    return built


def build_gemma3(settings: Settings, token_side: int, text_width: int) -> VisionTower:
    config = convert(settings["vision_config"], SiglipConfig, "config.json")
    width, merge, name = config.hidden_size, token_side // config.patch_size, "tower.multi_modal_projector"
    if not merge or config.image_size != token_side * settings.get("mm_tokens_per_image", 256) ** 0.5:
        raise LtserveError("the image processor's size does not suit the tower's image_size and mm_tokens_per_image")
    projection = Linear(width, {f"{name}.projection": text_width})
    projector = nn.Sequential(
        Function(lambda x: x.unflatten(1, (-1, width)).mean(1)),
        Normed(RMSNorm(f"{name}.mm_soft_emb_norm", width, config.layer_norm_eps), projection),
    )
    built = _tower("tower.vision_tower", config, merge, text_width, projector)
    built.shape = replace(built.shape, bidirectional=True)
    built.rules = [
        Rename(r"vision_tower\.vision_model\.", "vision_tower."),
        Skip(r"vision_tower\.head\."),  # SigLIP's pooling, which Gemma does not use
        *built.rules,
        Split("mm_input_projection_weight$", {"projection.weight": Piece(transposed=True)}),
        Split(r"mm_soft_emb_norm\.weight$", {"mm_soft_emb_norm.weight": Piece(offset=1)}),
    ]
    return built
