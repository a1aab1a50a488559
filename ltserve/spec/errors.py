"""Errors whose message is written for the user: commands print it without a traceback, servers send it."""


class LtserveError(Exception):
    """Names what was wrong, its value, and what would work."""


class InvalidRequest(LtserveError):
    """The request is at fault, and sending it again will not help."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class Overloaded(LtserveError):
    """The queue is full. The same request may succeed later."""


class Unavailable(LtserveError):
    """The server is not taking requests: it is starting, shutting down, or has lost its worker for good."""


class GenerationFailed(LtserveError):
    """An admitted request could not be finished. Other requests are unharmed."""
