"""A pre-quantized checkpoint, under the tensor names that a package uses."""

from collections.abc import Callable, Mapping

from torch import Tensor

from ltserve.quant.formats import FORMATS
from ltserve.quant.schemes import QuantizationConfig, Scheme
from ltserve.spec.errors import LtserveError

_PLAIN = ("BF16", "F16", "F32", "F64")  # as safetensors names them
_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale")


class QuantizedView:
    """Finds the quantized layers from their tensors' dtypes, and their schemes from the quantization config.

    Any tensor that is left over stays in `names`, where the compiler refuses it as unused.
    """

    def __init__(self, recipe: QuantizationConfig, dtypes: Mapping[str, str], read: Callable[[str], Tensor]) -> None:
        self._read = read
        self._schemes: dict[str, Scheme] = {}
        names = {name for name in dtypes if not (recipe.scales_kv and name.endswith(_KV_SCALES))}
        for name, dtype in dtypes.items():
            module, _, last = name.rpartition(".")
            if last not in ("weight", "weight_packed") or dtype in _PLAIN:
                continue
            if not (schemes := recipe.schemes(module)):
                raise LtserveError(f"the tensor {name} is {dtype}, and the quantization_config does not cover it")
            scheme = _present(schemes, module, dtypes)
            if scheme.codes != "weight" and f"{module}.weight" in dtypes:
                raise LtserveError(f"the checkpoint has both {module}.weight and {module}.{scheme.codes}")
            self._schemes[f"{module}.weight"] = scheme
            names -= {f"{module}.{part}" for part in (*scheme.needed, *scheme.unneeded)}
        self.formats = {name: scheme.format for name, scheme in self._schemes.items()}
        stored = (name + suffix for name, format in self.formats.items() for suffix in FORMATS[format].suffixes)
        self.names = [*names, *stored]

    def matrix(self, name: str) -> dict[str, Tensor]:
        return self._schemes[name].convert(name.removesuffix(".weight"), self._read)


def _present(schemes: list[Scheme], module: str, dtypes: Mapping[str, str]) -> Scheme:
    """Returns the first scheme whose tensors are all in the checkpoint."""
    lacking = []
    for scheme in schemes:
        if not (missing := [part for part in scheme.needed if f"{module}.{part}" not in dtypes]):
            return scheme
        lacking.append(f"{module}.{missing[0]}")
    raise LtserveError(f"the checkpoint lacks {' or '.join(lacking)}, which its quantization_config needs")
