"""What earlier releases stored opens whole in this one, and what they offered is still there."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.adapters import WEIGHTS, events_of, finish
from tests.checkpoints import served_logprobs
from tests.harness import compile_package, run, serving
from tests.samples.record import IDS, TUNE
from tests.samples.surface import RECORDED, surface
from tests.serving.wire import post


@pytest.fixture(scope="module", params=sorted(Path(__file__).parent.glob("*.zip")), ids=lambda path: path.stem)
def sample(request, tmp_path_factory):
    shutil.unpack_archive(request.param, folder := tmp_path_factory.mktemp("sample"))
    compile_package(folder / "model.pt2", folder / "model.pt2")
    return folder


def test_the_public_surface_only_grows_and_on_purpose(tiny_server):
    assert surface(tiny_server.url) == RECORDED


def has(now, then):
    """A later release may add fields."""
    if isinstance(then, dict):
        return all(key in now and has(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(has, now, then))
    return now == then


def served(sample, data):
    return serving(sample / "model.pt2", "--data-dir", sample / data, "--adapter", f"tuned={sample / 'tuned'}")


def check(server, sample):
    expected = json.loads((sample / "expected.json").read_text())
    for path, reply in expected["replies"].items():
        assert has(server.http.get(path).json(), reply), path
    for model, logprobs in expected["logprobs"].items():
        # Another instruction set may round an activation to the next integer.
        assert (served_logprobs(server, IDS, model=model) - torch.tensor(logprobs)).abs().mean() < 0.01
    (version,) = server.http.get("/v1/names/support").json()["versions"]
    assert (version["author"], version["note"]) == ("weekly", "first")
    return expected


def check_and_finish_the_paused_job(server, sample):
    job = finish(server, server.jobs.resume(check(server, sample)["paused"]))
    steps = [event.data["step"] for event in events_of(server, job) if event.data and "train_loss" in event.data]
    assert steps == list(range(1, 201))


def test_a_package_and_its_data_folder(sample):
    with served(sample, "data") as server:
        check_and_finish_the_paused_job(server, sample)


@pytest.mark.slow
def test_a_backup(sample):
    run("lt-admin", "restore", sample / "backup.zip", "--data-dir", sample / "restored").check_returncode()
    with served(sample, "restored") as server:
        check(server, sample)


@pytest.mark.slow
def test_a_finished_run_is_known_as_the_same_job(sample):
    before = (sample / "tuned" / WEIGHTS).read_bytes()
    done = run("lt-tune", sample / "model.pt2", "--data", sample / "train.jsonl", "-o", sample / "tuned", *TUNE)
    assert done.returncode == 0, done.stderr
    assert (sample / "tuned" / WEIGHTS).read_bytes() == before


@pytest.mark.slow
def test_a_tensor_model(sample):
    with serving(compile_package(sample / "net.pt2", sample / "net.pt2")) as server:
        x = {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [10, 100]}
        assert post(server, "/v2/models/net/infer", inputs=[x])["outputs"][0]["data"] == [321]
