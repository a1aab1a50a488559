"""`lt-serve` compiles a source that is not a package once, and again only when its contents change."""

import hashlib
import http.server
import json
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import psutil
import pytest
import torch

from ltserve.host.files import size_on_disk
from tests.checkpoints import make_checkpoint, random_ids, served_logprobs
from tests.harness import BIN, heed_ctrl_c, refusal, serving, wait_until

IDS = random_ids(20)
COMMIT = "a" * 40


@pytest.fixture
def cache(tiny_package, tmp_path):
    """A cache folder with no packages, which shares the kernels and graphs that are already built."""
    (root := tmp_path / "cache").mkdir()
    for shared in ("kernels", "graphs"):
        (root / shared).symlink_to(Path(os.environ["LT_CACHE_DIR"], shared))
    return root


def ask(model, *args, env):
    with serving(model, *args, env=env) as server:
        return served_logprobs(server, IDS), "Writing the weights" in server.log


@pytest.mark.parametrize("through_program", [False, True])
@pytest.mark.slow
def test_retraining_in_place_recompiles_and_nothing_else_does(tiny_folder, tmp_path, cache, through_program):
    model = folder = shutil.copytree(tiny_folder, tmp_path / "weekly")
    if through_program:
        model = tmp_path / "model.py"
        model.write_text(f"import ltserve\ndef build(): return ltserve.from_pretrained({str(folder)!r})")
    env = {"LT_CACHE_DIR": str(cache)}
    with serving(model, env=env, wait=False) as one, serving(model, env=env, wait=False) as two:
        wait_until(lambda: one.status("/live") == 200)
        assert one.status("/health") == 503
        wait_until(lambda: one.status("/health") == two.status("/health") == 200, timeout=200)
        assert (one.log + two.log).count("Writing the weights: done") == 1
        last_week = served_logprobs(one, IDS)

    weights, before = folder / "model.safetensors", (folder / "model.safetensors").stat()
    shutil.copyfile(make_checkpoint(tmp_path / "retrained", seed=1) / weights.name, weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    this_week, compiled = ask(model, env=env)
    assert compiled
    assert not torch.equal(this_week, last_week)
    assert len(list(cache.rglob("*.pt2"))) == 1


@pytest.fixture
def hub(tiny_folder, tmp_path, cache):
    """A mock of the hub's routes that its client needs. `team/tiny` needs a token, and has only the revision `v1`."""

    class Hub(http.server.BaseHTTPRequestHandler):
        def answer(self):
            parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
            status, error, body = 200, "", b""
            if parts[:2] != ["team", "tiny"]:
                status, error = 404, "RepoNotFound"
            elif self.headers["Authorization"] != "Bearer hf_test":
                status, error = 403, "GatedRepo"
            elif parts[3] not in ("v1", COMMIT):
                status, error = 404, "RevisionNotFound"
            elif parts[2] == "tree":
                files = [
                    {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": f.name}
                    for f in tiny_folder.iterdir()
                ]
                body = json.dumps(files).encode()
            else:
                body = (tiny_folder / parts[4]).read_bytes()
            self.send_response(status)
            headers = {"X-Error-Code": error, "X-Repo-Commit": COMMIT, "Content-Length": len(body)}
            for name, value in (headers | {"ETag": hashlib.sha1(body).hexdigest()}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_GET = do_HEAD = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "hf_test",
            "LT_CACHE_DIR": str(cache),
        }
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_hub_model_compiles_once_and_then_needs_no_hub(hub, tiny_server):
    expected = served_logprobs(tiny_server, IDS)
    runs = [
        ask("team/tiny", "--revision", "v1", env=hub.env),
        ask("team/tiny", env=hub.env | {"LT_REVISION": "v1", "PATH": ""}),
    ]
    hub.shutdown()
    hub.server_close()
    runs.append(ask("team/tiny", "--revision", "v1", env=hub.env))
    assert [compiled for _, compiled in runs] == [True, False, False]
    assert all(torch.equal(logprobs, expected) for logprobs, _ in runs)


@pytest.mark.parametrize(
    ("model", "env", "message"),
    [
        ("team/tiny", {"HF_TOKEN": ""}, "team/tiny is gated"),
        ("team/absent", {}, "team/absent is not a local path and was not found on the hub"),
        ("team/tiny", {"LT_REVISION": "v2"}, "has no revision 'v2'"),
        ("team/tiny", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
    ],
)
def test_what_the_hub_will_not_give_is_named(hub, model, env, message):
    assert message in refusal("lt-serve", model, "--port", 0, env=hub.env | env)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_compile_leaves_no_process_or_temporary_file(smol_package, tmp_path, ending):
    process = subprocess.Popen(
        [BIN / "lt-compile", smol_package, "-o", tmp_path / "out.pt2"], stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c
    )
    wait_until(lambda: size_on_disk(tmp_path), timeout=200)  # inside torch's writer
    assert psutil.Process(process.pid).children()
    process.send_signal(ending)
    _, log = process.communicate(timeout=60)  # the pipe closes when the compiler process has gone too
    assert b"Traceback" not in log
    assert not list(tmp_path.iterdir())
