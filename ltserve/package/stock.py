"""A package from PyTorch's own packager."""

import platform
import re
import sys
from pathlib import PurePosixPath

from ltserve.host.files import digest
from ltserve.package import graph_inputs, platforms
from ltserve.package.pt2 import MAX_MANIFEST_BYTES, Pt2
from ltserve.spec.call import Signature
from ltserve.spec.errors import LtserveError

_FLAGS = {"avx512": "avx512f", "neon": "asimd"}  # where /proc/cpuinfo has another name


class StockPackage:
    def __init__(self, pt2: Pt2) -> None:
        self._pt2, self.fd, self.name = pt2, pt2.fd, pt2.name
        self.digest = digest(repr([(member, info.CRC) for member, info in pt2.index.items()]))
        self._members = [member for member in pt2.index if member.startswith("data/aotinductor/")]
        if not self._members:
            raise LtserveError(
                f"{self.name} is not an ltserve package, and has no compiled graph; "
                "make one with lt-compile, or with torch._inductor.aoti_compile_and_package"
            )

    def native(self) -> Signature:
        """Returns the signature without its outputs, which are known only by running the graph."""
        self._one(".so")
        if any(member.startswith("data/constants/custom_obj") for member in self._pt2.index):
            raise self._refused("it holds pickled objects, which we do not load")
        self._check_platform(self._pt2.decode(self._text(".wrapper_metadata.json"), dict[str, str]))
        source = self._text(".wrapper.cpp").decode(errors="replace")
        try:
            inputs, free = graph_inputs.read(source)
        except LtserveError as error:
            raise self._refused(str(error)) from None
        return Signature(inputs, [], free, batched=False)

    def graph_files(self) -> dict[str, bytes]:
        members = (member for member in self._members if member.endswith((".so", ".json")))
        return {PurePosixPath(member).name: self._pt2.unzip(member) for member in members}

    def _check_platform(self, built: dict[str, str]) -> None:
        here = {"AOTI_DEVICE_KEY": "cpu", "AOTI_PLATFORM": sys.platform, "AOTI_MACHINE": platform.machine()}
        for key, ours in here.items():
            if built.get(key, ours) != ours:
                raise self._refused(f"it was built for {built[key]:.80}, and this is {ours}")
        named = re.findall(r"avx\w+|amx\w+|neon", built.get("AOTI_CPU_ISA", "").lower())
        if lacking := {_FLAGS.get(name, name) for name in named} - platforms.cpu_features():
            raise self._refused(f"it needs the CPU features {', '.join(sorted(lacking))}, which this CPU lacks")

    def _one(self, suffix: str) -> str:
        if len(found := [member for member in self._members if member.endswith(suffix)]) != 1:
            raise self._refused(f"it has {len(found)} files named *{suffix}, where one compiled model has one")
        return found[0]

    def _text(self, suffix: str) -> bytes:
        if self._pt2.index[member := self._one(suffix)].file_size > MAX_MANIFEST_BYTES:
            raise self._refused(f"{member} is over {MAX_MANIFEST_BYTES} bytes")
        return self._pt2.unzip(member)

    def _refused(self, reason: str) -> LtserveError:
        return LtserveError(
            f"{self.name} cannot be served: {reason}; package it again, or give its module to ltserve.TensorModel"
        )
