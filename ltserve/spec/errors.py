"""Errors whose message is written for the user: commands print it without a traceback, servers send it."""

import math
from collections.abc import Collection, Mapping


class LtserveError(Exception):
    """Names what was wrong, its value, and what would work."""


class InvalidRequest(LtserveError):
    """The request is wrong, and sending it again will not help."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code

    def rename(self, names: Mapping[str, str]) -> None:
        """Words the error in the terms of another API, whose request was converted to the one that failed."""
        message = str(self)
        for converted, sent in names.items():
            message = message.replace(f"`{converted}`", f"`{sent}`")
        self.args, self.param = (message,), names.get(self.param or "", self.param)


class NotFound(InvalidRequest):
    """The request names a model, a file or a job that does not exist."""


class TooLarge(LtserveError):
    """The request is over a size limit."""


class Unauthenticated(LtserveError):
    """The key is missing or wrong."""


class Forbidden(LtserveError):
    """The caller may not do this."""


class StorageFailed(LtserveError):
    """The data folder refused a write, as when its disk is full. Nothing has changed."""


class Overloaded(LtserveError):
    """The queue is full. The same request may succeed later."""


class Unavailable(LtserveError):
    """The server is not taking requests: it is starting or shutting down, or its workers keep crashing."""


class TimedOut(LtserveError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"The request was not finished within --request-timeout, {seconds:g} s")


class GenerationFailed(LtserveError):
    """An admitted request could not be finished. Other requests are unharmed."""


def mib(size: int) -> str:
    return f"{math.ceil(size / 2**20)}MiB"


def format_names(names: Collection[str], shown: int = 5) -> str:
    listed = ", ".join(f"{name:.200}" for name in sorted(names)[:shown])
    return listed + (f" and {len(names) - shown} more" if len(names) > shown else "")
