"""Compile a model to one `.pt2` file and serve it.

These names, `ltserve.layers`, `ltserve.parallel` and `ltserve.kernels.sparse` are public.
Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ltserve.api import Answer, Model, load
    from ltserve.models.checkpoint import Checkpoint
    from ltserve.models.language_model import LanguageModel
    from ltserve.models.pretrained import from_pretrained
    from ltserve.models.tensor_model import TensorModel
    from ltserve.spec.errors import LtserveError

__version__ = "0.1.0"
__all__ = ["Answer", "Checkpoint", "LanguageModel", "LtserveError", "Model", "TensorModel", "from_pretrained", "load"]

# Imported on first use, since some import torch and the front process must not.
_MODULES = {
    "Answer": "api",
    "Checkpoint": "models.checkpoint",
    "LanguageModel": "models.language_model",
    "LtserveError": "spec.errors",
    "Model": "api",
    "TensorModel": "models.tensor_model",
    "from_pretrained": "models.pretrained",
    "load": "api",
}


def __getattr__(name: str) -> Any:
    if name == "layers":
        return importlib.import_module("ltserve.layers")
    if name in _MODULES:
        return getattr(importlib.import_module(f"ltserve.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'ltserve' has no attribute {name!r}")
