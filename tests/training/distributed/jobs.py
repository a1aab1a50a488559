"""`lt-tune` on examples of uneven length, with plain SGD, so that the first checkpoint shows the first gradient."""

import csv
import random

import safetensors.torch
import torch

from tests.adapters import WORDS, chat, jsonl, preference
from tests.harness import run

RATE = 0.05
SGD = "--optimizer", "sgd", "--lr", RATE, "--schedule", "constant", "--warmup-steps", 0, "--max-grad-norm", 0
TEN_STEPS = "--epochs", 10, "--batch-size", 5, "--checkpoint-steps", 1


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


CHATS = [chat(words(asked, n), words(n, asked)) for asked, n in [(3, 2), (400, 50), (40, 7), (90, 290), (1, 1)]]
PAIRS = [preference(words(30 * n, n), words(n, 1), words(2 * n, 2)) for n in (1, 11, 3, 12, 5)]


def write(rows, path):
    path.write_bytes(jsonl(rows))
    return path


def tune(model, data, out, *options, launcher=("lt-tune",)):
    done = run(*launcher, model, "--data", data, "-o", out, *options)
    assert done.returncode == 0, done.stderr
    return done


def weights(folder):
    (file,) = folder.glob("*model.safetensors")
    return {name: tensor.float() for name, tensor in safetensors.torch.load_file(file).items()}


def column(folder, name):
    with (folder / "metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def first_gradient(start, out):
    before, after = weights(start), weights(out / "checkpoints/step-1")
    assert before.keys() == after.keys()
    return {name: (before[name] - after[name]) / RATE for name in before}


def distance(found, expected):
    """As a share of the norm."""
    assert found.keys() == expected.keys()
    found, expected = (torch.cat([each[name].flatten() for name in expected]).double() for each in (found, expected))
    return float((found - expected).norm() / expected.norm())
