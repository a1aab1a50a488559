import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import typer
from typer.testing import CliRunner

from ltserve.cli.eval import lt_eval
from ltserve.clients.evaluation import client
from tests.adapters import jsonl


class Foreign(ThreadingHTTPServer):
    """A mock OpenAI-style server. A route maps a request's body to a reply's body, or to a status and a body."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.routes, self.requests = f"http://127.0.0.1:{self.server_port}", {}, []

    def chats(self, answer):
        """`answer` takes the model and the last message's text, and gives a text or a message."""

        def route(body):
            message = answer(body["model"], body["messages"][-1]["content"])
            return {"choices": [{"message": {"content": message} if isinstance(message, str) else message}]}

        self.routes["/v1/chat/completions"] = route

    def handle_error(self, request, client_address):
        """A run that ends early hangs up on its other requests."""
        if not isinstance(sys.exception(), ConnectionError | json.JSONDecodeError):
            super().handle_error(request, client_address)

    def asked(self, path):
        return [body for each, body in self.requests if each == path]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append((self.path, body))
        self.server.authorization = self.headers["authorization"]
        reply = self.server.routes.get(self.path, lambda _: (404, {"error": {"message": "No such route"}}))(body)
        if reply is not None:  # None drops the connection
            status, reply = reply if isinstance(reply, tuple) else (200, reply)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def foreign():
    with Foreign() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Runs the command in this process, which spares each test an interpreter's start and the retry delays."""
    monkeypatch.setattr(client, "RETRY_DELAYS", (0,) * len(client.RETRY_DELAYS))
    monkeypatch.setattr(sys, "path", [*sys.path])
    app = typer.Typer()
    app.command()(lt_eval)

    def invoke(url, rows, *options, model="new"):
        (tmp_path / "data.jsonl").write_bytes(rows if isinstance(rows, bytes) else jsonl(rows))
        arguments = url, "--data", tmp_path / "data.jsonl", "--model", model, *options
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return invoke


@pytest.fixture
def report(evaluate):
    def invoke(*arguments, code=0, **options):
        done = evaluate(*arguments, "--json", **options)
        assert done.exit_code == code, done.stderr
        return json.loads(done.stdout)

    return invoke


@pytest.fixture
def failure(evaluate):
    def invoke(*arguments, **options):
        done = evaluate(*arguments, **options)
        assert (done.exit_code, done.stdout) == (2, ""), done.stderr
        return done.stderr

    return invoke
