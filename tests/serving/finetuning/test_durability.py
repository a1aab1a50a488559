"""What the data folder keeps through kills, restarts, a full disk and a change of base."""

import contextlib
import random
import resource
import sqlite3
import time

import openai
import psutil
import pytest

from tests.adapters import chats, download, events_of, finish, jsonl, latest_step, start_job, upload, wait_for
from tests.checkpoints import make_checkpoint
from tests.harness import compile_package, refusal, serving, wait_until
from tests.serving import wire

# With a checkpoint at each step, most of the job's time goes on writes for a kill to interrupt.
SETTINGS = {"n_epochs": 8, "batch_size": 4, "learning_rate": 0.02, "dropout": 0.1, "checkpoint_steps": 1}


def outcome(server, job):
    job = finish(server, job)
    checkpoints = server.openai.fine_tuning.jobs.checkpoints.list(job.id, limit=100)
    names = [job.fine_tuned_model, *(checkpoint.fine_tuned_model_checkpoint for checkpoint in checkpoints)]
    versions = {model.id: model.system_fingerprint for model in server.openai.models.list()}
    steps = [(event.data["step"], event.data["train_loss"]) for event in events_of(server, job) if event.data]
    return [versions[name] for name in names], steps, server.openai.files.content(job.result_files[0]).read()


@pytest.mark.slow
def test_kills_at_any_moment_change_nothing(tiny_package, tmp_path):
    rng, job = random.Random(0), None
    for step in 0, 3, 12, 25:
        with serving(tiny_package, "--data-dir", tmp_path) as server:
            job = job or start_job(server, chats(40), **SETTINGS)
            wait_until(lambda: latest_step(server, job) >= step)  # noqa: B023
            time.sleep(rng.random() / 50)
    with serving(tiny_package, "--data-dir", tmp_path) as server:
        wait_until(lambda: latest_step(server, job) >= 45)
        server.worker().kill()
        assert outcome(server, job) == outcome(server, start_job(server, chats(40), **SETTINGS))
        notes = " ".join(event.message for event in events_of(server, job))
        assert notes.count("Resuming after step") >= 3
        assert "The worker crashed" in notes
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.slow
def test_sigterm_leaves_a_resume_point_that_outlives_a_mistaken_restart(tiny_package, tmp_path):
    with serving(tiny_package, "--data-dir", tmp_path) as server:
        job = start_job(server, chats(200), n_epochs=50, checkpoint_steps=10_000)
        reached = wait_until(lambda: latest_step(server, job))
        server.process.terminate()
        assert server.process.wait(30) == 0
    (template := tmp_path / "other.jinja").write_text("{% for m in messages %}{{ m.content }} {% endfor %}")
    small = "--max-lora-rank", 4, "--max-adapters", 1, "--max-lora-rank"
    for *options, message in small, ("--chat-template", template, "template"):
        with serving(tiny_package, "--data-dir", tmp_path, *options) as server:
            if "--chat-template" in options:
                server.openai.fine_tuning.jobs.resume(job.id)
            wait_for(server, job, ["paused"])
            assert message in events_of(server, job)[-1].message
    with serving(tiny_package, "--data-dir", tmp_path) as server:
        server.openai.fine_tuning.jobs.resume(job.id)
        (note,) = wait_until(lambda: [e.message for e in events_of(server, job) if e.message.startswith("Resuming")])
        assert int(note.split()[-1]) >= reached


@contextlib.contextmanager
def full_disk(pid, size):
    """A limit on the size of files fails a write as a full disk does, and needs no privilege."""
    process = psutil.Process(pid)
    before = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    yield
    process.rlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.slow
def test_a_full_disk_fails_the_job_and_damages_nothing(tiny_package, tmp_path):
    with serving(tiny_package, "--data-dir", tmp_path) as server:
        earlier = finish(server, start_job(server, chats(4), n_epochs=1))
        answer = server.complete("Hi", model=earlier.fine_tuned_model, seed=0)["choices"]
        with full_disk(server.worker().pid, 20_000):
            unsaved = wait_for(server, start_job(server, chats(4), n_epochs=1))
        unrecorded = start_job(server, chats(200), n_epochs=50)
        wait_until(lambda: latest_step(server, unrecorded))
        with full_disk(server.process.pid, 20_000):
            unrecorded = wait_for(server, unrecorded)
            with pytest.raises(openai.APIStatusError, match="507"):
                upload(server.openai, jsonl(chats(400)))
            assert server.complete("Hi", model=earlier.fine_tuned_model, seed=0)["choices"] == answer
        for job in unsaved, unrecorded:
            assert job.status == "failed"
            assert "written" in job.error.message
        finish(server, start_job(server, chats(4), n_epochs=1))
    with serving(tiny_package, "--data-dir", tmp_path) as server:
        assert [job.status for job in server.openai.fine_tuning.jobs.list()] == [
            "succeeded",
            "failed",
            "failed",
            "succeeded",
        ]
        assert server.complete("Hi", model=earlier.fine_tuned_model, seed=0)["choices"] == answer


def test_a_folder_has_one_owner_and_a_version(tiny_package, tmp_path):
    with serving(tiny_package, "--data-dir", tmp_path):
        assert "another server" in refusal("lt-serve", tiny_package, "--port", 0, "--data-dir", tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "ltserve.db")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "data format 99" in refusal("lt-serve", tiny_package, "--port", 0, "--data-dir", tmp_path)


@pytest.mark.slow
def test_an_adapter_knows_its_base_in_any_format(tiny_folder, tiny_package, tmp_path):
    data = "--data-dir", tmp_path / "data"
    with serving(tiny_package, *data) as server:
        job = finish(server, start_job(server, chats(4), n_epochs=1))
        name, folder = job.fine_tuned_model, download(server, job, tmp_path / "adapter")
        unfinished = start_job(server, chats(200), n_epochs=50)

    other = compile_package(make_checkpoint(tmp_path / "other", seed=1), tmp_path / "other.pt2")
    assert "another base model" in refusal("lt-serve", other, "--port", 0, "--adapter", f"a={folder}")
    assert "another base model" in refusal("lt-compile", other, "--merge", folder, "-o", tmp_path / "merged.pt2")
    with serving(other, *data, "--adapter-dir", tmp_path) as server:
        error = wire.refusal(server.http.post(wire.COMPLETIONS, json={"model": name, "prompt": "Hi"}))
        assert "another base model" in error["message"]
        assert wait_for(server, unfinished, ["paused"])
        wire.post(server, "/v1/load_lora_adapter", lora_name="a", lora_path=name, allow_base_mismatch=True)
        assert server.complete("Hi", model="a")["choices"]

    with serving(compile_package(tiny_package, tmp_path / "nvfp4.pt2", "--quant", "nvfp4"), *data) as server:
        further = finish(server, start_job(server, chats(40), model=name, n_epochs=2, batch_size=4, learning_rate=0.02))
        first, *_, last = (event.data["train_loss"] for event in events_of(server, further) if event.data)
        assert last < first / 2
