"""Keeps long text work off the event loop, where it would stall every running stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec

from ltserve.spec.errors import InvalidRequest, Overloaded

T = TypeVar("T")

INLINE_BYTES = 4096  # about a millisecond of tokenizing: no more than waking a thread costs on busy cores
MAX_PENDING_BYTES = 64 << 20


class Offload:
    def __init__(self) -> None:
        # Two, so that one huge prompt does not hold up the rest. More would take cores from the kernels.
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="text")
        self._pending_bytes = 0

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Do `work`, whose input has `size` bytes. Work that is cancelled before its turn never starts."""
        if size <= INLINE_BYTES:
            return work()
        if self._pending_bytes and self._pending_bytes + size > MAX_PENDING_BYTES:
            raise Overloaded(f"{self._pending_bytes >> 20} MiB of requests are waiting to be read; retry later")
        self._pending_bytes += size
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._pending_bytes -= size


def size_of(params: msgspec.Struct) -> int:
    try:
        return len(msgspec.json.encode(params))
    except RecursionError:
        raise InvalidRequest("The request is nested too deeply") from None
