"""A tensor model's graph, and running one batch of requests through it."""

import shutil
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from ltserve.host.files import cache_folder, locked
from ltserve.kernels import aoti
from ltserve.package.stock import StockPackage
from ltserve.package.tensor_package import TensorPackage
from ltserve.spec.call import DATATYPE_OF, DATATYPES, Array, Signature, TensorPort
from ltserve.spec.errors import LtserveError


class TensorGraph:
    """Runs the graph without checking its inputs, which the front process has checked against the signature."""

    def __init__(self, package: TensorPackage | StockPackage) -> None:
        self._signature, files = package.native(), package.graph_files()
        # The library contains the weights, so it is deleted once loaded. A fixed name lets us clean up after a kill.
        folder = cache_folder("native") / f"loading-{package.digest}"
        with locked(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                for name, data in files.items():
                    (folder / name).write_bytes(data)
                self._runner = aoti.load(folder / next(name for name in files if name.endswith(".so")))
            finally:
                shutil.rmtree(folder)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        laid_out = [
            torch.empty_strided(x.shape, port.strides, dtype=x.dtype).copy_(x) if port.strides else x
            for port, x in zip(self._signature.inputs, inputs, strict=True)
        ]
        outputs: list[Tensor] = self._runner.run(laid_out)
        return outputs

    def answer(self, items: list[list[Array]]) -> list[list[Array]]:
        if not self._signature.batched:
            return [list(map(_array, self.run([_tensor([array]) for array in item]))) for item in items]
        outputs = self.run([_tensor(arrays) for arrays in zip(*items, strict=True)])
        rows = [item[0].shape[0] for item in items]
        return [list(map(_array, parts)) for parts in zip(*(y.split(rows) for y in outputs), strict=True)]

    def signature(self) -> Signature:
        """The signature with its outputs. A package from PyTorch's own packager is run on zeros to find them."""
        known = self._signature
        if known.outputs:
            return known
        sizes = {place: min(max(2, size.least), size.most) for size in known.free for place in size.places}
        zeros = [
            torch.zeros([sizes.get((i, axis), n) for axis, n in enumerate(port.shape)], dtype=_dtype(port.datatype))
            for i, port in enumerate(known.inputs)
        ]
        try:
            outputs = list(map(_array, self.run(zeros)))
        except RuntimeError as error:
            raise LtserveError(f"the model fails on inputs of zeros: {error}") from None
        ports = [
            TensorPort(f"output{i}", y.datatype, (-1,) * len(y.shape) if known.free else y.shape)
            for i, y in enumerate(outputs)
        ]
        return replace(known, outputs=ports)


def _dtype(datatype: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DATATYPES[datatype][0])
    return dtype


def _tensor(arrays: Sequence[Array]) -> Tensor:
    """Concatenates arrays along the first axis, in memory that is aligned as the graph assumes."""
    first = arrays[0]
    shape = (sum(array.shape[0] for array in arrays), *first.shape[1:]) if first.shape else ()
    tensor, offset = torch.empty(shape, dtype=_dtype(first.datatype)), 0
    space = tensor.view(-1).view(torch.uint8).numpy().data
    for array in arrays:
        space[offset : offset + len(array.data)] = array.data
        offset += len(array.data)
    return tensor


def _array(tensor: Tensor) -> Array:
    if not (datatype := DATATYPE_OF.get(str(tensor.dtype).removeprefix("torch."))):
        raise LtserveError(f"the model returns {tensor.dtype}, which the Open Inference Protocol cannot carry")
    flat = tensor.new_empty(tensor.shape).copy_(tensor).view(-1)
    return Array(datatype, tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes())
