"""Mixtral: Mistral with experts."""

from ltserve.layers import Experts
from ltserve.models import llama, mistral
from ltserve.models.checkpoint import Checkpoint
from ltserve.models.config import ExpertCount
from ltserve.models.language_model import LanguageModel

DEFAULTS = mistral.DEFAULTS | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}


class MixtralConfig(mistral.MistralConfig, kw_only=True):
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2


def build(checkpoint: Checkpoint) -> LanguageModel:
    config = MixtralConfig.read(DEFAULTS | checkpoint.config | {"attention_bias": False})

    def experts(name: str) -> Experts:
        layer = Experts(
            f"{name}.block_sparse_moe",
            config.hidden_size,
            config.intermediate_size,
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            projections=("w1", "w3", "w2"),
        )
        layer.set_peft_name(f"{name}.mlp", "gate")
        return layer

    return llama.decoder(checkpoint, config, experts, window=config.sliding_window)
