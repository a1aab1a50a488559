"""The tensors in an adapter's file, under the names that PEFT gives them today."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors

from ltserve.package.sources import ADAPTER, ADAPTER_WEIGHTS, TEXT_MODEL, TEXT_MODELS, TOWERS, VISION_TOWERS
from ltserve.spec.errors import LtserveError, format_names

PEFT_PREFIX = "base_model.model."
_BACKBONE = "backbone."  # what Nemotron's own code calls the module that transformers calls `model`


@dataclass(frozen=True)
class Factors:
    """One projection's LoRA matrices, which add `scale * b @ a` to it. For experts, both have a leading expert axis."""

    a: np.ndarray  # [rank, inputs], float32
    b: np.ndarray  # [outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return int(self.a.shape[-2])


class AdapterTensors:
    """Hands out each tensor once, so that those left at the end are the ones that would be ignored.

    Names are given without PEFT's prefix.
    """

    def __init__(self, weights: bytes, projections: Collection[str]) -> None:
        tensors = _deserialize(weights)
        if any(name.startswith(TEXT_MODELS) for name in projections):
            tensors = _of_text_model(tensors)
        elif not any(name.startswith(_BACKBONE) for name in projections):
            old, new = PEFT_PREFIX + _BACKBONE, f"{PEFT_PREFIX}model."
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        # Some releases of PEFT end the name of DoRA's magnitude with `.weight`.
        tensors = {name.replace("magnitude_vector.weight", "magnitude_vector"): each for name, each in tensors.items()}
        self._left = _without_shared_kv(tensors, set(projections))

    def __contains__(self, name: str) -> bool:
        return PEFT_PREFIX + name in self._left

    def names(self) -> list[str]:
        return [name.removeprefix(PEFT_PREFIX) for name in self._left if name.startswith(PEFT_PREFIX)]

    def shape(self, name: str) -> list[int]:
        return list(self._left[PEFT_PREFIX + name]["shape"])

    def take(self, name: str, *shape: int) -> np.ndarray:
        """Returns the tensor in float32."""
        if name not in self:
            raise _lacks([PEFT_PREFIX + name])
        return _floats(PEFT_PREFIX + name, self._left.pop(PEFT_PREFIX + name), list(shape))

    def discard(self, name: str) -> None:
        self._left.pop(PEFT_PREFIX + name, None)

    def check_left(self, expected: Iterable[str]) -> None:
        """Raises unless the tensors not yet taken are exactly those `expected`."""
        needed = {PEFT_PREFIX + name for name in expected}
        if unused := self._left.keys() - needed:
            raise LtserveError(
                f"the adapter has tensors that would be ignored: {format_names(unused)}; "
                f"they are not those of a module of this model that {ADAPTER} names"
            )
        if missing := needed - self._left.keys():
            raise _lacks(missing)


def module_names(stacked: dict[str, bool]) -> list[str]:
    """Returns where PEFT keeps each one's factors. It wraps a module once for each parameter, the first innermost."""
    names, wrapped = [], Counter[str]()
    for name in reversed(stacked):
        if stacked[name] or name.endswith(".weight"):
            module = name.rpartition(".")[0]
            name = module + ".base_layer" * wrapped[module]
            wrapped[module] += 1
        names.append(name)
    return names[::-1]


def vision_tensors(weights: bytes) -> dict[str, np.ndarray]:
    """The tensors with which an adapter changes a vision tower or its projector. A B of zeros changes nothing."""
    named = ((name.removeprefix(PEFT_PREFIX), tensor) for name, tensor in _deserialize(weights).items())
    found = {name: _floats(name, each, each["shape"]) for name, each in named if re.match(VISION_TOWERS, name)}
    idle = (name.removesuffix("B.weight") for name in found if name.endswith("lora_B.weight") and not found[name].any())
    unused = {f"{start}{factor}.weight" for start in idle for factor in "AB"}
    return {name: values for name, values in found.items() if name not in unused}


def _deserialize(weights: bytes) -> dict[str, Any]:
    try:
        return dict(safetensors.deserialize(weights))
    except safetensors.SafetensorError as error:
        raise LtserveError(f"{ADAPTER_WEIGHTS} is damaged: {error}") from None


def _of_text_model(tensors: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the factors of a multimodal model's towers, and updates the names of transformers before 4.52."""
    old = f"{PEFT_PREFIX}language_model."
    return {
        name.replace(f"{old}model.", PEFT_PREFIX + TEXT_MODEL).replace(
            f"{old}lm_head.", f"{PEFT_PREFIX}lm_head."
        ): tensor
        for name, tensor in tensors.items()
        if not re.match(TOWERS, name.removeprefix(PEFT_PREFIX))
    }


def _without_shared_kv(tensors: dict[str, Any], projections: set[str]) -> dict[str, Any]:
    """Leaves out the key and value factors of layers that share another's, which early Gemma 4 code adapted in vain."""
    if not any(name.endswith(".k_proj") for name in projections):
        return tensors
    layers = {name.removesuffix("q_proj") for name in projections if name.endswith(".q_proj")}
    sharing = (layer for layer in layers if f"{layer}k_proj" not in projections)
    unused = tuple(f"{PEFT_PREFIX}{layer}{role}_proj." for layer in sharing for role in "kv")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(unused)}


def _lacks(names: Collection[str]) -> LtserveError:
    return LtserveError(f"the adapter lacks tensors that its {ADAPTER} calls for: {format_names(names)}")


def _floats(name: str, tensor: dict[str, Any], shape: list[int]) -> np.ndarray:
    if tensor["shape"] != shape:
        raise LtserveError(f"the tensor {name} has shape {tensor['shape']}, and the model and config call for {shape}")
    values: np.ndarray
    match tensor["dtype"]:
        case "F32":
            values = np.frombuffer(tensor["data"], "<f4")
        case "F16":
            values = np.frombuffer(tensor["data"], "<f2").astype(np.float32)
        case "BF16":  # which numpy lacks
            values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        case other:
            raise LtserveError(f"the tensor {name} is {other}; supported are F32, F16 and BF16")
    if not np.isfinite(values).all():
        raise LtserveError(f"the tensor {name} holds NaN or infinite values")
    return values.reshape(shape)
