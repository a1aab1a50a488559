"""What the operating system reports about a process: its memory, and whether it is waiting for the disk."""

import ctypes
import mmap
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

_ROLLUP, _STATUS = Path("/proc/self/smaps_rollup"), Path("/proc/self/status")
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


@dataclass(frozen=True)
class MemoryUsage:
    """Proportional set sizes: a page that several processes share is divided among them."""

    private: int
    files: int
    shared: int
    peak: int

    @property
    def total(self) -> int:
        return self.private + self.files + self.shared


def usage() -> MemoryUsage:
    lines = re.findall(r"(\w+):\s+(\d+) kB", "".join(path.read_text() for path in (_ROLLUP, _STATUS) if path.exists()))
    sizes = {name: int(kib) << 10 for name, kib in lines}
    if "Pss_Anon" not in sizes:  # before Linux 5.3, and elsewhere
        return MemoryUsage(size := psutil.Process().memory_info().rss, 0, 0, size)
    # The kernel records a peak only for RSS, so add its drop since then to the current PSS.
    peak = sizes["Pss"] + max(0, sizes["VmHWM"] - sizes["Rss"])
    return MemoryUsage(sizes["Pss_Anon"], sizes["Pss_File"], sizes["Pss_Shmem"], peak)


def resident(address: int, size: int) -> int:
    """How much of a mapping has been touched and not given back."""
    pages = bytearray(-(-size // mmap.PAGESIZE))
    out = (ctypes.c_char * len(pages)).from_buffer(pages)
    if ctypes.CDLL(None, use_errno=True).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), out):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return (len(pages) - pages.count(0)) * mmap.PAGESIZE


def in_disk_sleep(pid: int) -> bool:
    """Whether any thread of a process is in an uninterruptible wait, as for a page fault. Only Linux tells."""
    with suppress(OSError):  # a thread can end while we look
        stats = (path.read_bytes() for path in Path(f"/proc/{pid}/task").glob("*/stat"))
        return any(stat.rpartition(b")")[2].startswith(b" D") for stat in stats)
    return False


@cache
def page_size() -> int:
    """The unit in which a mapping that asks for huge pages becomes resident."""
    switch, size = _HUGE_PAGES / "enabled", _HUGE_PAGES / "hpage_pmd_size"
    return int(size.read_text()) if size.exists() and "[never]" not in switch.read_text() else mmap.PAGESIZE
