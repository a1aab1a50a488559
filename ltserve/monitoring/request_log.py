"""Logs a JSON line, and optionally a span, for each request. Neither has a user's text: no body, path or message."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec

from ltserve.monitoring.request_context import RequestContext
from ltserve.spec.errors import LtserveError

Entry = dict[str, Any]

_OPTIONAL_FIELDS = "model", "version", "input_tokens", "output_tokens", "error"
log = logging.getLogger("ltserve.requests")


class RequestLog:
    def __init__(self, *, logged: bool, otlp_endpoint: str | None) -> None:
        self._logged = logged
        self._trace = _tracer(otlp_endpoint) if otlp_endpoint else None

    def record(
        self, context: RequestContext, protocol: str, route: str | None, status: int | str, parent: str | None
    ) -> None:
        """Records a finished request. `parent` is the W3C `traceparent` header that came with it."""
        if not (self._logged or self._trace):
            return
        entry = {
            "time": datetime.now(UTC),
            "request_id": context.id,
            "client": context.address,
            "protocol": protocol,
            "route": route,
            "status": status,
            "seconds": round((time.time_ns() - context.began) / 1e9, 4),
        }
        entry |= {name: value for name in _OPTIONAL_FIELDS if (value := getattr(context, name))}
        entry |= context.breakdown
        if self._trace:
            entry["trace_id"] = self._trace(entry, context.began, parent)
        if self._logged:
            log.info("%s", msgspec.json.encode(entry).decode())


def _tracer(endpoint: str) -> Callable[[Entry, int, str | None], str]:
    if not endpoint.startswith(("http://", "https://")):
        raise LtserveError(f"--otlp-traces-endpoint is {endpoint!r}; give a URL like http://localhost:4318/v1/traces")
    try:
        from ltserve.monitoring.traces import Traces
    except ImportError as error:
        raise LtserveError(f"--otlp-traces-endpoint needs the `otel` extra: pip install '.[otel]' ({error})") from None
    return Traces(endpoint).add
