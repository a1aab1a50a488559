"""The shared HTTP client, and the commands that use it, against a mock server."""

import asyncio
import json
import threading
import time
from contextlib import aclosing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ltserve.clients.http import HttpClient
from ltserve.spec.errors import LtserveError
from tests.harness import refusal, run

CHUNKS = [
    {"choices": [{"text": "a\u2028b"}]},
    {"choices": [{"finish_reason": "length"}], "usage": {"prompt_tokens": 3, "completion_tokens": 2}},
]
REPLIES = {
    "/v1/models": (200, '{"data": [{"id": "m"}]}'),
    "/v1/completions": (200, "".join(f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in CHUNKS)),
    "/v1/names/%2E%2E": (200, '{"object": "name"}'),
    "/error": (400, json.dumps({"error": {"message": "bad \x1b[2J"}})),
    "/redirect": (307, "see\n  elsewhere"),
    "/page": (200, "<html>"),
    "/short": (200, "{"),
    "/slow": (200, "[" + " " * 10 + "]"),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers["content-length"] or 0))
        status, text = REPLIES.get(self.path, (404, "")) if self.headers["authorization"] == "Bearer k" else (401, "")
        self.send_response(status)
        self.send_header("content-length", len(text.encode()) + (self.path == "/short"))
        self.send_header("location", "/v1/models")
        self.end_headers()
        for piece in text if self.path == "/slow" else [text]:
            time.sleep(0.1 * (self.path == "/slow"))
            self.wfile.write(piece.encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # a client that times out hangs up
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def get(url, path, key="k", kind=list, **options):
    async def call():
        async with aclosing(HttpClient(url, key, use_proxies=False, **options)) as http:
            return await http.json(kind, "GET", path)

    return asyncio.run(call())


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("/error", {}, r"HTTP 400 from /error: bad \\x1b\[2J"),
        ("/redirect", {}, "HTTP 307 from /redirect: see elsewhere"),
        ("/page", {}, "the reply from /page is not JSON"),
        ("/slow", {"kind": dict}, "the reply from /slow has another form than expected: Expected `object`"),
        ("/short", {}, r"the request to 127.0.0.1:\d+/short failed"),
        ("/slow", {"idle_timeout": 0.01}, "/slow failed: .*Timeout"),
        ("/slow", {"deadline": 0.3}, "no complete reply from /slow within 0.3 s"),
        ("/page", {"key": None}, "HTTP 401"),
        ("/page", {"key": "k\n"}, "the API key has a character that cannot be sent"),
    ],
)
def test_every_failure_is_one_clear_error(url, path, options, message):
    with pytest.raises(LtserveError, match=message):
        get(url, path, **options)


def test_an_idle_timeout_does_not_limit_a_reply_that_keeps_coming(url):
    assert get(url + "/v1/", "/slow", idle_timeout=1) == []


def test_lt_bench_reads_a_stream(url):
    (summary,) = json.loads(run("lt-bench", url, "--api-key", "k", "--json").stdout)["runs"]
    assert (summary["errors"], summary["output_tokens"]) == ({}, 4 * 2)


def test_lt_admin_quotes_the_name_and_leaves_no_file_after_a_failed_backup(url, tmp_path):
    assert json.loads(run("lt-admin", "versions", url, "..", "--admin-key", "k", "--json").stdout) == {"object": "name"}
    assert "HTTP 404" in refusal("lt-admin", "backup", url, "-o", tmp_path / "backup.zip", "--admin-key", "k")
    assert list(tmp_path.iterdir()) == []
