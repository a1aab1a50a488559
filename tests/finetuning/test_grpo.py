"""GRPO."""

import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import tokenizers
import torch

from ltserve.spec.training import GrpoSettings, PackedSequence
from ltserve.training.loss import LabelLogprobs
from ltserve.training.objectives import GrpoLoss
from tests.adapters import make_adapter, with_adapter
from tests.checkpoints import oracle_logprobs, random_ids
from tests.conftest import ROOT
from tests.harness import compile_package, refusal, serving
from tests.serving.generation.test_completions import first
from tests.training.distributed.jobs import column, tune, weights, words, write

LETTERS = "def reward(line, reply):\n    return reply['content'].count(line['letter']) / (1 + len(reply['content']))\n"
PROMPTS = [{"prompt": words(1 + n % 7, n), "letter": "e"} for n in range(24)]


@pytest.fixture(scope="module")
def teachable(tiny_folder, tmp_path_factory):
    """A random head knows nothing of spelling, so one of its inputs is made to stand for the letter."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("rewards") / "model")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    vocabulary = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    shares = torch.tensor([token.count("e") / len(token) for token in sorted(vocabulary, key=vocabulary.get)])
    for name in tensors.keys() & {"lm_head.weight", "model.embed_tokens.weight"}:
        tensors[name][:, 0] = 4 * shares
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture
def job(tmp_path):
    def options(reward=LETTERS):
        (tmp_path / "reward.py").write_text(reward)
        return "--reward", tmp_path / "reward.py", "--max-tokens", 8

    return write(PROMPTS, tmp_path / "train.jsonl"), options


@pytest.mark.parametrize("kl_coef", [0, 0.3])
def test_the_gradients_are_those_of_the_clipped_loss(kl_coef):
    torch.manual_seed(0)
    sampled = -torch.rand(3, 20)
    logprobs, advantages = (sampled + 0.3 * torch.randn(3, 20)).requires_grad_(), torch.tensor([1.5, -0.5, 0])
    rows = [
        PackedSequence([], list(range(20)), 0, float(a), each.tolist())
        for a, each in zip(advantages, sampled, strict=True)
    ]
    ratios = (logprobs - sampled).exp()
    loss = torch.maximum(-ratios * advantages[:, None], -ratios.clamp(0.8, 1.2) * advantages[:, None]).sum()
    reference = -torch.rand(3, 20)
    loss += kl_coef * ((reference - logprobs).exp() - (reference - logprobs) - 1).sum()
    loss.backward()
    objective = GrpoLoss(rows, GrpoSettings("", 3, 20, 1, 0.2, kl_coef), reference.flatten() if kl_coef else None)
    flat = logprobs.detach().flatten()
    assert kl_coef or 0 < (logprobs.grad[:2] == 0).sum() < 40
    torch.testing.assert_close(objective.gradients(flat), logprobs.grad.flatten())
    result = objective.result(LabelLogprobs(flat, 0))
    assert (result.loss, result.ratio_error) == pytest.approx((loss.item(), (ratios - 1).abs().max().item()))


@pytest.mark.parametrize(
    "more", ["", *(pytest.param(more, marks=pytest.mark.slow) for more in ("--updates 2", "--tp 2 --pp 2"))]
)
def test_the_reward_rises_and_the_trainer_sees_what_was_sampled(teachable, tmp_path, job, more):
    data, options = job
    tune(teachable, data, tmp_path / "out", *options(), "--lr", 0.01, "--epochs", 6, *more.split())
    rewards = column(tmp_path / "out", "train_reward")
    assert sum(rewards[-3:]) > 1.5 * sum(rewards[:3])
    assert max(column(tmp_path / "out", "ratio_error")) < 1e-4


@pytest.mark.slow
def test_data_parallel_engines_train_the_adapter_that_one_does(teachable, tmp_path, job):
    data, options = job
    # The last step has one prompt. SGD keeps a rounding error as small as it was.
    common = *options(), "--epochs", 1, "--batch-size", 23, "--samples", 3, "--optimizer", "sgd", "--lr", 0.5
    for dp in 1, 2:
        tune(teachable, data, tmp_path / str(dp), *common, "--kl-coef", 0.1, "--dp", dp)
    assert column(tmp_path / "1", "train_reward") == column(tmp_path / "2", "train_reward")
    assert max(tensor.abs().max() for name, tensor in weights(tmp_path / "1").items() if "lora_B" in name) > 1e-3
    torch.testing.assert_close(weights(tmp_path / "2"), weights(tmp_path / "1"), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "--tp 2 --pp 2"])
def test_the_kl_term_holds_the_model_near_where_it_started(teachable, tmp_path, job, more):
    data, options = job
    start = make_adapter(teachable, tmp_path / "start", target_modules=["q_proj", "down_proj"])
    common = "--adapter", start, "--lr", 0.01, "--epochs", 4, *more.split()

    def distance(kl_coef):
        tune(teachable, data, folder := tmp_path / str(kl_coef), *options(), *common, "--kl-coef", kl_coef)
        before, after = (oracle_logprobs(with_adapter(teachable, each), random_ids(200)) for each in (start, folder))
        return (after - before).abs().mean()

    assert distance(20) < 0.7 * distance(0)
    # Both jobs draw the same first samples, where the KL divergence from the starting adapter has no gradient.
    first, second = (column(tmp_path / name, "gradient_norm")[0] for name in ("20", "0"))
    assert first == pytest.approx(second, rel=1e-4)


@pytest.mark.slow
def test_neither_a_job_nor_a_request_samples_a_suppressed_token(tiny_folder, tmp_path, job):
    data, options = job
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    vocabulary = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    suppressed = [token for piece, token in vocabulary.items() if "e" in piece]
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    compile_package(folder, package := tmp_path / "model.pt2")
    tune(package, data, tmp_path / "out", *options(), "--epochs", 1)
    assert set(column(tmp_path / "out", "train_reward")) == {0}
    with serving(package) as server:
        request = {"prompt": "Hi", "max_tokens": 32, "logit_bias": {vocabulary["e"]: 100}, "return_token_ids": True}
        assert set(first(server, **request)["token_ids"]).isdisjoint(suppressed)


@pytest.mark.slow
def test_a_job_that_a_faulty_reward_ended_resumes_to_the_same_bits(tiny_package, tmp_path, job):
    data, options = job
    fuse = tmp_path / "fuse"
    reward = f"""import itertools, os
calls = itertools.count()
def reward(line, reply):
    if next(calls) == 300 and os.path.exists({str(fuse)!r}):
        raise KeyError("blown")
    return len(reply["content"])
"""
    options = *options(reward), "--epochs", 2
    tune(tiny_package, data, tmp_path / "straight", *options)
    fuse.touch()
    assert "blown" in refusal("lt-tune", tiny_package, "--data", data, "-o", tmp_path / "out", *options)
    fuse.unlink()
    assert "Resuming after step 3" in tune(tiny_package, data, tmp_path / "out", *options).stderr
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "straight"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("reward", "more", "message"),
    [
        (LETTERS, "--cp 2", "--dp, --tp and --pp on one host"),
        (LETTERS, "--beta 0.1", "its KL term is --kl-coef"),
        (LETTERS, "--method dpo", "--reward is for --method grpo"),
        ("x = 1", "", "reward"),
        (LETTERS, "--updates 9", "more than the 8 prompts in a batch"),
        pytest.param("def reward(line, reply):\n    return float('nan')", "", "nan", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_done_is_named(tiny_package, tmp_path, job, reward, more, message):
    data, options = job
    said = refusal("lt-tune", tiny_package, "--data", data, "-o", tmp_path / "out", *options(reward), *more.split())
    assert message in said


@pytest.mark.slow
def test_a_short_batch_takes_no_empty_update(tiny_package, tmp_path, job):
    data, options = job
    write(PROMPTS[:1], data)
    more = "--epochs", 1, "--batch-size", 4, "--updates", 4, "--lr", 1e-4
    tune(tiny_package, data, tmp_path / "out", *options(), *more)
    moved = max(tensor.abs().max() for name, tensor in weights(tmp_path / "out").items() if "lora_B" in name)
    assert moved == pytest.approx(1e-4, rel=0.01)  # Adam's first step is the rate


@pytest.mark.slow
def test_the_example_gains_on_held_out_prompts(smol_package, tmp_path):
    example = ROOT / "examples/reward.py"
    subprocess.run([sys.executable, example], cwd=tmp_path, check=True)
    train, test = (tmp_path / f"{name}.jsonl" for name in ("train", "test"))
    seen, held_out = (
        {json.loads(line)["messages"][0]["content"] for line in f.read_text().splitlines()} for f in (train, test)
    )
    assert not seen & held_out
    tune(
        smol_package,
        train,
        tmp_path / "out",
        "--reward",
        example,
        "--validation",
        test,
        "--max-tokens",
        20,
        "--epochs",
        1,
    )
    before, after = column(tmp_path / "out", "valid_reward")
    assert after - before >= 0.15
    assert max(column(tmp_path / "out", "ratio_error")) < 1e-4
