"""Exports OpenTelemetry spans from a background thread. The SDK also reads its usual `OTEL_*` variables."""

import os
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

EXPORT_SECONDS = 2  # so that a collector which is down does not hold up the server's exit

_ATTRIBUTES = {
    "request_id": "ltserve.request_id",
    "client": "client.address",
    "model": "gen_ai.request.model",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "error": "error.type",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "preemptions": "ltserve.preemptions",
    **{f"{stage}_seconds": f"ltserve.{stage}_seconds" for stage in ("queue", "prefill", "decode", "training")},
}
_STATUS = {"http": "http.response.status_code", "grpc": "rpc.response.status_code"}


class Traces:
    def __init__(self, endpoint: str) -> None:
        provider = TracerProvider(resource=Resource.create({"service.name": os.getenv("OTEL_SERVICE_NAME", "ltserve")}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=EXPORT_SECONDS)))
        self._tracer = provider.get_tracer("ltserve")

    def add(self, entry: dict[str, Any], began: int, parent: str | None) -> str:
        """Adds a span for a request that has just ended, and returns its trace id."""
        names = _ATTRIBUTES | {"status": _STATUS[entry["protocol"]]}
        span = self._tracer.start_span(
            entry["route"] or entry["protocol"],
            TraceContextTextMapPropagator().extract({"traceparent": parent or ""}),
            SpanKind.SERVER,
            {names[key]: value for key, value in entry.items() if key in names},
            start_time=began,
        )
        if "error" in entry:
            span.set_status(StatusCode.ERROR)
        span.end()
        return f"{span.get_span_context().trace_id:032x}"
