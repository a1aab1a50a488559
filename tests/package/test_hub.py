"""A hub or a proxy that fails, and a hub cache that holds only a part of a model.

`tests/test_install.py` runs this file on the lowest and newest hub client too, so it imports no other test module.
"""

import hashlib
import http.server
import json
import os
import threading
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, errors, file_download, hf_api
from huggingface_hub.utils import _http

from ltserve.package import sources
from ltserve.spec.errors import LtserveError

MODEL, COMMIT = "team/tiny", "a" * 40
FILES = {"config.json": b"{}", "generation_config.json": b'{"top_k": 3}', sources.TEMPLATE: b"{{ messages }}"}
NAMES = [*FILES, "modules.json"]  # the model has no such file


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `FILES`, and fails at the stage and in the way that the server's `fault` names. As a proxy, it refuses."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        stage = "listing" if path.startswith("/api/") else "metadata" if self.command == "HEAD" else "download"
        fault, body = self.server.fault.get(stage), FILES.get(path.rpartition("/")[2])
        if "/revision/" in path:
            body = json.dumps({"id": MODEL, "sha": COMMIT}).encode()
        elif "/tree/" in path:
            body = json.dumps([{"type": "file", "path": name, "size": 1, "oid": name} for name in FILES]).encode()
        if fault == "silence":
            self.server.ended.wait(3)
        elif fault == "error":
            self.send_error(502)
        elif fault == "login page":
            self.reply(200, b"<html>Sign in</html>", {})
        elif fault == "redirect loop":
            self.reply(302, b"", {"Location": self.path})
        elif body is None:
            self.reply(404, b"", {"X-Repo-Commit": COMMIT, "X-Error-Code": "EntryNotFound"})
        elif fault != "hang-up":
            self.reply(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()})

    do_HEAD = do_GET

    def do_CONNECT(self):
        self.send_error(407)

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.ended = {}, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def use(scheme, **environment):
            """Points the client at the mock. It reads its settings on import, and its proxy when it opens a session."""
            endpoint = f"{scheme}://127.0.0.1:{server.server_port}"
            monkeypatch.setattr(constants, "ENDPOINT", endpoint)
            monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
            template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            for name, value in environment.items():
                monkeypatch.setenv(name, value)
            huggingface_hub.close_session()

        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        # The client's retries would otherwise take minutes.
        for module in _http, file_download:
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        use("http")
        server.use = use
        yield server
        server.ended.set()
        server.shutdown()
    huggingface_hub.close_session()


def fetch():
    folder = sources.hub_folder(MODEL, sources.hub_commit(MODEL, None), NAMES)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def fetch_one_by_one(*names):
    """Fills the cache as transformers does, which leaves no list of the commit's files there."""
    for name in names:
        try:
            huggingface_hub.hf_hub_download(MODEL, name)
        except errors.RemoteEntryNotFoundError:
            assert name not in FILES


@pytest.fixture(params=["offline", "proxy", "error"])
def disconnect(request, hub, monkeypatch):
    def cut():
        if request.param == "offline":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        elif request.param == "proxy":
            hub.use("https", HTTPS_PROXY=f"http://127.0.0.1:{hub.server_port}")
        else:
            hub.fault = dict.fromkeys(("metadata", "listing", "download"), "error")

    return cut


@pytest.mark.parametrize("stage", ["metadata", "listing", "download"])
@pytest.mark.parametrize("fault", ["error", "hang-up", "login page", "redirect loop"])
def test_a_failing_hub_ends_in_a_message(hub, stage, fault):
    hub.fault = {stage: fault}
    with pytest.raises(LtserveError, match=MODEL):
        fetch()
    hub.fault = {}
    assert fetch() == FILES


@pytest.mark.parametrize("stage", ["metadata", "listing", "download"])
def test_a_silent_hub_times_out(hub, stage, monkeypatch):
    if stage != "metadata":
        fetch_one_by_one("config.json")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", 0.1)
    hub.fault = {stage: "silence"}
    with pytest.raises(LtserveError, match="Timeout"):
        fetch()


@pytest.mark.parametrize(("scheme", "cause"), [("http", "ProxyError: 407"), ("gopher", "Unknown scheme for proxy")])
def test_a_proxys_error_is_named(hub, scheme, cause):
    hub.use("https", HTTPS_PROXY=f"{scheme}://127.0.0.1:{hub.server_port}")
    with pytest.raises(LtserveError, match=f"{MODEL}.*{cause}.*HTTPS_PROXY"):
        fetch()


@pytest.mark.parametrize("fill", [fetch, lambda: fetch_one_by_one(*NAMES)], ids=["snapshot", "one by one"])
def test_a_whole_cache_needs_no_hub(disconnect, fill):
    fill()
    disconnect()
    assert fetch() == FILES


@pytest.mark.parametrize("missing", ["generation_config.json", sources.TEMPLATE])
def test_a_cache_that_was_filled_in_part_is_refused(disconnect, missing):
    fetch_one_by_one(*(name for name in NAMES if name != missing))
    disconnect()
    with pytest.raises(LtserveError, match=f"whether the model has {missing}, and"):
        fetch()


def test_a_snapshot_that_lacks_a_file_is_refused(disconnect, tmp_path):
    fetch()
    (template,) = tmp_path.rglob(sources.TEMPLATE)
    template.resolve().unlink()
    disconnect()
    with pytest.raises(LtserveError, match=MODEL):
        fetch()


def test_a_whole_cache_shows_no_progress_bar(hub, capsys):
    fetch()
    capsys.readouterr()
    assert fetch() == FILES
    assert "Fetching" not in capsys.readouterr().err


def test_a_partial_cache_is_completed_when_the_hub_answers(hub):
    fetch_one_by_one("config.json")
    assert fetch() == FILES
