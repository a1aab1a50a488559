"""Gemma 3's text model: a norm before and after each layer, GeGLU, and both sliding-window and full attention."""

from typing import Any, Literal

from msgspec.structs import replace
from torch import Tensor

from ltserve.layers import Batch, RMSNorm
from ltserve.models import llama
from ltserve.models.checkpoint import Checkpoint, convert_tensors
from ltserve.models.config import DecoderConfig, Positive, Size, read_config
from ltserve.models.language_model import LanguageModel
from ltserve.spec.errors import LtserveError

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
}
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "use_bidirectional_attention": (False,),
    "is_causal": (True,),
}
Kind = Literal["full_attention", "sliding_attention"]


class Gemma3Config(DecoderConfig, kw_only=True):
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size = 4096
    sliding_window_pattern: Size = 6
    rope_local_base_freq: Positive = 10000.0
    rope_parameters: dict[Kind, dict[str, Any] | None] | None = None  # type: ignore[assignment]
    layer_types: list[Kind] | None = None  # type: ignore[assignment]

    def kinds(self) -> list[Kind]:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            found = len(self.layer_types)
            raise LtserveError(f"config.json has {found} layer_types for {self.num_hidden_layers} layers")
        numbers = range(1, self.num_hidden_layers + 1)
        return self.layer_types or [
            "sliding_attention" if number % self.sliding_window_pattern else "full_attention" for number in numbers
        ]

    def of_kind(self, kind: Kind) -> DecoderConfig:
        """Returns the config with that kind's RoPE. The older `rope_scaling` applies only to full attention."""
        rope: Any = (self.rope_parameters or {}).get(kind) or {}
        if kind == "full_attention":
            return replace(self, rope_scaling=rope | (self.rope_scaling or {}), rope_parameters=None)
        return replace(self, rope_scaling=rope, rope_parameters=None, rope_theta=self.rope_local_base_freq)


class Gemma3Block(llama.LlamaBlock):
    def __init__(self, name: str, config: Gemma3Config, kind: Kind) -> None:
        width, eps, scale = config.hidden_size, config.rms_norm_eps, config.query_pre_attn_scalar**-0.5
        window = config.sliding_window if kind == "sliding_attention" else None
        attention = llama.attention(name, config.of_kind(kind), qk_norm_eps=eps, window=window, scale=scale)
        super().__init__(name, config, attention, llama.gated_mlp(name, config, gate="gelu"))
        self.after_attention = RMSNorm(f"{name}.post_attention_layernorm", width, eps)
        self.mlp_norm = RMSNorm(f"{name}.pre_feedforward_layernorm", width, eps)
        self.after_mlp = RMSNorm(f"{name}.post_feedforward_layernorm", width, eps)

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(x, residual)
        x, _ = self.after_attention(self.attention(x, batch))
        x, stream = self.mlp_norm(x, stream)
        x, _ = self.after_mlp(self.mlp(x))
        return x, stream


def build(checkpoint: Checkpoint) -> LanguageModel:
    config = read_config(DEFAULTS | checkpoint.config, Gemma3Config, _SUPPORTED)
    convert_tensors(checkpoint, _add_one_to_norms)
    blocks = (
        Gemma3Block(name, config, kind) for name, kind in zip(llama.block_names(config), config.kinds(), strict=True)
    )
    model = llama.from_blocks(checkpoint, config, blocks)
    model.embed = llama.ScaledOutput(model.embed, config.hidden_size**0.5)
    return model


def _add_one_to_norms(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Gemma's RMSNorm multiplies by 1 + weight, and ours by the weight alone."""
    return {name: 1 + tensor.float() if name.endswith("norm.weight") else tensor}
