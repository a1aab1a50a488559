"""The settings that Llama and its relatives share, read as transformers reads them."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

import msgspec
import torch
from torch import Tensor

from ltserve.layers import rotary_frequencies
from ltserve.spec.errors import LtserveError

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
ExpertCount = Annotated[int, msgspec.Meta(gt=0, le=1024)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

# Settings that change the maths, each with the values that we support.
_ALWAYS_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "auto_map": (),
    "per_layer_config": ({},),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_sliding_window": (False,),
    "is_causal": (True,),
}


def read_config(config: Mapping[str, Any], shape: type[T], supported: Mapping[str, tuple[Any, ...]]) -> T:
    for key, values in (_ALWAYS_SUPPORTED | dict(supported)).items():
        if config.get(key) is not None and config[key] not in values:
            raise LtserveError(f"config.json sets {key} to {config[key]!r}, which is not supported")
    try:
        return msgspec.convert(config, shape)
    except msgspec.ValidationError as error:
        raise LtserveError(f"config.json is invalid: {error}") from None


class RopeConfig(msgspec.Struct, forbid_unknown_fields=True):
    rope_type: str
    rope_theta: Positive
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Size | None = None


class DecoderConfig(msgspec.Struct, kw_only=True):
    """Defaults are Llama's; an architecture overrides those in which it differs."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Annotated[int, msgspec.Meta(gt=0, le=4096, multiple_of=2)] | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None  # before transformers 5
    rope_parameters: dict[str, Any] | None = None
    original_max_position_embeddings: Size | None = None
    layer_types: list[str] | None = None

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        settings = read_config(config, cls, _SUPPORTED)
        if other := set(settings.layer_types or ()) - {"full_attention"}:
            raise LtserveError(f"config.json has {min(other)!r} among its layer_types, which is not supported")
        return settings

    def frequencies(self) -> Tensor:
        rope = self._rope()
        base = rotary_frequencies(self.head_dim or self.hidden_size // self.num_attention_heads, rope.rope_theta)
        if rope.rope_type == "default":
            return base
        if rope.rope_type == "linear" and rope.factor:
            return base / rope.factor
        if rope.factor and rope.low_freq_factor and rope.high_freq_factor:
            # Llama 3 scales down wavelengths longer than the original context, keeps short ones, and blends between.
            context = self.original_max_position_embeddings or rope.original_max_position_embeddings
            turns = (context or self.max_position_embeddings) / (2 * math.pi / base)
            kept = torch.clamp((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor), 0, 1)
            return (1 - kept) * base / rope.factor + kept * base
        raise LtserveError(f"config.json lacks a factor that {rope.rope_type} rope scaling needs")

    def _rope(self) -> RopeConfig:
        given = {"rope_theta": self.rope_theta, **(self.rope_scaling or self.rope_parameters or {})}
        kind = given.setdefault("rope_type", given.pop("type", "default"))
        if kind not in ("default", "linear", "llama3"):
            raise LtserveError(f"config.json asks for {kind!r} rope scaling; supported are default, linear and llama3")
        if given.get("partial_rotary_factor") == 1:
            del given["partial_rotary_factor"]
        try:
            return msgspec.convert(given, RopeConfig)
        except msgspec.ValidationError as error:
            raise LtserveError(f"config.json has rope settings that are not supported: {error}") from None
