"""A user's own `model.py`."""

import shutil

import peft
import pytest
import torch

from ltserve.compile.export import export
from ltserve.kernels import ops
from ltserve.models.program import load
from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import BuildSpec
from tests.adapters import chat, chats, download, finish, jsonl, start_job
from tests.checkpoints import oracle, oracle_logprobs, random_ids, served_logprobs
from tests.compile.test_architectures import agree
from tests.harness import compile_package, refusal, serving

# Llama, with some maths of its own for Inductor to generate, and a parameter that no second run would repeat.
OWN_ARCHITECTURE = """
import torch
import ltserve
from ltserve import layers


class Block(torch.nn.Module):
    def __init__(self, name, gain):
        super().__init__()
        frequencies = layers.rotary_frequencies(16, 10000)
        self.norm1 = layers.RMSNorm(f"{name}.input_layernorm", 64, 1e-6)
        self.attention = layers.Attention(f"{name}.self_attn", 64, heads=4, kv_heads=2, frequencies=frequencies)
        self.norm2 = layers.RMSNorm(f"{name}.post_attention_layernorm", 64, 1e-6)
        self.gate_up = layers.Linear(64, {f"{name}.mlp.gate_proj": 136, f"{name}.mlp.up_proj": 136})
        self.down = layers.Linear(136, {f"{name}.mlp.down_proj": 64})
        self.gain = gain

    def forward(self, x, residual, batch):
        x, residual = self.norm1(x, residual)
        x, residual = self.norm2(self.attention(x, batch), residual)
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(torch.nn.functional.silu(gate) * up) * self.gain, residual


def build():
    torch.seed()
    gain = torch.nn.Parameter(0.5 + torch.rand(64))
    torch.save(gain.data, GAIN_FILE)
    return ltserve.LanguageModel(
        ltserve.Checkpoint(FOLDER),
        embed=layers.Embedding("model.embed_tokens", 49152, 64),
        blocks=[Block(f"model.layers.{i}", gain) for i in range(2)],
        norm=layers.RMSNorm("model.norm", 64, 1e-6),
        head=layers.Linear(64, {"model.embed_tokens": 49152}),
        context_length=512,
    )
"""


def write(tmp_path, folder, source):
    program = tmp_path / "model.py"
    program.write_text(f"FOLDER, GAIN_FILE = {str(folder)!r}, {str(tmp_path / 'gain')!r}" + source)
    return program


@pytest.mark.slow
def test_a_custom_architecture_is_served_is_tuned_and_rebuilds_from_its_package_alone(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "source")
    program = write(tmp_path, folder, OWN_ARCHITECTURE)
    package = compile_package(program, tmp_path / "own.pt2")
    (data := tmp_path / "long.jsonl").write_bytes(jsonl([chat("red " * 600, "yes")]))
    message = refusal("lt-tune", package, "--data", data, "--dry-run")
    assert "the model's context is 512" in message  # the config's is 2048
    model, ids, gain = oracle(folder), random_ids(200), torch.load(tmp_path / "gain")[:, None]
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data *= gain
    with serving(package, "--threads", 1) as server:
        first = served_logprobs(server, ids)
        job = finish(server, start_job(server, chats(8), learning_rate=0.02, n_epochs=1))
        tuned, adapter = served_logprobs(server, ids, model=job.fine_tuned_model), tmp_path / "adapter"
        download(server, job, adapter)
    agree(first, oracle_logprobs(model, ids))
    model = peft.PeftModel.from_pretrained(model, adapter)
    for layer in model.model.model.layers:
        layer.mlp.down_proj.lora_B.default.weight.data *= gain
    agree(tuned, oracle_logprobs(model, ids))
    assert (tuned - first).abs().mean() > 0.1

    shutil.rmtree(folder)
    program.unlink()
    with serving(compile_package(package, tmp_path / "again.pt2"), "--threads", 8) as server:
        assert torch.equal(served_logprobs(server, ids), first)


@pytest.mark.slow
def test_a_portable_build_needs_no_cpu_features(tiny_folder, tmp_path):
    program = write(tmp_path, tiny_folder, OWN_ARCHITECTURE.replace("0.5 + torch.rand(64)", "torch.ones(64)"))
    package = compile_package(program, tmp_path / "portable.pt2", env={"LT_CPU_ISA": "portable"})
    assert Package.open(package).native().platform.cpu_features == []
    with serving(package) as server:
        agree(served_logprobs(server, random_ids(50)), oracle_logprobs(oracle(tiny_folder), random_ids(50)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def build():", "def make():", "must define build"),
        ("    torch.seed()", "    return 7", "returned a int"),
        ("    torch.seed()", "    1 / 0", r"at line \d+ of .*model.py: ZeroDivisionError"),
        ("self.attention(x, batch)", "self.attention(self.attention(x, batch), batch)", "runs twice"),
        ("layers.Linear(136,", "layers.Linear(135,", r"takes float32 \[tokens, 135\]"),
        ("* self.gain", "* (2 if x.shape[0] > 3 else 1)", r"exporting the model failed.* line \d+ of .*model.py"),
        ("* self.gain", "* (2 if x.sum() > 3 else 1)", r"exporting the model failed at line 22 of .*model.py"),
    ],
)
def test_a_faulty_program_is_refused(kernels, tiny_folder, tmp_path, old, new, message):
    assert old in OWN_ARCHITECTURE
    path = write(tmp_path, tiny_folder, OWN_ARCHITECTURE.replace(old, new))
    ops.register_shape_rules()
    with pytest.raises(LtserveError, match=message):
        export(load(BuildSpec(str(path))).model)


@pytest.mark.parametrize(
    ("maths", "message"),
    [
        ("- x.mean(0)", "depends on the other tokens"),
        ("* torch.rand_like(x)", "differs from the eager one"),
    ],
)
@pytest.mark.slow
def test_the_check_at_build_time_can_fail(tiny_folder, tmp_path, maths, message):
    program = write(tmp_path, tiny_folder, OWN_ARCHITECTURE.replace("* self.gain", maths))
    assert message in refusal("lt-compile", program, "-o", tmp_path / "out.pt2")
    assert not (tmp_path / "out.pt2").exists()


def test_the_cache_key_sees_maths_inside_a_nested_graph(kernels, tiny_folder, tmp_path):
    ops.register_shape_rules()
    keys = []
    for factor in (2, 3, 2):
        nested = f"        with torch.no_grad():\n            x = x * {factor}\n        gate, up ="
        source = OWN_ARCHITECTURE.replace("        gate, up =", nested).replace("torch.rand", "torch.ones")
        exported = export(load(BuildSpec(str(write(tmp_path, tiny_folder, source)))).model)
        keys.append(exported.digest(exported.graphs["stage"]))
    assert keys[0] == keys[2] != keys[1]
