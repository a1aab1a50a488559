"""Mistral: Llama with a sliding window, and never a bias."""

from ltserve.models import llama
from ltserve.models.checkpoint import Checkpoint
from ltserve.models.config import DecoderConfig, Size
from ltserve.models.language_model import LanguageModel

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


class MistralConfig(DecoderConfig, kw_only=True):
    sliding_window: Size | None = None


def build(checkpoint: Checkpoint) -> LanguageModel:
    config = MistralConfig.read(DEFAULTS | checkpoint.config | {"attention_bias": False})
    # `read` has refused any layer_types but full attention, which then overrides the window.
    return llama.decoder(checkpoint, config, window=None if config.layer_types else config.sliding_window)
