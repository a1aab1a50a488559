"""Deciding each matrix's format and the KV cache's type. A model's own code never sees either."""

from msgspec.structs import replace

from ltserve.layers import Embedding
from ltserve.layers.weight import Weight, weights_of
from ltserve.models.checkpoint import Store
from ltserve.models.language_model import LanguageModel, attention_layers, expert_layers
from ltserve.package.manifest import main_format, satisfies
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec
from ltserve.spec.target import Target

VOCABULARY_FORMAT = "int8"
"""Of a quantized model's embeddings and head. FP8 there doubles the divergence of an FP8 model."""


def assign(model: LanguageModel, store: Store, spec: BuildSpec, given: dict[str, str], target: Target) -> str:
    """`given` has the formats of the matrices that come quantized. Returns the KV cache's type."""
    if given and (spec.calibrate or not satisfies(main_format(given.values()), spec.quant)):
        raise LtserveError(
            f"{store.name} is already quantized to {main_format(given.values())}, and quantizing it again would add "
            "a second error; leave out --quant and --calibrate, or start from 16-bit weights"
        )
    wanted = "bf16" if given else spec.quant or "bf16"
    tables = [layer for layer in model.blocks.modules() if isinstance(layer, Embedding)]
    vocabulary = {weight.spec for layer in (model.embed, model.head, *tables) for weight in weights_of(layer)}
    routers = {layer.router.weight.spec for layer in expert_layers(model)}
    for weight in weights_of(model):
        if weight.spec.layout == "packed":
            own = VOCABULARY_FORMAT if weight.spec in vocabulary and wanted != "bf16" else wanted
            own = "bf16" if weight.spec in routers else own
            weight.spec = replace(weight.spec, format=_one_format(weight, given, own))
    kv_dtype = spec.kv_dtype or store.kv_dtype
    target.check({weight.spec.format for weight in weights_of(model)}, kv_dtype)
    for layer in attention_layers(model):
        layer.kv_dtype = kv_dtype
    return kv_dtype


def _one_format(weight: Weight, given: dict[str, str], default: str) -> str:
    formats = {part.name: given.get(part.name, default) for part in weight.spec.parts}
    if len(set(formats.values())) > 1:
        listed = ", ".join(
            f"{name} is {format}" for format, name in {f: n for n, f in reversed(formats.items())}.items()
        )
        raise LtserveError(f"projections that are computed as one need one format, and {listed}")
    return formats[weight.spec.parts[0].name]
