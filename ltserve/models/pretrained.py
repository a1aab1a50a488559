"""Builds the model that a checkpoint holds. As in transformers, its `model_type` decides which."""

import difflib
import os
import re

from ltserve.models import (
    bert,
    deepseek_v3,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    granite_hybrid,
    granite_moe,
    lfm2,
    llama,
    ministral3,
    mistral,
    mixtral,
    multimodal,
    nemotron_h,
    olmo,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from ltserve.models.checkpoint import Checkpoint
from ltserve.models.language_model import LanguageModel
from ltserve.spec.errors import LtserveError

ARCHITECTURES: dict[str, multimodal.Build] = {
    "bert": bert.build,
    "deepseek_v3": deepseek_v3.build,
    "gemma2": gemma2.build,
    "gemma3": multimodal.text_model(gemma3.build),
    "gemma3_text": gemma3.build,
    "gemma4": multimodal.text_model(gemma4.build),
    "gemma4_text": gemma4.build,
    "gemma4_unified": multimodal.text_model(gemma4.build_unified),
    "gemma4_unified_text": gemma4.build_unified,
    "glm4_moe": glm4_moe.build,
    "glm4_moe_lite": glm4_moe.build_lite,
    "gpt2": gpt2.build,
    "gpt_oss": gpt_oss.build,
    "granite": granite.build,
    "granitemoe": granite_moe.build,
    "granitemoehybrid": granite_hybrid.build,
    "granitemoeshared": granite_moe.build,
    "idefics3": multimodal.build_idefics3,
    "kimi_k2": deepseek_v3.build,
    "lfm2": lfm2.build,
    "lfm2_moe": lfm2.build_moe,
    "llama": llama.build,
    "ministral": mistral.build,
    "ministral3": ministral3.build,
    "mistral": mistral.build,
    "mistral3": multimodal.build_mistral3,
    "mixtral": mixtral.build,
    "nemotron_h": nemotron_h.build,
    "olmo2": olmo.build_2,
    "olmo3": olmo.build_3,
    "phi3": phi3.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_5": multimodal.text_model(qwen3_5.build),
    "qwen3_5_moe": multimodal.text_model(qwen3_5.build_moe),
    "qwen3_5_moe_text": qwen3_5.build_moe,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_moe": qwen3_moe.build,
    "qwen3_next": qwen3_5.build_next,
    "qwen3_vl": multimodal.build_qwen3_vl,
    "qwen3_vl_moe": multimodal.build_qwen3_vl_moe,
    "roberta": bert.build,
    "smollm3": smollm3.build,
    "smolvlm": multimodal.build_idefics3,
    "xlm-roberta": bert.build,
}
_OTHER_TASK = re.compile(r"For(\w+Classification|QuestionAnswering|MaskedLM|MultipleChoice|RewardModel)")


def from_pretrained(source: str | os.PathLike[str], *, revision: str | None = None) -> LanguageModel:
    """Builds the model that a hub id or a checkpoint folder holds. It reads only the config."""
    checkpoint = Checkpoint(source, revision=revision)
    model_type, classes = str(checkpoint.config.get("model_type")), checkpoint.config.get("architectures")
    named = ", ".join(map(str, classes)) if isinstance(classes, list) else "unnamed"
    if model_type not in ARCHITECTURES:
        (nearest,) = difflib.get_close_matches(model_type[:100], ARCHITECTURES, 1, 0)
        raise LtserveError(
            f"the architecture {named} (model_type {model_type!r}) is not supported; the nearest by name is {nearest}. "
            "docs/reference/models.md lists them all, and docs/guides/custom-models.md shows how to add one"
        )
    if ARCHITECTURES[model_type] is bert.build and named.endswith("ForSequenceClassification"):
        return bert.build_classifier(checkpoint, checkpoint.config)
    if _OTHER_TASK.search(named):
        raise LtserveError(f"the architecture {named} has a head for another task, which is not supported")
    return ARCHITECTURES[model_type](checkpoint, checkpoint.config)
