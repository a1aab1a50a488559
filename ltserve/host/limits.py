"""The cores, memory and descriptors that this process may use: in a container, far less than the host has."""

import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_DESCRIPTORS = 10_240  # as many as macOS grants to any process


def cores(root: Path = Path("/")) -> int:
    # Two hardware threads of one core share its FMA units, so the second adds nothing.
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        quota = [n for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for n in _numbers(group / name)]
        if len(quota) == 2:
            limits.append(quota[0] // quota[1])  # rounded down: a throttled thread stalls all the others
    return max(1, min(limits))


def memory(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().total]
    for group in _cgroups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def claim_descriptors() -> int:
    """Raises the soft limit on open files, which is commonly 1,024, and returns the new limit."""
    soft, hard = (sys.maxsize if each < 0 else each for each in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < (wanted := min(hard, _DESCRIPTORS)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(soft, wanted)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in version 1 or 2. There are none outside Linux."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / level for level in (group, *group.parents))


def _numbers(file: Path) -> list[int]:
    """The numbers in a cgroup file, without `max` and `-1`, which mean no limit."""
    return [int(word) for word in file.read_text().split() if word.isdigit()] if file.exists() else []
