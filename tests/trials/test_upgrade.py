"""The first release, installed with its constraints, stores one of everything. This one opens it all, and goes on."""

import json
import subprocess
import venv

import pytest

from tests.adapters import chats, jsonl
from tests.conftest import ROOT
from tests.harness import compile_package, refusal, run, serving
from tests.samples.record import TUNE, checkpoint, fill
from tests.samples.test_samples import check, check_and_finish_the_paused_job, served
from tests.serving.test_batches import ended, line, submit, wait_for_batch

RELEASE = "fdb66d9"
LINES = 400


@pytest.fixture
def release(tmp_path, monkeypatch):
    """The `bin` folder of the release's environment."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, folder = tmp_path / "source", tmp_path / "env/bin"
    subprocess.run(["git", "clone", "-q", ROOT, source], check=True)
    subprocess.run(["git", "checkout", "-q", RELEASE], cwd=source, check=True)
    venv.create(folder.parent, with_pip=True)
    subprocess.run([folder / "pip", "install", "-q", "-c", "constraints.txt", "."], cwd=source, check=True)
    return folder


def test_what_it_stored_opens_and_its_job_and_batch_go_on(release, tmp_path):
    package, data = tmp_path / "model.pt2", tmp_path / "train.jsonl"
    data.write_bytes(jsonl(chats(8)))
    run(release / "lt-compile", checkpoint(tmp_path / "sample"), "-o", package, "--quant", "int8").check_returncode()
    run(release / "lt-tune", package, "--data", data, "-o", tmp_path / "tuned", *TUNE).check_returncode()
    options = "--data-dir", tmp_path / "data", "--adapter", f"tuned={tmp_path / 'tuned'}"
    with serving(package, *options, launcher=[release / "lt-serve"]) as old:
        expected = fill(old)
        run(release / "lt-admin", "backup", old.url, "-o", tmp_path / "backup.zip").check_returncode()
        body = {"model": "support", "prompt": "Hello", "max_tokens": 200, "ignore_eos": True}
        batch = submit(old, [line(number, **body) for number in range(LINES)])
        assert wait_for_batch(old, batch, lambda now: now.request_counts.completed).status == "in_progress"
        old.process.terminate()
        old.process.wait(60)

    assert "lt-compile" in refusal("lt-serve", package, "--port", 0, "--grpc-port", 0)
    compile_package(package, package)
    run("lt-admin", "restore", tmp_path / "backup.zip", "--data-dir", tmp_path / "restored").check_returncode()
    (tmp_path / "expected.json").write_text(json.dumps(expected))
    with served(tmp_path, "restored") as server:
        check(server, tmp_path)

    del expected["replies"]["/v1/files"], expected["replies"]["/v1/batches"]  # the last batch has added to them
    (tmp_path / "expected.json").write_text(json.dumps(expected))
    with served(tmp_path, "data") as server:
        assert server.openai.batches.retrieve(batch.id).request_counts.completed < LINES
        _, answers, errors = ended(server, batch)
        assert (sorted(int(answer["custom_id"]) for answer in answers), errors) == (list(range(LINES)), [])
        check_and_finish_the_paused_job(server, tmp_path)
