"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from ltserve.models import llama
from ltserve.models.checkpoint import Checkpoint
from ltserve.models.config import DecoderConfig
from ltserve.models.language_model import LanguageModel

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32}


def build(checkpoint: Checkpoint) -> LanguageModel:
    return llama.decoder(checkpoint, DecoderConfig.read(DEFAULTS | checkpoint.config), qkv_bias=True, out_bias=False)
