"""From stored tensors to the ones that graphs read, one at a time."""

from collections.abc import Sequence

import safetensors.torch
import torch
from torch import Tensor

from ltserve.package.manifest import WeightSpec, tensor_member
from ltserve.package.reader import Package
from ltserve.worker.memory import allocate


def packed_bytes(spec: WeightSpec) -> int:
    size: int = torch.ops.ltserve.packed_bytes(spec.rows, spec.parts[0].shape[1])
    return size


def load(package: Package, specs: Sequence[WeightSpec]) -> list[Tensor]:
    spaces = iter(allocate([packed_bytes(spec) for spec in specs if spec.layout == "packed"]))

    def one(spec: WeightSpec) -> Tensor:
        parts = [safetensors.torch.load(package.read(tensor_member(part.name)))[part.name] for part in spec.parts]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        if spec.layout == "packed":
            packed = next(spaces)
            torch.ops.ltserve.pack(joined, packed)
            return packed
        return (joined.float() if spec.layout == "float" else joined).clone()

    return [one(spec) for spec in specs]
