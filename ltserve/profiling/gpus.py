"""This host's NVIDIA GPUs, as their driver counts them."""

import os
from functools import cache

import pynvml  # type: ignore[import-untyped]
from msgspec import Struct


class Gpu(Struct, frozen=True):
    device: str
    used: int  # by every process
    total: int
    utilization: float | None  # 0 to 1; a MIG device does not report it


def read() -> list[Gpu]:
    found = []
    for index in range(_count()):
        memory = busy = None
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        except pynvml.NVMLError:
            pass  # a failing GPU must not fail the scrape
        if memory:
            found.append(Gpu(f"cuda:{index}", memory.used, memory.total, busy))
    return found


def used_by_process(uuid: str) -> int | None:
    """This process's bytes on that GPU, if known. In a container, the driver may list it under another pid."""
    if not _count():
        return None
    try:
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:
        return None
    return next((user.usedGpuMemory for user in users if user.pid == os.getpid()), None)


@cache
def _count() -> int:
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:  # there is no driver
        return 0
