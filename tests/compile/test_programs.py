"""A user's own `model.py`."""

import shutil

import pytest
import torch

from ltserve.package.reader import Package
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


def test_an_own_architecture_is_served_and_rebuilds_from_its_package_alone(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "source")
    program = write(tmp_path, folder, OWN_ARCHITECTURE)
    package = compile_package(program, tmp_path / "own.pt2")
    model, ids = oracle(folder), random_ids(200)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data *= torch.load(tmp_path / "gain")[:, None]
    with serving(package, "--threads", 1) as server:
        first = served_logprobs(server, ids)
    agree(first, oracle_logprobs(model, ids))

    shutil.rmtree(folder)
    program.unlink()
    with serving(compile_package(package, tmp_path / "again.pt2"), "--threads", 8) as server:
        assert torch.equal(served_logprobs(server, ids), first)

    portable = compile_package(package, tmp_path / "portable.pt2", env={"LT_CPU_ISA": "portable"})
    assert Package.open(portable).native().platform.cpu_features == []
    with serving(portable) as server:
        agree(served_logprobs(server, ids), first)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def build():", "def make():", "must define build()"),
        ("    torch.seed()", "    return 7", "returned a int"),
        ("    torch.seed()", "    1 / 0", "model.py: ZeroDivisionError"),
        ("self.attention(x, batch)", "self.attention(self.attention(x, batch), batch)", "runs twice"),
        ("* self.gain", "* (2 if x.shape[0] > 3 else 1)", "exporting the model failed"),
        ("* self.gain", "* torch.rand_like(x)", "differs from the eager one"),
        ("* self.gain", "- x.mean(0)", "depends on the other tokens"),
        ("range(2)", "range(1)", "would ignore: model.layers.1"),
    ],
)
def test_a_faulty_program_is_refused(tiny_folder, tmp_path, old, new, message):
    assert old in OWN_ARCHITECTURE
    program = write(tmp_path, tiny_folder, OWN_ARCHITECTURE.replace(old, new))
    assert message in refusal("lt-compile", program, "-o", tmp_path / "out.pt2")
    assert not (tmp_path / "out.pt2").exists()
