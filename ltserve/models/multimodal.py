"""The text models of multimodal checkpoints. `vision/` builds their vision towers, and audio towers are left out."""

from collections.abc import Callable

from ltserve.models import llama, ministral3, mistral, qwen3, qwen3_moe
from ltserve.models.checkpoint import Checkpoint, map_tensors
from ltserve.models.config import Settings
from ltserve.models.language_model import LanguageModel
from ltserve.models.mapped import Rename, Rule, Skip
from ltserve.package.sources import IDEFICS_TEXT_MODEL, TEXT_MODEL, TOWERS
from ltserve.spec.errors import LtserveError

Build = Callable[[Checkpoint, Settings], LanguageModel]

_RULES: list[Rule] = [
    Skip(f"^{TOWERS}", kept=True),
    Rename(r"^language_model\.lm_head\.", "lm_head."),
    Rename(r"^(model\.)?(language|text)_model\.(model\.)?", "model."),
]
_LLAMA = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN3_VL = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_QWEN3_VL_MOE = {
    **_QWEN3_VL,
    "num_key_value_heads": 16,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


def text_model(build: Build, prefix: str = TEXT_MODEL) -> Build:
    """Adapts a text family's `build` to a checkpoint that has such a model inside it, under `prefix`."""

    def build_inner(checkpoint: Checkpoint, settings: Settings) -> LanguageModel:
        if not isinstance(text_config := settings.get("text_config"), dict):
            raise LtserveError("config.json needs a text_config, which describes the model's text half")
        if (tied := settings.get("tie_word_embeddings")) is not None:  # either config can untie the head
            text_config = text_config | {"tie_word_embeddings": tied and text_config.get("tie_word_embeddings", True)}
        map_tensors(checkpoint, _RULES)
        model = build(checkpoint, text_config)
        model.set_peft_prefix("model.", prefix)
        return model

    return build_inner


def build_idefics3(checkpoint: Checkpoint, settings: Settings) -> LanguageModel:
    def build(checkpoint: Checkpoint, text: Settings) -> LanguageModel:
        if (model_type := text.get("model_type", "llama")) != "llama":
            raise LtserveError(f"config.json has a text model of model_type {model_type!r}, which is not supported")
        return llama.build(checkpoint, {**_LLAMA, **text})

    return text_model(build, IDEFICS_TEXT_MODEL)(checkpoint, {"tie_word_embeddings": False, **settings})


@text_model
def build_qwen3_vl(checkpoint: Checkpoint, settings: Settings) -> LanguageModel:
    return qwen3.build(checkpoint, {**_QWEN3_VL, **settings})


@text_model
def build_qwen3_vl_moe(checkpoint: Checkpoint, settings: Settings) -> LanguageModel:
    return qwen3_moe.build(checkpoint, {**_QWEN3_VL_MOE, **settings, "norm_topk_prob": True})


@text_model
def build_mistral3(checkpoint: Checkpoint, settings: Settings) -> LanguageModel:
    if (model_type := settings.get("model_type", "mistral")) not in ("mistral", "ministral", "ministral3"):
        raise LtserveError(f"config.json has a text model of model_type {model_type!r}, which is not supported")
    return (ministral3.build if model_type == "ministral3" else mistral.build)(checkpoint, settings)
