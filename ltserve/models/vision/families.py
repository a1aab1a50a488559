"""Builds a checkpoint's vision tower."""

from collections.abc import Callable

from msgspec.structs import replace

from ltserve.images.processors import processor_for
from ltserve.models.checkpoint import FolderStore, PackageStore, store_of
from ltserve.models.config import Settings
from ltserve.models.language_model import LanguageModel, token_embedding
from ltserve.models.mapped import MappedStore, Rename, Skip
from ltserve.models.store import TensorStore
from ltserve.models.vision import gemma4, pixtral, qwen, siglip
from ltserve.models.vision.tower import VisionTower
from ltserve.package.manifest import TOWER
from ltserve.package.sources import VISION_TOWERS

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
    tower = _FAMILIES[config["model_type"]](config, processor.token_side, token_embedding(model).width)
    scale, shift = processor.settings.normalization()
    patches = processor.max_tile_tokens * tower.shape.merge**2
    tower.shape = replace(tower.shape, pixel_scale=scale, pixel_shift=shift, max_patches=patches)
    if isinstance(source, PackageStore):
        return tower, source.tower()
    mapped = MappedStore(source)
    mapped.rules += Skip(f"^(?!{VISION_TOWERS})"), Rename(r"^(model\.)?", TOWER), *tower.rules
    return tower, mapped
