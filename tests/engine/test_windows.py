"""A Gemma 3 with five windowed layers to each full one, at sixteen windows' length."""

import json

import pytest
import torch

from tests.checkpoints import VARIETIES, make_checkpoint, oracle, oracle_logprobs, random_ids, served_logprobs
from tests.compile.test_architectures import agree
from tests.drafting import check_drafts_its_own_tokens
from tests.harness import compile_package, memory_for, run, serving

WINDOW, LENGTH = 64, 1024
TOKEN_BYTES = 2 * 2 * 32 * 2  # in one layer: keys and values, two heads of 32, in float16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    settings = VARIETIES["gemma3_text"] | layers | {"sliding_window": WINDOW, "head_dim": 32}
    return make_checkpoint(tmp_path_factory.mktemp("gemma"), "gemma3_text", **settings)


@pytest.fixture(scope="module")
def package(folder):
    return compile_package(folder, folder / "gemma.pt2")


def test_the_plan_needs_under_a_third_of_the_kv_memory(package):
    plan = json.loads(run("lt-profile", package, "--max-model-len", LENGTH, "--json").stdout)["plan"]
    assert LENGTH * TOKEN_BYTES < plan["processes"]["rank 0"]["kv_in_use"] < 6 * LENGTH * TOKEN_BYTES / 3


@pytest.mark.slow
def test_it_drafts_its_own_tokens(kernels, package):
    with serving(package) as server:
        check_drafts_its_own_tokens(package, server)


def test_a_pool_of_that_size_gives_the_same_bits_and_its_prefix_cache_hits(folder, package):
    ids, seen = random_ids(LENGTH - 4), []
    least = LENGTH // 32 + 5 * 3
    tight = "--memory", memory_for(package, least + 10, max_model_len=LENGTH, max_adapters=0), "--max-adapters", 0
    for options in (), tight:
        with serving(package, "--max-model-len", LENGTH, *options) as server:
            logprobs = served_logprobs(server, ids)
            reply = server.complete(ids, max_tokens=4, temperature=0, logprobs=0, ignore_eos=True)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == LENGTH - 32
            seen.append((logprobs, reply["choices"], server.metric("kv_cache_tokens")))
    assert torch.equal(seen[0][0], seen[1][0]) and seen[0][1] == seen[1][1]
    assert seen[1][2] < 1.25 * LENGTH
    agree(seen[0][0], oracle_logprobs(oracle(folder), ids))
