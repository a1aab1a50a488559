"""Reads the dtypes, shapes and strides of an AOTInductor graph's inputs from the C++ that it was compiled from.

A graph silently misreads an input of the wrong shape, so the server must check inputs first. Only the C++'s optional
`check_input_N` functions record these facts: the archive's metadata describes just the platform, and the loader's call
spec just how the inputs nest. No other file parses that C++, and code that we do not recognize is refused.
"""

import math
import re

from ltserve.spec.call import DATATYPE_OF, DynamicDim, TensorPort
from ltserve.spec.errors import LtserveError

_NUMBER = r"(\d{1,18})L*"
_KNOWN_CHECK = re.compile(r"\d+L* != \w+_(size|stride)\[\d+]|\w+_size\[\d+] [<>] -?\d+L*")
_UNBOUNDED = 2**31 - 1


def read(source: str) -> tuple[list[TensorPort], list[DynamicDim]]:
    if not (counts := re.search(rf": AOTInductorModelBase\({_NUMBER},\s*\d+,\s*{_NUMBER},[^{{]*?(\w+)\) {{", source)):
        raise _unrecognized("the model's constructor")
    if int(counts[2]) and counts[3] != "true":
        raise LtserveError("its weights are not in its library, as they are by default")
    free: list[DynamicDim] = []
    return [_port(source, number, free) for number in range(int(counts[1]))], free


def _port(source: str, number: int, free: list[DynamicDim]) -> TensorPort:
    """Describes one input, and adds its dynamic sizes to `free`."""
    name = f"input{number}"
    found = re.search(rf"void check_input_{number}\(.*?ConstantHandle (\w+) =(.*?)\n}}", source, re.DOTALL)
    if not found or not (dtype := re.search(r"aoti_torch_dtype_(\w+)\(\)", found[2])):
        raise _unrecognized(f"the check of {name}, which must be a tensor")
    if dtype[1] not in DATATYPE_OF:
        raise LtserveError(f"{name} is {dtype[1]}, which the Open Inference Protocol cannot carry")
    variable, checks = found[1], found[2]
    if not all(map(_KNOWN_CHECK.fullmatch, re.findall(r"if \((.*\[.*)\) {", checks))):
        raise _unrecognized(f"a check of {name}'s sizes or strides")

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
        # A size that the graph never reads equals an earlier one, and only the bounds tell which.
        alike = [other for other in free if other.most == most and max(2, other.least) == max(2, least)]
        if axis in read:
            free.append(DynamicDim([(number, axis)], least, most))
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
        return TensorPort(name, DATATYPE_OF[dtype[1]], shape)
    if len(strides) < rank or 0 in strides.values():
        raise LtserveError(f"{name} was traced with an example that is not contiguous")
    return TensorPort(name, DATATYPE_OF[dtype[1]], shape, tuple(strides[axis] for axis in range(rank)))


def _unrecognized(what: str) -> LtserveError:
    return LtserveError(f"its C++ is not as the supported versions of torch write it: we cannot read {what}")
