"""Builds a checkpoint's vision tower, and prepares its text model to read images."""

from collections.abc import Callable

import torch
from msgspec.structs import replace

from ltserve.images.processors import processor_for
from ltserve.layers import Embedding
from ltserve.models.checkpoint import FolderStore, PackageStore, store_of
from ltserve.models.config import Settings
from ltserve.models.language_model import LanguageModel, attention_layers
from ltserve.models.llama import LlamaBlock
from ltserve.models.mapped import MappedStore, Rename, Skip
from ltserve.models.store import TensorStore
from ltserve.models.vision import gemma4, pixtral, qwen, siglip
from ltserve.models.vision.tower import VisionTower
from ltserve.package.manifest import TOWER
from ltserve.package.sources import VISION_TOWERS
from ltserve.spec.errors import LtserveError
from ltserve.spec.images import TowerShape

_FAMILIES: dict[str, Callable[[Settings, int, int], VisionTower]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), siglip.build_idefics3),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), qwen.build),
    "gemma3": siglip.build_gemma3,
    "gemma4": gemma4.build,
    "mistral3": pixtral.build,
}


def build_tower(model: LanguageModel) -> tuple[VisionTower, TensorStore] | None:
    """Returns the tower and the store of its tensors, if the model's checkpoint has one that can be used."""
    store, config = store_of(model.checkpoint), model.checkpoint.config
    source = store.original if isinstance(store, MappedStore) else store
    has_tensors = isinstance(source, FolderStore) or (isinstance(source, PackageStore) and source.tower().names())
    if not has_tensors or not (processor := processor_for(store.files)):
        return None
    width = next(layer.width for layer in model.embed.modules() if isinstance(layer, Embedding))
    tower = _FAMILIES[config["model_type"]](config, processor.token_side, width)
    scale, shift = processor.settings.normalization()
    patches = processor.max_tile_tokens * tower.shape.merge**2
    tower.shape = replace(tower.shape, pixel_scale=scale, pixel_shift=shift, max_patches=patches)
    if isinstance(source, PackageStore):
        return tower, source.tower()
    mapped = MappedStore(source)
    mapped.rules += Skip(f"^(?!{VISION_TOWERS})"), Rename(r"^(model\.)?", TOWER), *tower.rules
    return tower, mapped


def accept_images(model: LanguageModel, tower: TowerShape) -> None:
    """Gives the text model the inputs for images, and sets how its layers treat their tokens."""
    config = model.checkpoint.config
    model.tower, text, is_gemma4 = tower, config["text_config"], config["model_type"] == "gemma4"
    if is_gemma4:  # its per-layer embeddings are those of the padding token
        model.image_filler = text.get("pad_token_id") or 0
    width = next(layer.width for layer in model.embed.modules() if isinstance(layer, Embedding))
    for level, block in zip(range(1, tower.embedding_width // width), model.blocks, strict=False):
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
