"""The example of a user's own decoder matches transformers' GPT-2."""

import shutil

import pytest
import torch

from tests.adapters import finish, start_job
from tests.checkpoints import oracle, oracle_logprobs, served_logprobs
from tests.conftest import ROOT
from tests.harness import compile_package, serving

EXAMPLE = ROOT / "examples/gpt2.py"
TEXT = "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote the weather in his book. " * 4


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    program = shutil.copy(EXAMPLE, tmp_path_factory.mktemp("gpt2") / "model.py")
    package = compile_package(program, program.with_name("gpt2.pt2"))
    program.unlink()
    return package


@pytest.fixture(scope="module")
def model():
    return oracle("distilbert/distilgpt2")


def scores(server, **options):
    ids = server.http.post("/tokenize", json={"prompt": TEXT}).json()["tokens"]
    return ids, served_logprobs(server, ids, **options)


def learns(server):
    rows = [{"prompt": f"Question {i}:", "completion": " purple giraffe"} for i in range(16)]
    job = finish(server, start_job(server, rows, learning_rate=0.005, n_epochs=4, batch_size=4))
    reply = server.complete("Question 99:", model=job.fine_tuned_model, temperature=0, max_tokens=8)
    return reply["choices"][0]["text"] == " purple giraffe"


def test_it_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 100


@pytest.mark.slow
def test_without_its_source_it_is_served_and_tuned(package, model):
    with serving(package) as server:
        ids, ours = scores(server)
        assert (ours - oracle_logprobs(model, ids)).abs().max() < 0.05  # its matrices and its KV are rounded to f16
        assert learns(server)


@pytest.mark.slow
def test_without_its_source_it_is_rebuilt_quantized_and_split(package, model, tmp_path):
    with serving(compile_package(package, tmp_path / "split.pt2", "--quant", "int8", "--tp", 2)) as server:
        ids, ours = scores(server)
        torch.testing.assert_close(ours.mean(), oracle_logprobs(model, ids).mean(), rtol=0.03, atol=0)
        assert learns(server)
