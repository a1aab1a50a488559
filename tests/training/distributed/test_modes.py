"""Distributed = one rank = transformers."""

import functools
import shutil
import signal
import subprocess

import psutil
import pytest
import torch
import transformers

from tests.adapters import everything, make_adapter
from tests.checkpoints import VARIETIES, make_checkpoint, oracle, oracle_logprobs, served_logprobs, with_rounded_cache
from tests.harness import BIN, compile_package, refusal, run, serving, wait_until
from tests.training.distributed.jobs import (
    CHATS,
    PAIRS,
    SGD,
    TEN_STEPS,
    column,
    distance,
    first_gradient,
    tune,
    weights,
    write,
)

ONE_RANK = "--shard optimizer"  # over one copy it shards nothing
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("modes")


@pytest.fixture(scope="module")
def base(folder):
    return functools.cache(lambda kind: make_checkpoint(folder / kind, kind, **VARIETIES[kind]))


@pytest.fixture(scope="module")
def trained(folder, base):
    """Where a job started, and its folder."""
    data = {"chats": write(CHATS, folder / "chats.jsonl"), "pairs": write(PAIRS, folder / "pairs.jsonl")}
    adapter = functools.cache(lambda kind: make_adapter(base(kind), folder / f"{kind}-lora", **everything(kind)))

    @functools.cache
    def train(kind, trainable, options):
        start, out = base(kind) if trainable == "full" else adapter(kind), folder / f"{kind} {trainable} {options}"
        chosen = ["--full"] if trainable == "full" else ["--adapter", start]
        balance = ["--router-aux-loss-coef", 0] if everything(kind) else []  # which depends on the microbatches
        file = data["pairs" if trainable == "dpo" else "chats"]
        tune(base(kind), file, out, *SGD, *TEN_STEPS, *chosen, *balance, *options.split())
        return start, out

    return train


def agree(ours, theirs):
    found, expected = first_gradient(*ours), first_gradient(*theirs)
    print("Gradients differ by", distance(found, expected))
    assert distance(found, expected) < 1e-3
    for name, gradient in expected.items():  # a norm's would vanish in the whole
        assert (found[name] - gradient).norm() <= 5e-3 * gradient.norm() + 1e-4, name
    for name in "train_loss", "gradient_norm":
        assert column(ours[1], name)[0] == pytest.approx(column(theirs[1], name)[0], rel=1e-3)
    assert column(ours[1], "train_loss") == pytest.approx(column(theirs[1], "train_loss"), rel=1e-2)


@pytest.mark.parametrize(
    ("kind", "trainable", "options"),
    [
        ("llama", "full", "--dp 2 --tp 2 --shard weights"),
        slow("llama", "lora", "--cp 2 --shard optimizer"),
        slow("llama", "full", "--dp 2 --cp 4 --cp-mode ulysses --shard weights"),
        slow("mixtral", "full", "--dp 8 --ep --shard weights"),  # two copies of the five experts
        slow("mixtral", "lora", "--dp 4 --tp 2 --ep --gradient-checkpointing"),
        slow("mixtral", "dpo", "--dp 3 --ep"),  # which hold two experts, two and one
        slow("gpt_oss", "full", "--cp 2 --cp-mode ulysses --ep"),
        slow("deepseek_v3", "lora", "--cp 2 --cp-mode ulysses --ep --shard weights"),
        slow("qwen3_5", "full", "--cp 2"),
        slow("nemotron_h", "lora", "--cp 3 --gradient-checkpointing"),
        *(slow("llama", "lora", f"--dp 2 {more}") for more in ("", "--shard gradients", "--shard weights", "--tp 2")),
        *(slow("llama", "full", f"--dp 2 {more}") for more in ("", "--shard optimizer", "--shard gradients")),
        slow("llama", "full", "--dp 3 --shard weights --gradient-checkpointing"),
        slow("llama", "full", "--dp 2 --pp 2 --shard weights"),
        slow("llama", "full", "--cp 2 --tp 2 --shard gradients"),
        slow("llama", "lora", "--dp 6"),  # more ranks than examples
        slow("llama", "lora", "--shard optimizer --tp 2 --pp 2 --gradient-checkpointing"),
        slow("llama", "dpo", "--dp 2 --cp 2"),
        slow("llama", "dpo", "--dp 2 --pp 2 --shard weights"),
        slow("qwen2", "full", "--tp 2"),  # both ranks hold the one KV head
        slow("qwen3", "full", "--tp 2 --pp 2"),
        slow("gemma3_text", "lora", "--cp 3"),
        slow("gpt2", "full", "--tp 2 --cp 2 --shard weights"),
        slow("mixtral", "full", "--dp 2 --tp 2 --shard gradients"),
        slow("granitemoeshared", "full", "--tp 2 --ep"),
        slow("granitemoeshared", "lora", "--dp 2 --tp 2 --ep --shard weights"),
        slow("gemma2", "full", "--cp 2 --tp 2"),
        slow("gemma4", "full", "--tp 2 --pp 2 --gradient-checkpointing"),  # keys and values cross the stages
        slow("gemma4_text", "lora", "--pp 2 --shard weights"),
        slow("gpt_oss", "full", "--tp 2 --ep --cp 2"),
        slow("olmo2", "full", "--tp 2"),
        slow("phi3", "lora", "--tp 2 --cp 2"),
        slow("deepseek_v3", "full", "--tp 2 --cp 2"),
        slow("qwen3_5", "full", "--tp 2 --pp 2 --gradient-checkpointing"),
        slow("qwen3_next", "full", "--tp 2 --ep"),  # both ranks hold the one key head
        slow("lfm2_moe", "lora", "--dp 2 --tp 2 --shard weights"),
        slow("granitemoehybrid", "full", "--tp 2"),  # the norm spans the ranks
        slow("nemotron_h", "full", "--tp 3"),  # which have different numbers of heads
    ],
)
def test_a_distributed_job_has_the_gradient_of_one_rank(trained, kind, trainable, options):
    agree(trained(kind, trainable, options), trained(kind, trainable, "" if trainable == "full" else ONE_RANK))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainable", "options", "rounding"),  # a value is rounded twice, each time by up to half of this, and evenly so
    [("full", "--dp 8 --shard gradients --wire bf16", 2**-8), ("lora", "--dp 8 --wire fp8", 2**-4)],
)
def test_a_narrow_wire_only_rounds_the_gradient(trained, trainable, options, rounding):
    ours, theirs = (
        trained("llama", trainable, options),
        trained("llama", trainable, "" if trainable == "full" else ONE_RANK),
    )
    assert rounding / 8 < distance(first_gradient(*ours), first_gradient(*theirs)) < rounding
    assert column(ours[1], "train_loss") == pytest.approx(column(theirs[1], "train_loss"), rel=1e-2)


@pytest.mark.slow
def test_a_mixture_trains_on_gathered_fp8_weights(trained):
    ours, theirs = (
        trained("mixtral", "full", "--dp 2 --tp 2 --shard weights --wire fp8"),
        trained("mixtral", "full", ""),
    )
    assert column(ours[1], "train_loss")[0] == pytest.approx(column(theirs[1], "train_loss")[0], rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainable", "options"),
    [("full", "--dp 2 --tp 2 --pp 2 --shard weights"), ("lora", "--dp 3 --shard optimizer"), ("lora", "")],
)
def test_muon_is_torchs(trained, tmp_path, trainable, options):
    start, out = trained("llama", trainable, "" if trainable == "full" else ONE_RANK)
    gradients, chosen = first_gradient(start, out), ["--full"] if trainable == "full" else ["--adapter", start]
    settings = "--optimizer", "muon", "--lr", 0.01, "--weight-decay", 0.5, "--epochs", 1, "--batch-size", 5
    data, model = write(CHATS, tmp_path / "train.jsonl"), trained("llama", "full", "")[0]
    tune(model, data, tmp_path / "out", *chosen, *settings, *options.split())
    found = weights(tmp_path / "out")
    for name, before in weights(start).items():
        (parameter := torch.nn.Parameter(before.clone())).grad = gradients[name]
        if ".layers." in name and before.ndim == 2:
            torch.optim.Muon([parameter], lr=0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw").step()
            # Its iteration runs in bf16, and fills a gradient's null space with magnified rounding.
            left, singular, right = torch.linalg.svd(gradients[name], full_matrices=False)
            left, right = left[:, (kept := singular > 0.01 * singular[0])], right[kept]
            error, moved = (left.T @ (each - parameter) @ right.T for each in (found[name], before))
            assert error.norm() < 0.05 * moved.norm(), name
        else:
            expected, sure = (
                before * (1 - 0.005 * (before.ndim > 1)) - 0.01 * parameter.grad.sign(),
                parameter.grad.abs() > 1e-2,
            )
            torch.testing.assert_close(found[name][sure], expected[sure], rtol=0, atol=1e-5)


@pytest.mark.slow
def test_one_rank_has_the_bits_of_a_worker(trained):
    worker, *others = (weights(trained("llama", "lora", options)[1]) for options in ("", "--dp 1 --cp 1", ONE_RANK))
    torch.testing.assert_close(others, [worker, worker], rtol=0, atol=0)


def mean_loss(model, checkpoint):
    """The loss of `CHATS` in transformers, averaged over the answers' tokens."""
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(checkpoint), []
    for row in CHATS:
        prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1])
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none"))
    return torch.cat(losses).mean()


@pytest.mark.parametrize("kind", [name if name == "llama" else slow(name) for name in VARIETIES])
def test_every_weights_gradient_is_transformers(trained, kind):
    start, out = trained(kind, "full", "")
    model = with_rounded_cache(oracle(start))
    (loss := mean_loss(model, start)).backward()
    assert column(out, "train_loss")[0] == pytest.approx(loss.item(), rel=1e-4)
    after, report = type(model).from_pretrained(out / "checkpoints/step-1", output_loading_info=True)
    assert not any(report.values())
    for (name, before), moved in zip(model.named_parameters(), after.parameters(), strict=True):
        if before.grad is None:  # a tower's
            assert torch.equal(before, moved), name
        else:
            assert ((before - moved) / SGD[3] - before.grad).norm() <= 5e-3 * before.grad.norm() + 1e-4, name
    assert all(map(torch.equal, model.buffers(), after.buffers())) or kind == "phi3"  # LongRoPE changes its own


@pytest.mark.slow
@pytest.mark.parametrize("trainable", [["--full"], ["--quant", "f16"]])
def test_ranks_compute_with_every_bit_of_a_float16_checkpoint(tmp_path, trainable):
    """The first loss is of the checkpoint as it is. With its weights rounded to bf16, that is off by 6e-5."""
    start, data = make_checkpoint(tmp_path / "half", dtype=torch.float16), write(CHATS, tmp_path / "train.jsonl")
    options = "--epochs", 1, "--batch-size", 5, "--dp", 2, "--shard", "weights"
    tune(start, data, tmp_path / "out", *trainable, *options)
    expected = mean_loss(with_rounded_cache(oracle(start)), start).item()
    assert column(tmp_path / "out", "train_loss")[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_adamw_is_torchs_and_lt_compile_reads_the_result(base, trained, tmp_path):
    start, data = base("gpt2"), write(CHATS, tmp_path / "train.jsonl")
    gradient = first_gradient(*trained("gpt2", "full", ""))
    options = "--epochs", 1, "--batch-size", 5, "--lr", 0.01, "--weight-decay", 0.5, "--validation", data
    tune(start, data, tmp_path / "out", "--full", *options)
    found = weights(tmp_path / "out")
    for name, before in weights(start).items():
        sure = gradient[name].abs() > 1e-3  # Adam's first step is the gradient's sign
        expected = before * (1 - 0.005 * (before.ndim > 1)) - 0.01 * gradient[name].sign()
        torch.testing.assert_close(found[name][sure], expected[sure], rtol=0, atol=1e-5)
    rounded, ids = oracle(tmp_path / "out"), list(range(100, 160))
    for matrix in (each for each in rounded.parameters() if each.ndim > 1):
        matrix.data = matrix.data.half().float()
    with serving(tmp_path / "out") as server:
        torch.testing.assert_close(served_logprobs(server, ids), oracle_logprobs(rounded, ids), rtol=0, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("trainable", [["--full"], []])
def test_a_job_resumes_on_other_ranks_after_a_signal_and_a_lost_rank(base, tmp_path, trainable):
    data, out = write(CHATS * 4, tmp_path / "train.jsonl"), tmp_path / "out"
    options = *trainable, "--epochs", 4, "--batch-size", 2, "--lr", 1e-3, "--checkpoint-steps", 4
    tune(base("llama"), data, tmp_path / "straight", *options, *ONE_RANK.split())
    for parallelism, step in ("--dp 3 --shard weights", 4), (f"{ONE_RANK} --tp 2", 16):
        argv = [BIN / "lt-tune", base("llama"), "--data", data, "-o", out, *map(str, options), *parallelism.split()]
        with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
            wait_until((out / f"state-{step}.safetensors").exists, 120)
            ranks = psutil.Process(process.pid).children()
            listeners = [each.laddr.ip for rank in ranks for each in rank.net_connections() if each.status == "LISTEN"]
            assert set(listeners) == {"127.0.0.1"}
            process.send_signal(signal.SIGINT) if step == 4 else ranks[-1].kill()
            log = process.communicate(timeout=60)[1]
        assert process.returncode == 1 and "Traceback" not in log and "same command resumes" in log
        assert not any(rank.is_running() for rank in ranks)
    torchrun = "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--no-python", BIN / "lt-tune"
    done = tune(base("llama"), data, out, *options, "--shard", "optimizer", launcher=torchrun)
    assert "Resuming after step" in done.stderr and done.stdout.count("Wrote the") == 1
    assert column(out, "train_loss") == pytest.approx(column(tmp_path / "straight", "train_loss"), rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("unlike", ["variant", "calibration"])
def test_ranks_that_would_misread_each_others_weights_are_refused(base, tmp_path, unlike):
    if unlike == "variant":
        script, message = '[ $RANK = 1 ] && export LT_CPU_ISA=portable; exec "$@" ' + str(base("llama")), "LT_CPU_ISA"
    else:
        for rank, calibration in enumerate([(), ("--calibrate", __file__)]):
            compile_package(base("llama"), tmp_path / f"{rank}.pt2", "--quant", "nvfp4", *calibration)
        script, message = f'exec "$@" {tmp_path}/$RANK.pt2', "another model"
    torchrun = "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--no-python", "sh", "-c", script, "sh"
    data, out = write(CHATS, tmp_path / "train.jsonl"), tmp_path / "out"
    done = run(*torchrun, BIN / "lt-tune", "--data", data, "-o", out, "--shard", "weights")
    assert done.returncode and message in done.stderr
    assert not list(out.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--full --rank 4", "--rank is for an adapter"),
        ("--full --quant int8", "quantize the result"),
        ("--dp 200 --cp 2", "400 ranks"),
        ("--lighthouse nowhere", "HOST:PORT"),
        ("--wire fp8", "several ranks"),
        ("--dp 2 --cp-mode ulysses", "needs --cp"),
        slow("--cp 7 --cp-mode ulysses", "needs a head for each"),
        slow("--dp 2 --max-length 9000", "context is 2048"),
        slow("--dp 2 --full --train-memory 1MiB", "--shard weights"),
    ],
)
def test_what_cannot_be_done_is_named(base, tmp_path, options, message):
    data = write(CHATS, tmp_path / "train.jsonl")
    assert message in refusal("lt-tune", base("llama"), "--data", data, "-o", tmp_path / "out", *options.split())


@pytest.mark.slow
def test_a_whole_model_has_its_template_and_outlives_its_checkpoints(base, tmp_path):
    data, template, out = write(CHATS, tmp_path / "train.jsonl"), tmp_path / "own.jinja", tmp_path / "out"
    template.write_text(transformers.AutoTokenizer.from_pretrained(base("llama")).chat_template + "{# ours #}")
    options = "--full", "--epochs", 1, "--chat-template", template
    tune(base("llama"), data, out, *options)
    shutil.rmtree(out / "checkpoints")
    assert "left as it is" in refusal("lt-tune", base("llama"), "--data", data, "-o", out, *options)
    saved, messages = transformers.AutoTokenizer.from_pretrained(out), CHATS[0]["messages"]
    assert saved.chat_template.endswith(template.read_text())  # after the preamble that lets it render tools
    given = saved.apply_chat_template(messages, chat_template=template.read_text())
    assert saved.apply_chat_template(messages) == given
    assert weights(out).keys() == weights(base("llama")).keys() and (out / "config.json").exists()


def test_a_full_job_never_writes_over_its_model(base, tmp_path):
    data = write(CHATS, tmp_path / "train.jsonl")
    assert "starts from" in refusal(
        "lt-tune", base("llama"), "--data", data, "-o", base("llama"), "--full", "--overwrite"
    )
