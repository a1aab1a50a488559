"""Ours = transformers in float32, through the commands."""

import json

import pytest
import torch
import transformers

from tests.checkpoints import make_checkpoint, oracle, oracle_logprobs, random_ids, served_logprobs
from tests.conftest import ROOT
from tests.harness import SMOL, compile_package, serving

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIETIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "qwen2": {"num_key_value_heads": 1, "hidden_size": 48, "vocab_size": 49155, "tie_word_embeddings": False},
    "qwen3": {"head_dim": 40, "rms_norm_eps": 1e-2},
}


def agree(ours, theirs):
    """What is left is the KV cache's rounding to float16."""
    error = (ours - theirs).abs()
    assert error.mean() < 0.005
    assert error.max() < 0.05


def test_smollm2_on_real_text(smol_server):
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)((ROOT / "LICENSE").read_text()[500:6500]).input_ids
    assert len(ids) > 1000
    agree(served_logprobs(smol_server, ids), oracle_logprobs(oracle(SMOL), ids))


@pytest.mark.parametrize("model_type", VARIETIES)
def test_a_tiny_sharded_model(model_type, tmp_path):
    folder = make_checkpoint(tmp_path / model_type, model_type, shard="1MB", **VARIETIES[model_type])
    assert len(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]) > 20
    ids = random_ids(300)
    with serving(compile_package(folder, tmp_path / "tiny.pt2")) as server:
        agree(served_logprobs(server, ids), oracle_logprobs(oracle(folder), ids))


def test_every_variant_agrees(tiny_folder, tiny_package, kernels):
    ids = random_ids(300)
    expected = oracle_logprobs(oracle(tiny_folder), ids)
    for variant in kernels.variants():
        with serving(tiny_package, env={"LT_CPU_ISA": variant}) as server:
            agree(served_logprobs(server, ids), expected)
            assert f"{variant} kernels" in server.log


def test_a_repetition_penalty_acts_as_in_transformers(tiny_folder, tiny_server):
    ids = random_ids(40)
    settings = {"do_sample": False, "max_new_tokens": 30, "min_new_tokens": 30}
    model, prompt = oracle(tiny_folder), torch.tensor([ids])
    plain, drawn_back = (model.generate(prompt, repetition_penalty=p, **settings)[0, 40:].tolist() for p in (1.0, 0.6))
    assert plain != drawn_back
    for penalty, expected in [(1.0, plain), (0.6, drawn_back)]:
        options = {"max_tokens": 30, "min_tokens": 30, "repetition_penalty": penalty, "return_token_ids": True}
        assert tiny_server.complete(ids, temperature=0, **options)["choices"][0]["token_ids"] == expected
