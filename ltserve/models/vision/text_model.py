"""Prepares a text model to read the embeddings of a vision tower."""

import torch

from ltserve.models.config import Settings
from ltserve.models.language_model import LanguageModel, attention_layers, token_embedding
from ltserve.models.llama import LlamaBlock
from ltserve.spec.errors import LtserveError
from ltserve.spec.images import TowerShape


def accept_images(model: LanguageModel, tower: TowerShape) -> None:
    """Gives the text model the inputs for images, and sets how its layers treat their tokens."""
    config = model.checkpoint.config
    model.tower, text, is_gemma4 = tower, config["text_config"], config["model_type"] == "gemma4"
    if is_gemma4:  # its per-layer embeddings are those of the padding token
        model.image_filler = text.get("pad_token_id") or 0
    for level, block in zip(
        range(1, tower.embedding_width // token_embedding(model).width), model.blocks, strict=False
    ):
        assert isinstance(block, LlamaBlock)
        block.deepstack_level = level
    for layer in attention_layers(model):
        layer.sees_whole_images = tower.bidirectional and (bool(layer.head_config.window) or not is_gemma4)
        if tower.multi_axis and layer.frequencies is not None:
            layer.axis_frequencies = layer.frequencies * _axes_of_pairs(config, layer.frequencies.shape[-1])


def _axes_of_pairs(config: Settings, pairs: int) -> torch.Tensor:
    """For time, row and column, which pairs turn with it. They take turns, until the last two have had their share."""
    text = config["text_config"]
    usual = [11, 11, 10] if config["model_type"].startswith("qwen3_5") else [24, 20, 20]
    match (text.get("rope_scaling") or text.get("rope_parameters") or {}).get("mrope_section", usual):
        case [int(), int(rows), int(columns)]:
            axes = torch.zeros(pairs, dtype=torch.int64)
            axes[1 : 3 * rows : 3], axes[2 : 3 * columns : 3] = 1, 2
            return axes == torch.arange(3)[:, None]
        case other:
            raise LtserveError(f"config.json has the mrope_section {other!r:.60}; it needs three whole numbers")
