"""Checks that a package's native code can run on this machine, before any of it is loaded."""

import ctypes
import importlib.metadata
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from ltserve.host import accelerators
from ltserve.package.manifest import Platform
from ltserve.spec.target import CPU, Target

X86_64_V3 = ["abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"]  # by their names in /proc/cpuinfo

_SYMBOL_VERSION = re.compile(rb"\0(GLIBC|GLIBCXX|CXXABI)_(\d+(?:\.\d+)+)(?=\0)")


def describe(cpu_features: list[str], binaries: Iterable[bytes], target: Target = CPU) -> Platform:
    """Returns what `binaries`, built here for `cpu_features`, will need of a machine."""
    system = sys.platform, platform.machine(), cpu_features, _symbol_versions(binaries)
    return Platform(torch_version(target), target.device, *system, target.arch)


def incompatibility(needed: Platform) -> str | None:
    if (needed.os, needed.machine) != (sys.platform, platform.machine()):
        return f"it was built for {needed.os} on {needed.machine}, and this is {sys.platform} on {platform.machine()}"
    if needed.device != "cpu" and not accelerators.usable(needed.target):
        found, lack = accelerators.detect()
        built = needed.target if needed.gpu_arch else f"the device {needed.device}"
        return f"it was built for {built}, and {f'this machine has {found[0].target}' if found else lack}"
    if needed.torch != (installed := torch_version(needed.target)):
        return f"it was built with torch {needed.torch}, and torch {installed} is installed"
    if lacking := set(needed.cpu_features) - cpu_features():
        return f"it needs the CPU features {', '.join(sorted(lacking))}, which this CPU lacks"
    present = _symbol_versions(_system_libraries())
    for family, version in needed.libraries.items():
        if _order(version) > _order(present.get(family, "")):
            return f"it needs {family} {version}, and this system has {present.get(family, 'none')}"
    return None


def torch_version(target: Target = CPU) -> str:
    """Returns torch's version. For a GPU it includes the build, since builds share only their CPU interface."""
    version = importlib.metadata.version("torch").partition("+")[0]
    return "+".join([version, *accelerators.torch_builds()]) if target.arch else version


def cpu_features() -> set[str]:
    if sys.platform != "linux":
        return set()
    flags = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return set(flags[1].split()) if flags else set()


def _system_libraries() -> list[bytes]:
    if sys.platform != "linux":
        return []
    ctypes.CDLL("libstdc++.so.6")  # so that the loader shows which copy it would give torch
    mapped = re.findall(r"/.*/lib(?:c|stdc\+\+)[-.][\d.]*so[\d.]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return [Path(path).read_bytes() for path in set(mapped)]


def _symbol_versions(binaries: Iterable[bytes]) -> dict[str, str]:
    """Returns the highest symbol version of each family that the binaries name."""
    pairs = (pair for data in binaries for pair in _SYMBOL_VERSION.findall(data))
    found = [(family.decode(), version.decode()) for family, version in pairs]
    return dict(sorted(found, key=lambda pair: (pair[0], _order(pair[1]))))


def _order(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
