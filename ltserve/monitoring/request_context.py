"""The context of the current request: who sent it, and what the request log will record about it."""

import re
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class RequestContext:
    id: str = ""
    address: str = ""
    file: str | None = None  # the batch's file, if the request is a line of a batch
    began: int = field(default_factory=time.time_ns)
    # These are logged, so they must never hold a user's text.
    model: str | None = None
    version: int | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    breakdown: dict[str, float] = field(default_factory=dict)  # of a generation's time

    @classmethod
    def of(cls, given_id: str | None, address: str) -> "RequestContext":
        usable = given_id and re.fullmatch(r"[A-Za-z0-9_.:=+/-]{1,128}", given_id)
        return cls(given_id if given_id and usable else f"req_{secrets.token_hex(16)}", address)


REQUEST_CONTEXT: ContextVar[RequestContext] = ContextVar("request_context")


def current() -> RequestContext:
    return REQUEST_CONTEXT.get(None) or RequestContext()
