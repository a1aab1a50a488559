"""What a graph from AOTInductor takes.

It would misread a wrong input without a word. But the C++ that it was compiled from has optional checks, which spell
out each input's type, sizes and strides.
"""

import math
import re

from ltserve.spec.call import DATATYPE_OF, FreeSize, Port
from ltserve.spec.errors import LtserveError

_NUMBER = r"(\d{1,18})L*"
_UNBOUNDED = 2**31 - 1


def read(source: str) -> tuple[list[Port], list[FreeSize]]:
    if not (counts := re.search(rf": AOTInductorModelBase\({_NUMBER},\s*\d+,\s*{_NUMBER},[^{{]*?(\w+)\) {{", source)):
        raise LtserveError("its C++ is not as we know torch to write it")
    if int(counts[2]) and counts[3] != "true":
        raise LtserveError("its weights are not in its library, as they are by default")
    free: list[FreeSize] = []
    return [_port(source, number, free) for number in range(int(counts[1]))], free


def _port(source: str, number: int, free: list[FreeSize]) -> Port:
    """Adds its sizes that may vary to `free`."""
    name = f"input{number}"
    found = re.search(rf"void check_input_{number}\(.*?ConstantHandle (\w+) =(.*?)\n}}", source, re.DOTALL)
    if not found or not (dtype := re.search(r"aoti_torch_dtype_(\w+)\(\)", found[2])):
        raise LtserveError(f"{name} is not a tensor")
    if dtype[1] not in DATATYPE_OF:
        raise LtserveError(f"{name} is {dtype[1]}, which the Open Inference Protocol cannot carry")
    variable, checks = found[1], found[2]

    def fixed(what: str) -> dict[int, int]:
        return {int(axis): int(size) for size, axis in re.findall(rf"\({_NUMBER} != \w+_{what}\[(\d\d?)]", checks)}

    def bounds(sign: str) -> dict[int, int]:
        return {int(axis): int(size) for axis, size in re.findall(rf"_size\[(\d\d?)] {sign} {_NUMBER}\)", checks)}

    sizes, strides, lower, upper = fixed("size"), fixed("stride"), bounds("<"), bounds(">")
    read = {int(axis) for axis in re.findall(rf"int64_t [su]\d+ = {variable}_size\[(\d\d?)];", source)}
    rank = 1 + max((*sizes, *strides, *lower, *upper, *read), default=-1)
    shape = tuple(sizes.get(axis, -1) for axis in range(rank))
    for axis in (axis for axis in range(rank) if axis not in sizes):
        # Tracing assumes that a size is 2 or more. PyTorch's own examples run the result on a batch of 1 too.
        least = 1 if axis == 0 and lower.get(axis, 0) <= 2 else lower.get(axis, 1)
        most = min(upper.get(axis, _UNBOUNDED), _UNBOUNDED)
        # A size that the graph does not read it takes for an earlier one, without saying which.
        alike = [other for other in free if other.most == most and max(2, other.least) == max(2, least)]
        if axis in read:
            free.append(FreeSize([(number, axis)], least, most))
        elif len(alike) == 1:
            alike[0].places.append((number, axis))
        elif alike:
            raise LtserveError(f"axis {axis} of {name} shares one of several sizes; give each Dim a `max` of its own")
        else:
            raise LtserveError(f"axis {axis} of {name} is computed from another size")
    if all(
        shape[axis] == 1 or (-1 not in shape[axis + 1 :] and stride == math.prod(shape[axis + 1 :]))
        for axis, stride in strides.items()
    ):
        return Port(name, DATATYPE_OF[dtype[1]], shape)
    if len(strides) < rank or 0 in strides.values():
        raise LtserveError(f"{name} was traced with an example that is not contiguous")
    return Port(name, DATATYPE_OF[dtype[1]], shape, tuple(strides[axis] for axis in range(rank)))
