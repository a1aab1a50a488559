"""The worker's graphs and sampler, called directly."""

import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from ltserve.package.reader import Package
from ltserve.spec.request import Sampling
from ltserve.spec.step import SampleRequest
from ltserve.worker import sampling
from ltserve.worker.graphs import Graphs
from ltserve.worker.pages import Pages
from tests.harness import compile_package, serving


def test_inputs_that_a_graph_would_misread_never_reach_it(kernels, tiny_package):
    assert os.environ["AOTI_RUNTIME_CHECK_INPUTS"] == "1"
    package = Package.open(tiny_package)
    graphs = Graphs(package)
    pages, most = Pages(graphs.rank.cache, 1).tensors, graphs.native.max_tokens
    two, wide = torch.zeros(2, dtype=torch.int32), torch.zeros(2, 4, dtype=torch.int32)
    too_many = torch.zeros(most + 1, dtype=torch.int32)
    assert graphs.forward(two, two, two, [wide], pages).shape == (2, 64)
    for inputs, message in [
        ((two, two, two, [wide[:, :2]]), r"tables must be contiguous .* strides \(4, 1\)"),
        ((two.long(), two, two, [wide]), "ids must be contiguous torch.int32"),
        ((two, two[:1], two, [wide]), r"positions must be .* shape \(2,\)"),
        ((two[:0], two[:0], two[:0], [wide]), f"1 to {most} rows, not 0"),
        ((too_many, too_many, too_many, [wide]), f"1 to {most} rows, not {most + 1}"),
    ]:
        with pytest.raises(ValueError, match=message):
            graphs.forward(*inputs, pages)


def test_bias_penalties_and_bans_apply_in_order():
    logits = np.array([2, -2, 2, 2, 2, 2], np.float32)
    settings = Sampling({0: 4, 4: -1}, repetition_penalty=2, frequency_penalty=0.25, presence_penalty=0.5)
    sampling.adjust(logits, SampleRequest(settings, None, [0, 1, 2, 2, 3, 2, 4], 3, banned=[5], banned_until=7), 6)
    assert logits.tolist() == [(2 + 4) / 2, -2 * 2, 2 / 2 - 2 * 0.25 - 0.5, 2 / 2 - 0.25 - 0.5, 2 - 1, -np.inf]


def test_a_suppressed_token_is_never_sampled_and_keeps_its_logprob(kernels, tiny_package):
    logits = torch.tensor([0.0, 50, 30, 40]).repeat(3, 1)
    settings = [Sampling({1: 100}, (1, 3), temperature=0), Sampling(suppress_tokens=(1, 3)), Sampling()]
    rows = [(SampleRequest(each, logprobs=1), 0, 0) for each in settings]
    sampled = sampling.sample(Graphs(Package.open(tiny_package)), logits, rows)
    assert [(token, score.top[0][0]) for token, score in sampled] == [(2, 1), (2, 1), (1, 1)]


def test_random_numbers_are_uniform_and_depend_on_seed_choice_and_position():
    draws = [
        sampling.noise_key(Sampling(seed=s, choice=c), p) for s in range(-5, 5) for c in range(10) for p in range(100)
    ]
    assert len(set(draws)) == len(draws)
    assert np.abs(np.histogram(draws, 10, (0, 2**53))[0] - 1000).max() < 120  # four standard deviations


@pytest.mark.slow
def test_a_request_that_overflows_fails_alone_and_poisons_nothing(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "overflowing")
    held = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    held["model.embed_tokens.weight"][1000] = 1e25
    safetensors.torch.save_file(held, folder / "model.safetensors")
    healthy = {"prompt": [50] * 40, "max_tokens": 0, "echo": True, "logprobs": 0}
    with serving(compile_package(folder, tmp_path / "overflowing.pt2")) as server:
        before = server.complete(**healthy)["choices"]
        response = server.http.post("/v1/completions", json={"model": server.model, "prompt": [60] * 40 + [1000] * 40})
        assert response.status_code == 500
        assert "NaN" in response.json()["error"]["message"]
        assert server.complete([60] * 40, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert server.complete(**healthy)["choices"] == before
        assert server.metric("worker_restarts_total") == server.metric("kv_cache_usage_perc") == 0
