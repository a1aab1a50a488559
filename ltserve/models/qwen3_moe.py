"""Qwen3-MoE: Qwen3 with experts, in every block or in some."""

from torch import nn

from ltserve.layers import Experts
from ltserve.models import llama
from ltserve.models.checkpoint import Checkpoint
from ltserve.models.config import DecoderConfig, ExpertCount, Size
from ltserve.models.language_model import LanguageModel

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4}


class Qwen3MoeConfig(DecoderConfig, kw_only=True):
    moe_intermediate_size: Size = 768
    num_experts: ExpertCount = 128
    num_local_experts: ExpertCount | None = None  # the same, as transformers 5 may save it
    num_experts_per_tok: ExpertCount = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None


def build(checkpoint: Checkpoint) -> LanguageModel:
    config = Qwen3MoeConfig.read(DEFAULTS | checkpoint.config)

    def mlp(name: str) -> nn.Module:
        number = int(name.rpartition(".")[2])
        if number in (config.mlp_only_layers or ()) or (number + 1) % config.decoder_sparse_step:
            return llama.gated_mlp(name, config)
        return Experts(
            f"{name}.mlp",
            config.hidden_size,
            config.moe_intermediate_size,
            experts=config.num_local_experts or config.num_experts,
            top_k=config.num_experts_per_tok,
            normalize=config.norm_topk_prob,
        )

    return llama.decoder(checkpoint, config, mlp, qk_norm_eps=config.rms_norm_eps)
