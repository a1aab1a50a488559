"""`lt-tune`."""

import json
import re
import shutil
import signal
import subprocess

import pytest
import torch

from tests.adapters import WEIGHTS, chat, chats, download, finish, jsonl, latest_step, start_job, tensors
from tests.checkpoints import random_ids, served_logprobs
from tests.harness import BIN, refusal, run, serving, wait_until

SETTINGS = "--epochs", 12, "--batch-size", 4, "--lr", 0.02, "--seed", 7, "--checkpoint-steps", 10


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "train.jsonl").write_bytes(jsonl(chats(40)))
    return path


def test_an_interrupted_run_resumes_and_gives_the_servers_adapter(tiny_package, tiny_server, data, tmp_path):
    out = tmp_path / "out"
    arguments = [tiny_package, "--data", data, "-o", out, *SETTINGS]
    for number, step in (signal.SIGKILL, 20), (signal.SIGINT, 50):
        with subprocess.Popen([BIN / "lt-tune", *map(str, arguments)]) as process:
            wait_until((out / f"checkpoints/step-{step}" / WEIGHTS).exists, 120)
            process.send_signal(number)
            assert process.wait(30) != 0
    assert not (out / WEIGHTS).exists()
    done = run("lt-tune", *arguments, "--threads", 1)
    assert done.returncode == 0, done.stderr
    assert "Resuming after step" in done.stderr
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")

    job = start_job(tiny_server, chats(40), n_epochs=12, batch_size=4, learning_rate=0.02, checkpoint_steps=10)
    served = download(tiny_server, finish(tiny_server, job), tmp_path / "served")
    torch.testing.assert_close(tensors(out), tensors(served), rtol=0, atol=0)

    before = (out / WEIGHTS).read_bytes()
    assert "--overwrite" in refusal("lt-tune", *arguments, "--rank", 4)
    assert "starts from" in refusal("lt-tune", *arguments, "--adapter", out / "checkpoints/step-20", "--overwrite")
    assert (out / WEIGHTS).read_bytes() == before
    assert run("lt-tune", *arguments, "--rank", 4, "--epochs", 1, "--overwrite").returncode == 0
    assert {min(tensor.shape) for tensor in tensors(out).values()} == {4}


def test_a_url_trains_in_that_server(tiny_server, tmp_path):
    rows = [[turn["content"] for turn in each["messages"]] for each in chats(40)]
    (table := tmp_path / "week 1.csv").write_text("".join(f"{a};{b}\n" for a, b in [("Ticket", "Queue"), *rows]))
    arguments = tiny_server.url, "--data", table, "--columns", "prompt=Ticket,completion=Queue", *SETTINGS
    done = run("lt-tune", *arguments)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"Step (\d+)/120", done.stderr) == [str(step) for step in range(6, 121, 6)]
    job = start_job(tiny_server, chats(40), n_epochs=12, batch_size=4, learning_rate=0.02, checkpoint_steps=10)
    models = done.stdout.strip(), finish(tiny_server, job).fine_tuned_model
    assert torch.equal(*(served_logprobs(tiny_server, random_ids(20), model=model) for model in models))

    files = tiny_server.openai.files.list().data
    assert "week 0" in refusal("lt-tune", *arguments, "--base", "week 0")
    assert tiny_server.openai.files.list().data == files
    assert "Ticket" in refusal("lt-tune", tiny_server.url, "--data", table)
    assert "--output does not apply" in refusal("lt-tune", *arguments, "-o", tmp_path)


@pytest.mark.slow
def test_a_servers_job_is_followed_through_a_restart(tiny_package, data, tmp_path):
    options = "--data-dir", tmp_path / "data"
    with serving(tiny_package, *options) as first:
        arguments = first.url, "--data", data, "--epochs", "50", "--batch-size", "4"
        process = subprocess.Popen([BIN / "lt-tune", *arguments], stdout=subprocess.PIPE, text=True)
        wait_until(lambda: any(latest_step(first, job) for job in first.jobs.list()))
    assert process.poll() is None
    with serving(tiny_package, *options, "--port", first.url.rpartition(":")[2], wait=False):
        assert process.communicate(timeout=300)[0].startswith("ft:")


def test_a_dry_run_shows_what_is_masked_and_needs_no_compiler(tiny_folder, tmp_path):
    (tmp_path / "one.jsonl").write_bytes(jsonl([chat("Ping", "[b]Pong")]))
    done = run("lt-tune", tiny_folder, "--data", tmp_path / "one.jsonl", "--dry-run", env={"CXX": "/no/such"})
    assert done.returncode == 0, done.stderr
    assert "JSONL that holds chats, with the chat template" in done.stderr.splitlines()[0]
    _, masked, trained, lengths, duplicates, time = done.stdout.splitlines()
    assert re.match(r"Lengths: (\d+) tokens at least, \1 at the median", lengths)
    assert duplicates.startswith("Duplicates: 0 examples")
    assert re.match(r"Time: \d+ steps, which would take about \d+ s", time)
    assert masked.endswith(r"Ping<|im_end|>\n<|im_start|>assistant\n'")
    assert trained == "  trained '[b]Pong<|im_end|>'"


def test_a_run_that_never_began_leaves_its_folder_free(tiny_package, data, tmp_path):
    arguments = tiny_package, "--data", data, "-o", tmp_path / "out", "--epochs", 1
    assert "--train-memory" in refusal("lt-tune", *arguments, "--train-memory", "1MiB")
    assert run("lt-tune", *arguments, "--rank", 4).returncode == 0


def test_long_examples_are_trained_on_whole(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "long")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    (data := tmp_path / "long.jsonl").write_bytes(jsonl([*[chat("red " * 6000, "yes")] * 9, chat("red", "yes")]))
    assert re.search(
        r"10 examples, \d+ tokens, 20 of them trained on, 0 cut",
        run("lt-tune", folder, "--data", data, "--dry-run").stderr,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--epochs", "0"], "--epochs cannot be 0"),
        (["--lr", "fast"], "--lr cannot be fast"),
        (["--max-length", "9000"], "context is 2048"),
        (["--target-modules", "q_proj,nope"], "'nope'"),
        (["--method", "dpo"], "line 1: "),
    ],
)
def test_bad_input_is_refused(tiny_package, data, tmp_path, arguments, message):
    assert message in refusal("lt-tune", tiny_package, "--data", data, "-o", tmp_path / "out", *arguments)
