"""Qwen3: Llama with a norm on each query and key head."""

from ltserve.models import llama
from ltserve.models.checkpoint import Checkpoint
from ltserve.models.config import DecoderConfig
from ltserve.models.language_model import LanguageModel

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128}


def build(checkpoint: Checkpoint) -> LanguageModel:
    config = DecoderConfig.read(DEFAULTS | checkpoint.config)
    return llama.decoder(checkpoint, config, qk_norm_eps=config.rms_norm_eps)
