"""Llama 1 to 3 and SmolLM2. The Qwen models differ only in their attention's options."""

from torch import Tensor, nn

from ltserve.layers import Attention, Batch, Embedding, GatedMLP, Linear, RMSNorm
from ltserve.models.checkpoint import Checkpoint
from ltserve.models.config import DecoderConfig
from ltserve.models.language_model import LanguageModel


class Block(nn.Module):
    def __init__(self, name: str, config: DecoderConfig, attention: Attention, mlp_bias: bool) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        self.attention_norm = RMSNorm(f"{name}.input_layernorm", width, eps)
        self.attention = attention
        self.mlp_norm = RMSNorm(f"{name}.post_attention_layernorm", width, eps)
        self.mlp = GatedMLP(f"{name}.mlp", width, config.intermediate_size, bias=mlp_bias)

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(x, residual)
        x = self.attention(x, batch)
        x, stream = self.mlp_norm(x, stream)
        return self.mlp(x), stream


def decoder(
    checkpoint: Checkpoint,
    config: DecoderConfig,
    *,
    qkv_bias: bool,
    out_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
) -> LanguageModel:
    width, vocab, frequencies = config.hidden_size, config.vocab_size, config.frequencies()

    def block(name: str) -> Block:
        attention = Attention(
            f"{name}.self_attn",
            width,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads or config.num_attention_heads,
            frequencies=frequencies,
            qkv_bias=qkv_bias,
            out_bias=out_bias,
            qk_norm_eps=config.rms_norm_eps if qk_norm else None,
        )
        return Block(name, config, attention, mlp_bias)

    return LanguageModel(
        checkpoint,
        embed=Embedding("model.embed_tokens", vocab, width),
        blocks=[block(f"model.layers.{i}") for i in range(config.num_hidden_layers)],
        norm=RMSNorm("model.norm", width, config.rms_norm_eps),
        head=Linear(width, {"model.embed_tokens" if config.tie_word_embeddings else "lm_head": vocab}),
        context_length=config.max_position_embeddings,
    )


def build(checkpoint: Checkpoint) -> LanguageModel:
    config = DecoderConfig.read(checkpoint.config)
    bias = config.attention_bias
    return decoder(checkpoint, config, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)
