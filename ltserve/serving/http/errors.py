"""Every failure, in OpenAI's error shape, or under /v2 in the Open Inference Protocol's."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from ltserve.monitoring import request_context
from ltserve.spec.errors import (
    Forbidden,
    InvalidRequest,
    LtserveError,
    NotFound,
    Overloaded,
    StorageFailed,
    TimedOut,
    TooLarge,
    Unauthenticated,
    Unavailable,
)

log = logging.getLogger("ltserve")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body. An error that was not written for users goes to the log instead."""
    message, param, code = str(error), None, None
    match error:
        case InvalidRequest():
            status, param, code = 404 if isinstance(error, NotFound) else 400, error.param, error.code
        case HTTPException():
            status, message = error.status_code, error.detail
        case Unauthenticated():
            status, code = 401, "invalid_api_key"
        case Forbidden():
            status = 403
        case TooLarge():
            status = 413
        case Overloaded():
            status, code = 429, "overloaded"
        case Unavailable():
            status, code = 503, "unavailable"
        case TimedOut():
            status, code = 504, "timeout"
        case StorageFailed():
            status, code = 507, "storage_failed"
        case LtserveError():
            status = 500
        case _:
            log.error("The request %s failed unexpectedly", request_context.current().id, exc_info=error)
            status, message = 500, "Internal error; the server's log has the details"
    kind = "server_error" if status >= 500 else _TYPES.get(status, "invalid_request_error")
    request_context.current().error = code or kind
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception, path: str = "") -> Response:
    status, body = describe(error)
    if f"{path}/".startswith("/v2/"):
        body = {"error": body["error"]["message"]}
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        headers = error.headers
    elif isinstance(error, Unauthenticated):
        headers = {"www-authenticate": "Bearer"}
    elif isinstance(error, Overloaded | Unavailable):
        headers = {"retry-after": "1"}
    return Response(msgspec.json.encode(body), status, headers, "application/json")
