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
    sizes = {spec: packed_bytes(spec) for spec in specs if spec.layout == "packed"}
    spaces = dict(zip(sizes, allocate(list(sizes.values())), strict=True))

    def one(spec: WeightSpec) -> Tensor:
        parts = [safetensors.torch.load(package.read(tensor_member(part.name)))[part.name] for part in spec.parts]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        if spec.layout == "packed":
            torch.ops.ltserve.pack(joined, spaces[spec])
            return spaces[spec]
        return (joined.float() if spec.layout == "float" else joined).clone()

    # The largest go first, so that their passing copies fit in the memory that the rest have yet to take.
    loaded = {spec: one(spec) for spec in sorted(specs, key=lambda spec: -sizes.get(spec, 0))}
    return [loaded[spec] for spec in specs]
