import os
from collections.abc import Callable

from ltserve.models import bert, gemma3, gpt2, granite_moe, llama, mistral, mixtral, qwen2, qwen3, qwen3_moe
from ltserve.models.checkpoint import Checkpoint
from ltserve.models.language_model import LanguageModel
from ltserve.spec.errors import LtserveError

ARCHITECTURES: dict[str, tuple[str, Callable[[Checkpoint], LanguageModel]]] = {
    "llama": ("LlamaForCausalLM", llama.build),
    "qwen2": ("Qwen2ForCausalLM", qwen2.build),
    "qwen3": ("Qwen3ForCausalLM", qwen3.build),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen3_moe.build),
    "mistral": ("MistralForCausalLM", mistral.build),
    "mixtral": ("MixtralForCausalLM", mixtral.build),
    "granitemoe": ("GraniteMoeForCausalLM", granite_moe.build),
    "granitemoeshared": ("GraniteMoeSharedForCausalLM", granite_moe.build),
    "gemma3_text": ("Gemma3ForCausalLM", gemma3.build),
    "gpt2": ("GPT2LMHeadModel", gpt2.build),
    "bert": ("BertModel", bert.build),
    "roberta": ("RobertaModel", bert.build),
    "xlm-roberta": ("XLMRobertaModel", bert.build),
}


def from_pretrained(source: str | os.PathLike[str], *, revision: str | None = None) -> LanguageModel:
    """Builds the model that a hub id or a checkpoint folder holds."""
    checkpoint = Checkpoint(source, revision=revision)
    model_type, classes = checkpoint.config.get("model_type"), checkpoint.config.get("architectures")
    for known_type, (known_class, build) in ARCHITECTURES.items():
        if model_type == known_type and classes in (None, [known_class]):
            return build(checkpoint)
    named = ", ".join(map(str, classes)) if isinstance(classes, list) else "unnamed"
    raise LtserveError(
        f"the architecture {named} (model_type {model_type!r}) is not supported; "
        f"supported are {', '.join(name for name, _ in ARCHITECTURES.values())}, or your own in a model.py"
    )
