"""Replicas that come and go = one rank."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from examples.replicas import Cluster
from tests.conftest import ROOT
from tests.harness import BIN, refusal
from tests.training.distributed.jobs import CHATS, column, tune, write

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("more", ["", "--full --dp 2 --shard weights"])
def test_a_killed_replica_heals_and_the_losses_are_one_ranks(tiny_folder, tmp_path, more):
    data = write(
        CHATS * 40 + CHATS[:1], tmp_path / "train.jsonl"
    )  # an epoch ends with a step that only one has a part in
    options = "--epochs", "10", "--batch-size", "5", "--lr", "1e-4", *more.split()
    argv = [sys.executable, ROOT / "examples/replicas.py", tiny_folder, data, tmp_path, *options]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "Traceback" not in done.stdout, done.stdout + done.stderr
    assert done.stdout.count("410 steps, each once") == 3
    tune(tiny_folder, data, tmp_path / "alone", *options)
    assert column(tmp_path / "c", "train_loss") == pytest.approx(column(tmp_path / "alone", "train_loss"), rel=1e-2)


def test_a_replica_with_other_settings_is_turned_away_alone(tiny_folder, tmp_path):
    data = write(CHATS * 40, tmp_path / "train.jsonl")
    command = [BIN / "lt-tune", tiny_folder, "--data", data, "--epochs", "10", "--batch-size", "5"]
    with ExitStack() as stack:
        cluster = Cluster(command, tmp_path, stack)
        replicas = [cluster.start(name) for name in "ab"]
        cluster.wait_for(r"b: Step")
        command += "--lr", "0.001"
        assert cluster.start("other").wait(300) == 1
        assert all(replica.poll() is None for replica in replicas)
        assert [replica.wait(600) for replica in replicas] == [0, 0]
    assert column(tmp_path / "a", "train_loss") == column(tmp_path / "b", "train_loss")
    assert not list((tmp_path / "other").glob("*.safetensors"))


def test_a_lighthouse_that_does_not_answer_is_named(tiny_folder, tmp_path):
    data = write(CHATS, tmp_path / "train.jsonl")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        options = "--lighthouse", address, "--replica-timeout", 2
        assert address in refusal("lt-tune", tiny_folder, "--data", data, "-o", tmp_path / "out", *options)
