"""Compile a language model to one `.pt2` file and serve it.

These names and `ltserve.layers` are what a `model.py` may use. Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ltserve.models.checkpoint import Checkpoint
    from ltserve.models.language_model import LanguageModel
    from ltserve.models.pretrained import from_pretrained

__version__ = "0.1.0"
__all__ = ["Checkpoint", "LanguageModel", "from_pretrained"]

# Loaded on first use, since they import torch and the front process must not.
_HOMES = {"Checkpoint": "checkpoint", "LanguageModel": "language_model", "from_pretrained": "pretrained"}


def __getattr__(name: str) -> Any:
    if name == "layers":
        return importlib.import_module("ltserve.layers")
    if name in _HOMES:
        return getattr(importlib.import_module(f"ltserve.models.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ltserve' has no attribute {name!r}")
