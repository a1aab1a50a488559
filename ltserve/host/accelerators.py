"""Finds the GPUs that torch could use, without importing torch, and chooses among them."""

import importlib.util
import os
import re
import runpy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ltserve.host import limits
from ltserve.spec.errors import LtserveError
from ltserve.spec.target import CPU, INTERPRETER, DeviceChoice, Target

ENVIRONMENT = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
"""For our children, so that CUDA numbers the GPUs as NVML and nvidia-smi do."""

_AMD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


@dataclass(frozen=True)
class Accelerator:
    target: Target
    name: str
    memory: int


def usable(target: Target) -> list[Accelerator]:
    return [each for each in detect()[0] if each.target == target]


def choose(device: DeviceChoice, arch: str | None) -> tuple[Target, str]:
    """Returns the target for `--device` and `--cuda-arch`, and the reason for choosing it."""
    if device == "cpu":
        if arch:
            raise LtserveError(f"--cuda-arch {arch} is for a GPU, and --device is cpu")
        return CPU, "--device is cpu"
    found, why_none = detect()
    if fitting := [each for each in found if not arch or each.target == parse_arch(arch)]:
        return fitting[0].target, f"this machine has {fitting[0].name}"
    if arch:
        here = ", ".join(sorted({str(each.target.arch) for each in found}))
        raise LtserveError(
            f"--cuda-arch {arch} needs such a GPU here, since torch runs each kernel as it compiles a graph, and "
            + (f"this machine has {here}" if found else why_none)
        )
    if device == "cuda":
        raise LtserveError(f"--device cuda needs a GPU, and {why_none}; use --device cpu")
    return CPU, why_none


def parse_arch(arch: str) -> Target:
    if found := re.fullmatch(r"(?:sm_?)?(\d\d?)\.?(\d)a?", arch):
        return Target(f"sm_{found[1]}{found[2]}")
    if re.fullmatch(r"gfx[\da-f]{3,4}", arch):
        return Target(arch)
    raise LtserveError(f"--cuda-arch takes a name such as sm_90, 9.0 or gfx942, and not {arch!r}")


@cache
def detect() -> tuple[list[Accelerator], str]:
    """Returns the usable GPUs and, if there are none, the reason."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return [Accelerator(Target(INTERPRETER), "TRITON_INTERPRET set", limits.memory())], ""
    if not (builds := torch_builds()):
        return [], "the installed torch is built for the CPU alone"
    vendor, present = ("NVIDIA", list(_nvidia())) if builds[0].startswith("cuda") else ("AMD", _amd())
    if not present:
        return [], f"no {vendor} GPU is visible"
    if not (found := [each for each in present if each.target.supported]):
        return [], f"ltserve does not support {present[0].target}, such as this {present[0].name}"
    if not importlib.util.find_spec("triton"):
        return [], "Triton is not installed"
    return found, ""


def torch_builds() -> list[str]:
    """The GPU runtimes that the installed torch was built for, such as cuda13.0 or hip7.1."""
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    versions = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    return [name + versions[name] for name in ("cuda", "hip") if versions.get(name)]


def _nvidia() -> Iterator[Accelerator]:
    import pynvml  # type: ignore[import-untyped]  # a CPU's start need not wait for it

    with suppress(pynvml.NVMLError):  # no driver, or a bad entry in the list, at which CUDA stops too
        pynvml.nvmlInit()
        cards = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        for name in _visible("CUDA_VISIBLE_DEVICES", len(cards)):
            if name.startswith("MIG-"):
                part = pynvml.nvmlDeviceGetHandleByUUID(name)
                card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part)
            else:
                ids = [pynvml.nvmlDeviceGetUUID(card) for card in cards]
                matches = [card for i, card in enumerate(cards) if name == str(i) or (name and ids[i].startswith(name))]
                if len(matches) != 1:
                    return
                part = card = matches[0]
            target = Target("sm_{}{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(card)))
            yield Accelerator(target, pynvml.nvmlDeviceGetName(card), pynvml.nvmlDeviceGetMemoryInfo(part).total)


def _amd() -> list[Accelerator]:
    found = []
    for node in sorted(_AMD_NODES.glob("*"), key=lambda node: int(node.name)):
        with suppress(OSError):  # a container cannot read the nodes of GPUs that it was not given
            if version := _number(node / "properties", "gfx_target_version"):
                arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
                memory = _number(node / "mem_banks/0/properties", "size_in_bytes")
                found.append(Accelerator(Target(arch), f"AMD {arch}", memory))
    runtime = "HIP" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA"
    for variable in "ROCR_VISIBLE_DEVICES", f"{runtime}_VISIBLE_DEVICES":
        found = [found[int(i)] for i in _visible(variable, len(found)) if i.isdecimal() and int(i) < len(found)]
    return found


def _number(path: Path, key: str) -> int:
    return int(dict(line.split() for line in path.read_text().splitlines()).get(key, 0))


def _visible(variable: str, count: int) -> list[str]:
    return [name.strip() for name in os.environ.get(variable, ",".join(map(str, range(count)))).split(",")]
