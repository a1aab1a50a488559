"""The plan's bytes are those that the operating system counts, and its layouts reach far past this machine."""

import json
import sys

import pytest

from tests.checkpoints import VARIETIES, make_checkpoint
from tests.gpu.models import LLAMA_3_8B
from tests.harness import refusal, run

LLAMA_70B = LLAMA_3_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8, "hidden_size": 128, "head_dim": 16}


def plan(*arguments):
    done = run("lt-profile", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["plan"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", "--full --dp 8"),
        ("llama", "--full --dp 8 --shard weights --wire fp8"),
        ("llama", "--full --dp 2 --tp 2 --pp 2 --shard gradients --wire bf16"),
        ("llama", "--dp 4 --cp 2 --shard weights"),
        ("llama", "--cp 8 --cp-mode ulysses"),
        ("mixtral", "--tp 8 --shard optimizer"),
        ("mixtral", "--full --dp 8 --ep --shard optimizer"),
    ],
)
def test_eight_ranks_send_what_was_planned(tmp_path, kind, options):
    folder = make_checkpoint(tmp_path / kind, kind, **VARIETIES[kind] | EIGHT_HEADS)
    (traffic,) = plan(folder, "--train-tokens", 256, "--measure", "--memory", "20GiB", *options.split())["traffic"]
    print("Counted", traffic["counted"], "of", traffic["sent"])
    assert traffic["counted"] == pytest.approx(sum(traffic["sent"].values()), rel=0.05)


def config_only(folder, config):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "torch_dtype": "bfloat16"} | config))
    return folder


def test_a_narrow_wire_saves_bytes_and_time(tmp_path):
    job = config_only(tmp_path, LLAMA_3_8B | {"num_hidden_layers": 2}), "--full", "--dp", 8, "--train-tokens", 2048
    job += "--device", "cuda", "--memory", "80GiB", "--link-bandwidth", "10GB", "--link-latency", 0
    wide, narrow = plan(*job), plan(*job, "--wire", "bf16")
    (before,), (after,) = wide["traffic"], narrow["traffic"]
    assert before["sent"]["dp"] == pytest.approx(2 * 7 / 8 * 4 * wide["parameters"], rel=1e-4)
    assert after["sent"] == before["sent"] | {"dp": before["sent"]["dp"] // 2}
    assert before["seconds"] - after["seconds"] == pytest.approx(after["sent"]["dp"] / 1e10)
    assert after["share"] * after["seconds"] == pytest.approx(after["sent"]["dp"] / 1e10)


@pytest.mark.slow
def test_the_layouts_of_a_70b_model_on_64_gpus(tmp_path):
    folder = config_only(tmp_path, LLAMA_70B | {"num_attention_heads": 64})
    hardware = "--device", "cuda", "--memory", "80GiB", "--ranks", 64, "--link-bandwidth", "50GB"
    found = plan(folder, "--full", "--shard", "weights", "--train-tokens", 4096, *hardware)
    assert 70e9 < found["parameters"] < 71e9
    assert {each["parallelism"]["dp"] * each["layout"]["tp"] * each["layout"]["pp"] for each in found["traffic"]} == {
        64
    }
    fitting = [each for each in found["traffic"] if each["fits"]]
    assert found["layout"] == min(fitting, key=lambda each: each["seconds"])["layout"]
    assert all(0 < each["share"] < 1 for each in found["traffic"])


@pytest.mark.parametrize(
    ("options", "message"), [("--ranks 8", "needs --link-bandwidth"), ("--wire fp8", "need one of --full")]
)
def test_options_that_lack_another_are_refused(options, message):
    assert message in refusal("lt-profile", "model", "--train-tokens", 64, *options.split())
