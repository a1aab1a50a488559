"""Choosing what goes into a package from a checkpoint. Every tensor is used, or the checkpoint is refused."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ltserve.compile.export import OWN, Export
from ltserve.compile.progress import console
from ltserve.models.checkpoint import Store
from ltserve.package.manifest import Part
from ltserve.spec.errors import LtserveError

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def check_names(store: Store, exported: Export) -> None:
    present = set(store.names())
    needed = {part.name for spec in exported.weights if spec.layout != "plain" for part in spec.parts}
    if missing := needed - present:
        raise LtserveError(f"the checkpoint lacks tensors that the model needs: {_some(missing)}")
    # Old checkpoints hold rotary frequencies, which transformers also computes afresh from the config.
    unused = {
        name for name in present - needed if not name.startswith(OWN) and not name.endswith("rotary_emb.inv_freq")
    }
    if "lm_head.weight" in unused and "model.embed_tokens.weight" in needed:
        if not torch.equal(store.tensor("lm_head.weight"), store.tensor("model.embed_tokens.weight")):
            raise LtserveError(
                "the head is tied to the embedding, but the checkpoint's lm_head.weight differs from it; "
                "set tie_word_embeddings to false, or remove that tensor"
            )
        unused.remove("lm_head.weight")
    if unused:
        raise LtserveError(f"the checkpoint has tensors that the model would ignore: {_some(unused)}")


def restore_own(store: Store, exported: Export) -> None:
    """A rebuild keeps the values that the first build made, however its `model.py` came by them."""
    for name in exported.own.keys() & store.names():
        exported.own[name].copy_(_read(store, Part(name, tuple(exported.own[name].shape))))


def stored(store: Store, exported: Export) -> Iterator[tuple[str, Tensor]]:
    """Each tensor as the package keeps it, one at a time."""
    rounded = 0
    for part, layout in {part: spec.layout for spec in exported.weights for part in spec.parts}.items():
        tensor = exported.own[part.name] if layout == "plain" else _read(store, part)
        if layout != "plain":
            if tensor.dtype not in _FLOATS:
                raise LtserveError(
                    f"the tensor {part.name} is {tensor.dtype}; supported are bfloat16, float16 and float32"
                )
            if layout == "packed" and tensor.dtype != torch.bfloat16:
                exact, tensor = tensor, tensor.bfloat16()
                rounded += not torch.equal(exact, tensor.to(exact.dtype))
            if not all(extreme.isfinite() for extreme in tensor.aminmax()):
                raise LtserveError(f"the tensor {part.name} holds NaN or infinite values")
        yield part.name, tensor.contiguous()
    if rounded:
        console.print(f"Note: {rounded} matrices were not bfloat16 in the checkpoint, and have been rounded to it")


def _read(store: Store, part: Part) -> Tensor:
    tensor = store.tensor(part.name)
    if tensor.shape != part.shape:
        raise LtserveError(
            f"the tensor {part.name} has shape {list(tensor.shape)}, and the model needs {list(part.shape)}"
        )
    return tensor


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
