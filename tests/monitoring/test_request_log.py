"""Request ids, the log and the traces."""

import json
import queue
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.adapters import chats, latest_step, start_job
from tests.harness import BIN, serving, wait_until
from tests.serving.wire import CHAT, COMPLETIONS, ROUTES

SECRET = "my-own-words"


def entry(server, request_id):
    return json.loads(wait_until(lambda: next((line for line in server.log.splitlines() if request_id in line), None)))


def test_each_request_has_an_id_and_a_line_without_its_text(tiny_server):
    request = {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 3, "ignore_eos": True, "user": SECRET}
    streamed = tiny_server.http.post(CHAT, json=request | {"stream": True}, headers={"x-request-id": "ours-1"})
    assert streamed.headers["x-request-id"] == "ours-1"
    expected = {"route": f"POST {CHAT}", "status": 200, "model": tiny_server.model, "output_tokens": 3}
    assert entry(tiny_server, "ours-1").items() >= expected.items()
    for refused in (
        tiny_server.http.post(CHAT, json=request | {"temperature": SECRET}, headers={"x-request-id": f'" {SECRET}'}),
        tiny_server.http.get(f"/v1/models/{SECRET}"),
        tiny_server.http.get(f"/{SECRET}"),
    ):
        assert re.fullmatch(r"req_\w{32}", request_id := refused.headers["x-request-id"])
        assert entry(tiny_server, request_id)["status"] == refused.status_code >= 400
    assert SECRET not in tiny_server.log
    assert "model" not in entry(tiny_server, tiny_server.http.get("/v1/files").headers["x-request-id"])


def test_a_line_says_where_the_time_went(tiny_package):
    def timed(name, **options):
        body = {"prompt": [5] * 100, "max_tokens": 300, "ignore_eos": True} | options
        server.http.post("/v1/completions", json=body, headers={"x-request-id": name}).raise_for_status()
        line = entry(server, name)
        stages = line["queue_seconds"] + line["prefill_seconds"] + line["decode_seconds"]
        assert line["training_seconds"] < stages <= line["seconds"] + 0.001
        return line

    with serving(tiny_package, "--max-num-seqs", 1, "--speculate", "off") as server:
        first, queued = timed("first-1"), timed("queued-1", n=3)
        assert (first["cached_tokens"], first["preemptions"], first["training_seconds"]) == (0, 0, 0)
        assert queued["cached_tokens"] == 96
        assert queued["queue_seconds"] > queued["prefill_seconds"] > 0  # the last choice waits for the other two
        job = start_job(server, chats(400), n_epochs=50, checkpoint_steps=10_000)
        wait_until(lambda: latest_step(server, job))
        assert timed("beside-1")["training_seconds"] > 0


@pytest.mark.slow
def test_a_log_that_nobody_reads_stops_nothing(tiny_package):
    with subprocess.Popen(
        [BIN / "lt-serve", tiny_package, "--port=0", "--grpc-port=0"], stderr=subprocess.PIPE
    ) as process:
        try:
            url = next(filter(None, (re.search(rb"http://[^,]+", line) for line in process.stderr)))[0].decode()
            with httpx.Client(base_url=url, trust_env=False, headers={"x-request-id": "a" * 128}) as client:
                assert all(client.get("/v1/models").is_success for _ in range(400))  # twice what a pipe holds
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


@pytest.mark.slow
def test_a_span_joins_the_callers_trace(tiny_package):
    exports = queue.Queue()

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            exports.put(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        options = "--no-log-requests", "--otlp-traces-endpoint", f"http://127.0.0.1:{collector.server_port}/v1/traces"
        with serving(tiny_package, *options, env={"OTEL_BSP_SCHEDULE_DELAY": "50", "NO_PROXY": "*"}) as server:
            parent = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
            server.http.post(COMPLETIONS, json={"prompt": SECRET, "max_tokens": 2, "ignore_eos": True}, headers=parent)
            export = exports.get(timeout=30)
            assert "request_id" not in server.log
    (span,) = ExportTraceServiceRequest.FromString(export).resource_spans[0].scope_spans[0].spans
    assert (span.name, span.trace_id, span.parent_span_id) == (f"POST {COMPLETIONS}", b"\xab" * 16, b"\xcd" * 8)
    values = {each.key: each.value for each in span.attributes}
    assert values["gen_ai.usage.output_tokens"].int_value == 2
    assert values["ltserve.prefill_seconds"].double_value > 0
    assert SECRET.encode() not in export


def test_the_openapi_document_has_every_route_and_its_bounds(tiny_server):
    document = tiny_server.http.get("/openapi.json").json()
    listed = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    assert listed == {(method, path.replace(":path", "")) for method, path in ROUTES}
    assert document["components"]["schemas"]["ChatParams"]["properties"]["n"]["maximum"] == 128
