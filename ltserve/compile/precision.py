"""Chooses each matrix's format and the KV cache's type. A model's own code never sees either."""

from typing import Any

from msgspec.structs import replace
from torch import nn

from ltserve.compile import sixteen_bit
from ltserve.compile.progress import console
from ltserve.layers import Embedding, Linear
from ltserve.layers.weight import Weight, weights_of
from ltserve.models.checkpoint import PackageStore
from ltserve.models.language_model import LanguageModel
from ltserve.models.store import TensorStore
from ltserve.package.manifest import main_format, satisfies
from ltserve.profiling.shape import has_key_bias
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import SIXTEEN_BIT, BuildSpec
from ltserve.spec.target import Target

VOCABULARY_FORMAT = "int8"  # for a quantized model's embeddings and head; FP8 there doubles an FP8 model's divergence


def assign(
    model: LanguageModel,
    store: TensorStore,
    spec: BuildSpec,
    given: dict[str, str],
    target: Target,
    *,
    read_weights: bool = True,
) -> str:
    """Gives each matrix its format, and returns the KV cache's type.

    `given` has the formats of the matrices that come quantized. Without `read_weights`, the choice between bf16 and f16
    is predicted from the config, which is enough for a plan because both have the same size.
    """
    if given and (spec.calibrate or not satisfies(main_format(given.values()), spec.quant)):
        raise LtserveError(
            f"{store.name} is already quantized to {main_format(given.values())}, and quantizing it again would add "
            "a second error; leave out --quant and --calibrate, or start from 16-bit weights"
        )
    matrices = [weight for weight in weights_of(model) if weight.spec.layout == "packed"]
    quantized = given or _to_quantize(model, matrices, spec.quant)
    kv_dtype = spec.kv_dtype or store.kv_dtype
    target.check(set(quantized.values()), kv_dtype)
    names = [part.name for weight in matrices for part in weight.spec.parts if part.name not in quantized]
    rest = _from_values(store, names, spec.quant) if read_weights else _predicted(store, model.checkpoint.config, spec)
    for weight in matrices:
        weight.spec = replace(weight.spec, format=_one_format(weight, quantized, rest))
    if read_weights and kv_dtype == "fp8" and has_key_bias(weight.spec for weight in weights_of(model)):
        console.print(
            "Warning: this model's keys have a bias, which may make an FP8 KV cache ruin its answers; see --check"
        )
    model.set_kv_dtype(kv_dtype)
    return kv_dtype


def assign_tower(tower: nn.Module, store: TensorStore, quant: str | None, *, read_weights: bool) -> None:
    """Gives a vision tower's matrices their formats. Any quantized `quant` means int8 here: its matmuls are bound by
    arithmetic, so fewer bits would lose accuracy and gain no speed.
    """
    quantized = dict(store.formats()) if read_weights or isinstance(store, PackageStore) else {}
    if not quantized and quant not in (None, *SIXTEEN_BIT):
        layers = (layer for layer in tower.modules() if isinstance(layer, Linear) and layer.quantizable)
        quantized = {part.name: "int8" for layer in layers for part in layer.weight.spec.parts}
    matrices = [weight for weight in weights_of(tower) if weight.spec.layout == "packed"]
    names = [part.name for weight in matrices for part in weight.spec.parts if part.name not in quantized]
    rest = _from_values(store, names, quant) if read_weights else "bf16"
    for weight in matrices:
        weight.spec = replace(weight.spec, format=_one_format(weight, quantized, rest))


def _to_quantize(model: LanguageModel, matrices: list[Weight], quant: str | None) -> dict[str, str]:
    """Returns the format of each tensor that `--quant` quantizes. Routers and other small gates stay in 16 bits."""
    if quant is None or quant in SIXTEEN_BIT:
        return {}
    tables = [layer for layer in model.blocks.modules() if isinstance(layer, Embedding)]
    vocabulary = {weight.spec for layer in (model.embed, model.head, *tables) for weight in weights_of(layer)}
    kept = {layer.weight.spec for layer in model.modules() if isinstance(layer, Linear) and not layer.quantizable}
    return {
        part.name: VOCABULARY_FORMAT if weight.spec in vocabulary else quant
        for weight in matrices
        if weight.spec not in kept
        for part in weight.spec.parts
    }


def _from_values(store: TensorStore, names: list[str], quant: str | None) -> str:
    """Chooses the 16-bit format of the unquantized tensors `names`, by reading their values."""
    if quant == "f16" and (reason := sixteen_bit.f16_range_error(store, names)):
        raise LtserveError(f"--quant f16 cannot hold {store.name}: {reason}; use --quant bf16")
    if quant in SIXTEEN_BIT:
        return quant
    format, reason = sixteen_bit.choose(store, names)
    if reason:
        console.print(f"Note: using bf16 and not f16, because {reason}")
    return format


def _predicted(store: TensorStore, config: dict[str, Any], spec: BuildSpec) -> str:
    if spec.quant in SIXTEEN_BIT:
        return spec.quant
    if spec.merge:
        return "f16"
    if isinstance(store, PackageStore):
        return store.sixteen_bit_format
    return "f16" if (config.get("dtype") or config.get("torch_dtype")) in ("float16", "float32") else "bf16"


def _one_format(weight: Weight, given: dict[str, str], default: str) -> str:
    formats = {part.name: given.get(part.name, default) for part in weight.spec.parts}
    if len(set(formats.values())) > 1:
        example = {format: name for name, format in reversed(formats.items())}
        listed = ", ".join(f"{name} is {format}" for format, name in example.items())
        raise LtserveError(f"fused projections need the same format, and {listed}")
    return formats[weight.spec.parts[0].name]
