"""Llama 1 to 3 and SmolLM2, and the parts that its relatives are made of."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ltserve.layers import Attention, Batch, Embedding, GatedMLP, Linear, RMSNorm
from ltserve.models.checkpoint import Checkpoint
from ltserve.models.config import DecoderConfig
from ltserve.models.language_model import LanguageModel


class LlamaBlock(nn.Module):
    def __init__(self, name: str, config: DecoderConfig, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        self.attention_norm = RMSNorm(f"{name}.input_layernorm", width, eps)
        self.attention = attention
        self.mlp_norm = RMSNorm(f"{name}.post_attention_layernorm", width, eps)
        self.mlp = mlp

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(x, residual)
        x = self.attention(x, batch)
        x, stream = self.mlp_norm(x, stream)
        return self.mlp(x), stream


class ScaledOutput(nn.Module):
    """Multiplies a layer's output by a constant. If the layer returns a pair, only the first is scaled."""

    def __init__(self, layer: nn.Module, factor: float) -> None:
        super().__init__()
        self.layer, self._factor = layer, factor

    def forward(self, *inputs: Any) -> Any:
        out = self.layer(*inputs)
        return (out[0] * self._factor, out[1]) if isinstance(out, tuple) else out * self._factor


def attention(name: str, config: DecoderConfig, **options: Any) -> Attention:
    heads, bias = config.num_attention_heads, config.attention_bias
    usual: dict[str, Any] = {"qkv_bias": bias, "out_bias": bias, "kv_heads": config.num_key_value_heads or heads}
    usual["frequencies"] = config.frequencies()
    return Attention(f"{name}.self_attn", config.hidden_size, heads=heads, **usual | options)


def gated_mlp(name: str, config: DecoderConfig, **options: Any) -> GatedMLP:
    return GatedMLP(f"{name}.mlp", config.hidden_size, config.intermediate_size, **options)


def block_names(config: DecoderConfig) -> list[str]:
    return [f"model.layers.{i}" for i in range(config.num_hidden_layers)]


def from_blocks(checkpoint: Checkpoint, config: DecoderConfig, blocks: Iterable[nn.Module]) -> LanguageModel:
    width, vocab = config.hidden_size, config.vocab_size
    return LanguageModel(
        checkpoint,
        embed=Embedding("model.embed_tokens", vocab, width),
        blocks=blocks,
        norm=RMSNorm("model.norm", width, config.rms_norm_eps),
        head=Linear(width, {"model.embed_tokens" if config.tie_word_embeddings else "lm_head": vocab}),
        context_length=config.max_position_embeddings,
    )


def decoder(
    checkpoint: Checkpoint,
    config: DecoderConfig,
    mlp: Callable[[str], nn.Module] | None = None,
    **attention_options: Any,
) -> LanguageModel:
    """Builds a Llama-like model. `mlp` makes a block's MLP from the block's name."""
    attention_options["frequencies"] = config.frequencies()  # one tensor, shared by all layers

    def block(name: str) -> LlamaBlock:
        own = mlp(name) if mlp else gated_mlp(name, config)
        return LlamaBlock(name, config, attention(name, config, **attention_options), own)

    return from_blocks(checkpoint, config, map(block, block_names(config)))


def build(checkpoint: Checkpoint) -> LanguageModel:
    config = DecoderConfig.read(checkpoint.config)
    return decoder(checkpoint, config, lambda name: gated_mlp(name, config, bias=config.mlp_bias))
