"""Llama 1 to 3 and SmolLM2, and the parts that its relatives are made of."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ltserve.layers import Attention, Batch, Embedding, GatedMLP, Linear, RMSNorm
from ltserve.models.checkpoint import Checkpoint, map_tensors
from ltserve.models.config import DecoderConfig, Settings
from ltserve.models.language_model import LanguageModel
from ltserve.models.mapped import Rename, Split, split_experts

# Of two tied tensors, safetensors' own `save_model` keeps the head.
HEAD_AS_EMBEDDING = Rename(r"^lm_head\.", "model.embed_tokens.", if_absent=True)


class LlamaBlock(nn.Module):
    deepstack_level = 0  # if not 0, this level of the images' embeddings is added to the block's output

    def __init__(self, layer: int, config: DecoderConfig, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm = norm(layer, config, "input_layernorm")
        self.attention = attention
        self.mlp_norm = norm(layer, config, "post_attention_layernorm")
        self.mlp = mlp

    def forward(self, x: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(x, residual)
        x = self.attention(x, batch)
        x, stream = self.mlp_norm(x, stream)
        x = self.mlp(x)
        return batch.images.add(x, self.deepstack_level) if self.deepstack_level and batch.images else x, stream


class ScaledOutput(nn.Module):
    """Multiplies a layer's output by a constant. If the layer returns a pair, only the first is scaled."""

    def __init__(self, layer: nn.Module, factor: float) -> None:
        super().__init__()
        self.layer, self._factor = layer, factor

    def forward(self, *inputs: Any) -> Any:
        out = self.layer(*inputs)
        return (out[0] * self._factor, out[1]) if isinstance(out, tuple) else out * self._factor


def block_name(layer: int) -> str:
    return f"model.layers.{layer}"


def norm(layer: int, config: DecoderConfig, name: str) -> RMSNorm:
    return RMSNorm(f"{block_name(layer)}.{name}", config.hidden_size, config.rms_norm_eps)


def attention(layer: int, config: DecoderConfig, kind: type[Attention] = Attention, **options: Any) -> Attention:
    """Builds a block's attention as the config describes it. `options` add to that, or override it."""
    usual: dict[str, Any] = {
        "heads": config.num_attention_heads,
        "kv_heads": config.kv_heads(layer),
        "head_dim": config.head_size(layer),
        "frequencies": config.rope(layer),
        "window": config.window(layer),
        "qkv_bias": config.attention_bias,
        "out_bias": config.attention_bias,
    }
    return kind(f"{block_name(layer)}.self_attn", config.hidden_size, **usual | options)


def gated_mlp(layer: int, config: DecoderConfig, **options: Any) -> GatedMLP:
    return GatedMLP(f"{block_name(layer)}.mlp", config.hidden_size, config.intermediate_size, **options)


def fused_experts(
    experts: int,
    width: int,
    inner: int,
    parts: Iterable[str] = ("gate_proj", "up_proj", "down_proj"),
    transposed: bool | None = False,
) -> list[Split]:
    """The rules for experts that are stored stacked, as transformers 5 holds them, and not one by one."""
    *gate_up, down = (f"{part}.weight" for part in parts)
    return [
        split_experts(r"experts\.gate_up_proj$", gate_up, (experts, 2 * inner, width), transposed=transposed),
        split_experts(r"experts\.down_proj$", [down], (experts, width, inner), transposed=transposed),
    ]


def from_blocks(
    checkpoint: Checkpoint,
    config: DecoderConfig,
    block: Callable[[int], nn.Module],
    softcap: float | None = None,
    final_norm: str = "model.norm",
) -> LanguageModel:
    """Builds a model around the blocks that `block` makes from their indices. `softcap` bounds the logits."""
    width, vocab, tied = config.hidden_size, config.vocab_size, config.tie_word_embeddings
    if tied:
        map_tensors(checkpoint, [HEAD_AS_EMBEDDING], transformers_reads=True)
    return LanguageModel(
        checkpoint,
        embed=Embedding("model.embed_tokens", vocab, width),
        blocks=map(block, range(config.num_hidden_layers)),
        norm=RMSNorm(final_norm, width, config.rms_norm_eps),
        head=Linear(width, {"model.embed_tokens" if tied else "lm_head": vocab}, softcap=softcap),
        context_length=config.context_length,
    )


def decoder(
    checkpoint: Checkpoint, config: DecoderConfig, mlp: Callable[[int], nn.Module] | None = None, **options: Any
) -> LanguageModel:
    """Builds a Llama-like model. `mlp` makes a block's MLP from the block's index, and `options` are `attention`'s."""

    def block(layer: int) -> LlamaBlock:
        return LlamaBlock(
            layer, config, attention(layer, config, **options), mlp(layer) if mlp else gated_mlp(layer, config)
        )

    return from_blocks(checkpoint, config, block)


def build(checkpoint: Checkpoint, settings: Settings) -> LanguageModel:
    config = DecoderConfig.read(settings)
    return decoder(checkpoint, config, lambda layer: gated_mlp(layer, config, bias=config.mlp_bias))
