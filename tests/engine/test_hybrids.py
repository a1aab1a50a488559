"""A model with recurrent layers keeps every promise: the same bits whatever happens, and a prefix cache."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ltserve.package.reader import Package
from tests.adapters import finish, preference, start_job
from tests.checkpoints import HYBRIDS, make_checkpoint, oracle, oracle_logprobs, random_ids, served_logprobs
from tests.compile.test_architectures import agree
from tests.drafting import check_drafts_its_own_tokens
from tests.executor.test_worker_faults import LONG, stream
from tests.finetuning.test_grpo import LETTERS, PROMPTS
from tests.harness import compile_package, memory_for, refusal, run, serving, wait_until
from tests.training.distributed.jobs import CHATS, column, tune, write

PROMPT = random_ids(300)
# A few tokens are made likely, so that the reply repeats itself, and some drafts of it are accepted. It ends 18
# tokens past a block, so that a step must follow the one that crosses into that block, however many tokens it drafts.
OPTIONS = {"max_tokens": 166, "seed": 1, "temperature": 2, "logit_bias": {"30": 50, "31": 48}, "logprobs": 2}
THINKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.fixture(
    scope="module",
    params=["qwen3_5", *(pytest.param(name, marks=pytest.mark.slow) for name in ("lfm2", "granitemoehybrid"))],
)
def folder(request, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("hybrid"), request.param, **HYBRIDS[request.param])


@pytest.fixture(scope="module")
def package(folder):
    return compile_package(folder, folder / "hybrid.pt2")


@pytest.fixture(scope="module")
def server(package):
    with serving(package) as server:
        yield server


def ask(server, prompt=PROMPT, **options):
    reply = server.complete(prompt, return_token_ids=True, **OPTIONS | options)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def alone(server):
    choices, cached = ask(server)
    assert cached == 0
    return choices


def test_a_repeated_prompt_and_a_continued_reply_hit_the_cache_with_the_same_bits(folder, server, alone):
    assert ask(server) == (alone, 288)
    ids = PROMPT + alone[0]["token_ids"]
    continued, cached = ask(server, ids)
    assert cached == 448
    scored = served_logprobs(server, ids + continued[0]["token_ids"])
    decoded = alone[0]["logprobs"]["token_logprobs"] + continued[0]["logprobs"]["token_logprobs"]
    assert torch.equal(scored[299:], torch.tensor(decoded))
    if "granite" not in (folder / "config.json").read_text():  # whose routers have ties
        agree(scored[: len(ids) - 1], oracle_logprobs(oracle(folder), ids))


def test_it_drafts_its_own_tokens(kernels, package, server):
    check_drafts_its_own_tokens(package, server)


def test_among_others_and_as_one_of_several_choices(server, alone):
    with ThreadPoolExecutor(9) as pool:
        others = [pool.submit(ask, server, random_ids(20 + 70 * i, i + 1)) for i in range(8)]
        assert ask(server, n=3)[0][:1] == alone
        assert all(other.result() for other in others)
    assert server.metric("state_snapshots_total") > 16
    assert server.metric("recurrent_state_bytes") == server.metric("kv_cache_usage_perc") == 0


def test_a_shared_system_prompt_hits_from_its_third_use(server):
    assert [ask(server, random_ids(100, 50) + random_ids(80, i), max_tokens=1)[1] for i in range(3)] == [0, 0, 96]


def test_with_speculation_a_host_pool_and_preemption(package, alone):
    slot, options = Package.open(package).native().slot_blocks, {"max_model_len": 512, "max_adapters": 0}
    memory = memory_for(package, 20 + 2 * slot, host_memory=1 << 24, **options)
    flags = "--max-model-len", 512, "--max-adapters", 0, "--host-memory", "16MiB", "--max-num-seqs", 2
    with serving(package, "--memory", memory, "--speculate", "ngram", *flags) as server, ThreadPoolExecutor(1) as pool:
        assert ask(server) == (alone, 0)
        assert (
            10
            < server.metric("spec_decode_num_accepted_tokens_total")
            < server.metric("spec_decode_num_draft_tokens_total")
        )
        ask(server, random_ids(340, 9))
        assert ask(server) == (alone, 288)
        assert server.metric("host_cache_hits_total") > 0
        for _ in range(20):  # until the older request is still running when ours needs more blocks
            # With our options it gains tokens as fast as we do, so the two outgrow the 20 blocks before we end.
            older = pool.submit(ask, server, [100] * 64, max_tokens=440)
            wait_until(lambda older=older: server.metric("num_requests_running") or older.done())
            assert ask(server)[0] == alone
            if older.result() and server.metric("num_preemptions_total"):
                return
        raise AssertionError("no request was preempted")


def test_a_stream_survives_its_worker(server):
    expected = server.complete(PROMPT, **LONG)["choices"][0]["text"]
    assert "".join(chunk["choices"][0]["text"] for chunk in stream(server, PROMPT, server.worker().kill)) == expected
    assert server.metric("worker_restarts_total") == 1


def test_a_second_turn_reuses_the_first_though_the_template_drops_its_reasoning(package, tmp_path):
    (template := tmp_path / "thinking.jinja").write_text(THINKING_TEMPLATE)
    with serving(package, "--chat-template", template) as server:
        for words in range(100, 132):  # so that the prompt ends at each place in a block
            messages = [{"role": "user", "content": f"{words}" + " cat" * words}]
            first = server.openai.chat.completions.create(model=server.model, messages=messages, max_tokens=1)
            messages += [{"role": "assistant", "content": "Hm.</think>Yes"}, {"role": "user", "content": "Why?"}]
            second = server.openai.chat.completions.create(model=server.model, messages=messages, max_tokens=1)
            assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 40


def test_a_preference_job_runs_beside_serving(server, alone):
    rows = [preference(f"Question {i}", "yes indeed", "no") for i in range(8)]
    job = start_job(server, rows, method="dpo", n_epochs=2, batch_size=4, learning_rate=0.01)
    assert ask(server)[0] == alone
    assert ask(server, model=finish(server, job).fine_tuned_model)[0] != alone


def test_the_trainer_has_the_log_probabilities_that_were_sampled(package, tmp_path):
    (reward := tmp_path / "reward.py").write_text(LETTERS)
    tune(
        package,
        write(PROMPTS[:8], tmp_path / "train.jsonl"),
        tmp_path / "out",
        "--reward",
        reward,
        "--max-tokens",
        40,
        "--epochs",
        2,
    )
    assert max(column(tmp_path / "out", "ratio_error")) < 1e-5


def test_the_plan_has_the_slots_and_the_default_concurrency_fits_them(package):
    native = Package.open(package).native()
    plan = json.loads(run("lt-profile", package, "--max-model-len", 64, "--max-num-seqs", 5, "--json").stdout)["plan"]
    assert plan["processes"]["rank 0"]["recurrent_state"] == 5 * native.slot_blocks * native.block_bytes
    memory = memory_for(package, 12 * native.slot_blocks, max_model_len=64, max_adapters=0)
    with serving(package, "--memory", memory, "--max-model-len", 64, "--max-adapters", 0) as server:
        assert "the recurrent state of 3 requests at once" in server.log


@pytest.mark.slow
def test_a_ring_is_refused(folder, tmp_path):
    data = write(CHATS, tmp_path / "train.jsonl")
    ring = "--cp", 2, "--cp-mode", "ring"
    assert "recurrent layers" in refusal("lt-tune", folder, "--data", data, "-o", tmp_path / "out", *ring)


@pytest.mark.slow
def test_calibration_and_the_quality_report(folder, tmp_path):
    text = shutil.copy(__file__, tmp_path / "text.txt")

    def divergence(*options):
        done = run("lt-compile", folder, "-o", tmp_path / "model.pt2", "--check", text, *options)
        assert done.returncode == 0, done.stderr
        return float(done.stdout.partition("KL divergence")[2].split()[0])

    assert divergence() == 0  # the package carries its state from step to step, and the reference runs a text whole
    assert 0 < divergence("--quant", "nvfp4", "--calibrate", text) < divergence("--quant", "nvfp4")
