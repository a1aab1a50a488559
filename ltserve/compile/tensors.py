"""Chooses what goes into a package from a checkpoint. Every tensor is used, or the checkpoint is refused."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ltserve.compile.progress import console
from ltserve.kernels.device import HOST
from ltserve.models.store import TensorStore
from ltserve.package.manifest import OWN, WeightPart, WeightSpec
from ltserve.quant.formats import CODES, FLOATS, FORMATS, ORDER, ScaledFormat, SixteenBit, shared_order
from ltserve.quant.rounding import quantize
from ltserve.spec.errors import LtserveError, format_names


def check_names(store: TensorStore, weights: Iterable[WeightSpec]) -> None:
    present, given = set(store.names()), store.formats()
    names = {part.name for spec in weights if spec.layout != "plain" for part in spec.parts}
    needed = {name + end for name in names for end in (FORMATS[given[name]].suffixes if name in given else [CODES])}
    if missing := needed - present:
        raise LtserveError(f"the checkpoint lacks tensors that the model needs: {format_names(missing)}")
    # Old checkpoints hold rotary frequencies, which transformers also computes afresh from the config.
    extra = present - needed
    unused = {name for name in extra if not name.startswith(OWN) and not name.endswith("rotary_emb.inv_freq")}
    # AutoGPTQ gives every quantized layer a bias, of zeros where the model has none.
    unused -= {name for name in unused if name.endswith(".bias") and not store.tensor(name).any()}
    tied = ("lm_head.weight", "model.embed_tokens.weight")
    if tied[0] in unused and tied[1] in needed:
        if given.keys() & tied or not torch.equal(*map(store.tensor, tied)):
            raise LtserveError(
                "the head is tied to the embedding, but the checkpoint's lm_head.weight differs from it; "
                "set tie_word_embeddings to false, or remove that tensor"
            )
        unused.remove("lm_head.weight")
    if unused:
        raise LtserveError(f"the checkpoint has tensors that the model would ignore: {format_names(unused)}")


def restore_own(store: TensorStore, own: Mapping[str, Tensor]) -> None:
    """Restores the tensors that `model.py` made in the first build, since a rerun may give different values."""
    for name in own.keys() & store.names():
        own[name].copy_(checked_tensor(store, WeightPart(name, tuple(own[name].shape))))


def stored(
    store: TensorStore,
    weights: Sequence[WeightSpec],
    own: Mapping[str, Tensor] = {},
    moments: Iterable[tuple[WeightSpec, Tensor]] = (),
    place: torch.device = HOST,
) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor as the package stores it. Matrices are quantized on the device `place`."""
    left = {part: spec for spec in weights for part in spec.parts}
    rounded: list[str] = []
    for spec, sums in itertools.chain(moments, ((spec, None) for spec in weights)):
        orders: dict[WeightPart, Tensor] = {}
        for part in spec.parts:
            if left.pop(part, None) is None:
                continue
            found = {CODES: own[part.name]} if spec.layout == "plain" else read(store, spec, part, sums, rounded, place)
            yield from ((part.name + suffix, tensor.contiguous()) for suffix, tensor in found.items())
            if ORDER in found:
                orders[part] = found[ORDER]
        for matrix in spec.matrices if orders else ():  # a worker would refuse them only once it had started
            shared_order({part.name: {ORDER: orders[part]} for part in matrix.parts if part in orders})
    if rounded:
        console.print(f"Note: {len(rounded)} matrices had more bits than {rounded[0]} holds, and have been rounded")


def read(
    store: TensorStore,
    spec: WeightSpec,
    part: WeightPart,
    sums: Tensor | None = None,
    rounded: list[str] | None = None,
    place: torch.device = HOST,
) -> dict[str, Tensor]:
    """Reads one part in its spec's format. If a 16-bit format loses bits of it, that is appended to `rounded`."""
    format = FORMATS[spec.format]
    if part.name in store.formats():
        matrix = store.matrix(part.name)
    else:
        tensor = checked_tensor(store, part)
        if tensor.dtype not in FLOATS:
            raise LtserveError(
                f"the tensor {part.name} is {tensor.dtype}; without a quantization_config, "
                "supported are bfloat16, float16 and float32"
            )
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise LtserveError(f"the tensor {part.name} holds NaN or infinite values")
        if spec.layout == "float":
            return {CODES: tensor}
        if isinstance(format, SixteenBit):
            matrix = format.encode(tensor)
            if rounded is not None and not torch.equal(tensor, matrix[CODES].to(tensor.dtype)):
                rounded.append(spec.format)
        else:
            assert isinstance(format, ScaledFormat)
            matrix = quantize(tensor.to(place), format, sums)
    format.check(part.name, matrix, part.shape)
    return matrix


def checked_tensor(store: TensorStore, part: WeightPart) -> Tensor:
    if (tensor := store.tensor(part.name)).shape != part.shape:
        found, needed = list(tensor.shape), list(part.shape)
        raise LtserveError(f"the tensor {part.name} has shape {found}, and the model needs {needed}")
    return tensor.contiguous()
