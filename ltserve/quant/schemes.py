"""How other tools' quantized checkpoints map onto our formats. Codes and scales are taken as they are.

Their settings for activations and the KV cache describe how a GPU would round those. We round them our own way, from
the values at hand, so the static scales that such a setting declares are not needed.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from ltserve.quant.formats import CODES, E4M3, FACTOR, SCALES
from ltserve.spec.errors import LtserveError


@dataclass(frozen=True)
class Scheme:
    """How a tool stores one quantized linear layer: the format, and the suffixes of its tensors' names."""

    format: str
    codes: str = "weight"
    scales: str = "weight_scale"
    per_tensor: bool = False  # one scale, which every row shares
    factor: str | None = None
    factor_divides: bool = False
    unneeded: tuple[str, ...] = ()

    @property
    def needed(self) -> list[str]:
        return [self.codes, self.scales, *([self.factor] if self.factor else [])]

    def convert(self, module: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        codes, scales = read(f"{module}.{self.codes}"), read(f"{module}.{self.scales}")
        if codes.ndim != 2:
            raise LtserveError(f"the tensor {module}.{self.codes} must be a matrix, and has shape {list(codes.shape)}")
        if self.format == "mxfp4" and scales.dtype == torch.float8_e8m0fnu:
            scales = scales.view(torch.uint8)
        elif self.format.startswith("fp8") and scales.is_floating_point():
            scales = scales.float()
            if self.per_tensor:
                scales = _single(f"{module}.{self.scales}", scales).repeat(len(codes), 1)
            elif self.format == "fp8" and scales.ndim == 1:
                scales = scales[:, None]
        elif self.format == "nvfp4" and scales.dtype == torch.uint8:  # as ModelOpt may write them
            scales = scales.view(E4M3)
        if not self.factor:
            return {CODES: codes, SCALES: scales}
        factor = _single(f"{module}.{self.factor}", read(f"{module}.{self.factor}"))
        if not 0 < factor < torch.inf:
            raise LtserveError(f"the tensor {module}.{self.factor} is {float(factor)}; it must be positive and finite")
        return {CODES: codes, SCALES: scales, FACTOR: 1 / factor if self.factor_divides else factor}


@dataclass(frozen=True)
class QuantizationConfig:
    """A checkpoint's `quantization_config`."""

    rules: dict[str, list[Scheme]]  # by target; several where tools write one config and name their tensors differently
    scales_kv: bool = False

    def schemes(self, module: str) -> list[Scheme]:
        # As compressed-tensors ranks them: names, then patterns, then classes.
        ranked = sorted(self.rules, key=lambda target: (target in _CLASSES, target.startswith("re:"), target))
        return next((self.rules[target] for target in ranked if _matches(target, module)), [])


def read_recipe(config: Mapping[str, Any] | None, modelopt_file: Mapping[str, Any] | None) -> QuantizationConfig | None:
    """Parses `quantization_config` and ModelOpt's `hf_quant_config.json`, which is all that older exports have."""
    if config is None and modelopt_file is None:
        return None
    try:
        method = msgspec.convert(config, dict[str, Any]).get("quant_method") if config is not None else "modelopt"
        if method == "modelopt":
            given = {**(config or {}), **msgspec.convert(modelopt_file or {}, _ModelOptFile).quantization}
            return msgspec.convert(given, _ModelOpt).recipe()
        if method == "fp8":
            return msgspec.convert(config, _Fp8).recipe()
        if method == "compressed-tensors":
            return msgspec.convert(config, _CompressedTensors).recipe()
    except msgspec.ValidationError as error:
        raise LtserveError(f"the checkpoint's quantization_config is invalid: {error}") from None
    raise _unsupported(f"quant_method {method!r}")


class _Fp8(msgspec.Struct):
    fmt: str = "e4m3"
    activation_scheme: str = "dynamic"
    weight_block_size: list[int] | msgspec.UnsetType | None = msgspec.UNSET
    kv_cache_scheme: Any = None
    transform_config: Any = None

    def recipe(self) -> QuantizationConfig:
        if self.fmt != "e4m3":
            raise _unsupported(f"fmt {self.fmt!r}")
        if self.transform_config:
            raise _unsupported("a transform_config")
        static = ("input_scale", "activation_scale") if self.activation_scheme == "static" else ()
        block = Scheme("fp8-block", scales="weight_scale_inv", unneeded=static)
        autofp8 = Scheme("fp8", per_tensor=True, unneeded=static)
        match self.weight_block_size:
            case [128, 128]:
                schemes = [block]
            case None:
                schemes = [replace(autofp8, scales="weight_scale_inv"), autofp8]
            case msgspec.UNSET:  # transformers then means blocks, and AutoFP8 one scale per tensor
                schemes = [block, autofp8]
            case other:
                raise _unsupported(f"weight_block_size {other}")
        return QuantizationConfig({"Linear": schemes}, bool(self.kv_cache_scheme))


class _ModelOptFile(msgspec.Struct):
    quantization: dict[str, Any] = {}


class _ModelOpt(msgspec.Struct):
    quant_algo: str
    group_size: int | None = None  # where hf_quant_config.json has it
    config_groups: dict[str, "_Group"] = {}  # where config.json has it
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Any = None

    def recipe(self) -> QuantizationConfig:
        if self.quant_algo == "FP8":
            scheme = Scheme("fp8", per_tensor=True, unneeded=("input_scale",))
        elif self.quant_algo in ("NVFP4", "W4A16_NVFP4"):
            sizes = [group.weights.group_size for group in self.config_groups.values() if group.weights]
            if others := [size for size in (self.group_size, *sizes) if size not in (None, 16)]:
                raise _unsupported(f"group_size {others[0]}")
            scheme = Scheme("nvfp4", factor="weight_scale_2", unneeded=("input_scale",))
        else:
            raise _unsupported(f"quant_algo {self.quant_algo!r}")
        return QuantizationConfig({"Linear": [scheme]}, bool(self.kv_cache_quant_algo or self.kv_cache_scheme))


class _Rounding(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | None = None
    symmetric: bool = True
    dynamic: bool | str = False


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Rounding | None = None
    input_activations: _Rounding | None = None

    def scheme(self) -> Scheme:
        static = self.input_activations is not None and self.input_activations.dynamic is not True
        unneeded = ("input_scale", "input_global_scale") if static else ()
        match self.weights:
            case _Rounding("float", 8, "tensor" | "channel" as strategy, symmetric=True):
                return Scheme("fp8", per_tensor=strategy == "tensor", unneeded=unneeded)
            case _Rounding("float", 8, "block", block_structure=[128, 128], symmetric=True):
                return Scheme("fp8-block", unneeded=unneeded)
            case _Rounding("float", 4, "tensor_group", 16, symmetric=True):
                return Scheme(
                    "nvfp4", "weight_packed", factor="weight_global_scale", factor_divides=True, unneeded=unneeded
                )
            case _Rounding("float", 4, "group", 32, symmetric=True):
                return Scheme("mxfp4", "weight_packed", unneeded=unneeded)
        raise _unsupported(f"the weights {msgspec.json.encode(self.weights).decode()}")


class _CompressedTensors(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    kv_cache_scheme: Any = None
    transform_config: Any = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: Any = None

    def recipe(self) -> QuantizationConfig:
        if self.transform_config:
            raise _unsupported("a transform_config")
        if (self.sparsity_config or {}).get("format", "dense") != "dense" or self.moe_sparsity_config:
            raise _unsupported("a sparsity_config")
        groups = (group for group in self.config_groups.values() if group.weights)
        rules = {target: [group.scheme()] for group in groups for target in group.targets}
        return QuantizationConfig(rules, self.kv_cache_scheme is not None)


_CLASSES = ("Linear", "Embedding")


def _matches(target: str, module: str) -> bool:
    if target in _CLASSES:
        return (target == "Embedding") == module.endswith("embed_tokens")
    try:
        return re.match(target[3:], module) is not None if target.startswith("re:") else target == module
    except (re.error, OverflowError, RecursionError) as error:
        raise LtserveError(f"the quantization_config's target {target!r} is not a valid pattern: {error}") from None


def _single(name: str, tensor: Tensor) -> Tensor:
    if tensor.numel() != 1 or not tensor.is_floating_point():
        found = f"{tensor.dtype} of shape {list(tensor.shape)}"
        raise LtserveError(f"the tensor {name} must hold one float, and is {found}")
    return tensor.reshape(()).float()


def _unsupported(what: str) -> LtserveError:
    return LtserveError(
        f"the checkpoint's quantization_config has {what}, which is not supported; supported are FP8 by tensor, "
        "channel or 128x128 block, compressed-tensors NVFP4 and MXFP4, and ModelOpt FP8 and NVFP4"
    )
