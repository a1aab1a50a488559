"""Using a folder that may be on a network mount, where any call can hang for ever."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from ltserve.spec.errors import StorageFailed

T = TypeVar("T")

MOUNT_SECONDS = 60


class Mount:
    """Each call runs on a daemon thread of its own, so one that hangs holds up neither the server nor its exit.

    While a call is overdue, later ones fail at once.
    """

    def __init__(self, folder: Path, seconds: float = MOUNT_SECONDS) -> None:
        self.folder, self._seconds = folder, seconds
        self._overdue: Future[object] | None = None

    async def run(self, work: Callable[[], T]) -> T:
        result = self._start(work)
        waiting = asyncio.wrap_future(result)
        try:
            await asyncio.wait([waiting], timeout=self._seconds)
        finally:
            waiting.cancel()
        return self._outcome(result, 0)

    def call(self, work: Callable[[], T]) -> T:
        """Like `run`, for a caller that has no event loop."""
        return self._outcome(self._start(work), self._seconds)

    def _start(self, work: Callable[[], T]) -> Future[T]:
        if self._overdue and not self._overdue.done():
            raise self._timeout_error()
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()

        def finish() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=finish, name="mount", daemon=True).start()
        return result

    def _outcome(self, result: Future[T], seconds: float) -> T:
        try:
            return result.result(seconds)
        except OSError as error:  # TimeoutError is an OSError too
            if result.done():
                raise StorageFailed(f"{self.folder} cannot be used: {error}") from None
            self._overdue = result  # type: ignore[assignment]
            raise self._timeout_error() from None

    def _timeout_error(self) -> StorageFailed:
        return StorageFailed(f"{self.folder} has not answered for {self._seconds:g} s; a change may yet take effect")
