"""Builds for GPUs without having one. That needs Triton's compiler, so it runs in subprocesses, not interpreted."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import triton
from torch._higher_order_ops import triton_kernel_wrap

from ltserve.kernels import aoti
from ltserve.kernels.triton.operands import sum_kernel
from ltserve.quant.formats import FORMATS
from ltserve.spec.target import Target
from tests.conftest import ROOT
from tests.gpu.models import MIXTRAL, TINY, make_llama

# Each GPU's shared memory per program, and the prefix of its tensor core instructions.
GPUS = {
    "sm_75": (64 << 10, None),
    "sm_80": (163 << 10, "mma."),
    "sm_89": (99 << 10, "mma."),
    "sm_90": (227 << 10, "wgmma."),
    "sm_100": (227 << 10, "tcgen05."),
    "gfx942": (64 << 10, "v_mfma"),
}


def script(name, *arguments):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(ROOT / ".test_cache/triton")}
    command = [sys.executable, "-m", f"tests.gpu.{name}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=ROOT, timeout=900)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("arch", "formats"),
    [
        ("sm_90", ["bf16"]),
        *(
            pytest.param(
                arch, [name for name in FORMATS if "fp8" not in name or Target(arch).has_fp8], marks=pytest.mark.slow
            )
            for arch in GPUS
        ),
    ],
)
def test_every_kernel_compiles_and_fits(arch, formats):
    kernels, (shared_bytes, instruction) = script("compile_kernels", arch, *formats), GPUS[arch]
    sources = "".join(path.read_text() for path in (ROOT / "ltserve/kernels/triton").glob("*.py"))
    absent = set() if arch in ("sm_89", "sm_90", "sm_100") else {"transpose_fp8_kernel"}
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"def (\w+_kernel)\(", sources)) - absent
    assert [kernel for kernel in kernels if kernel["shared"] > shared_bytes] == []
    if arch == "sm_90":  # which the tiles are chosen for. Sine and cosine alone keep 32 bytes in memory
        assert [kernel for kernel in kernels if kernel["spilled"] > 64] == []
        # Decoding launches three programs for each SM, and they overlap only if each has a third of its registers.
        decoding = [kernel for kernel in kernels if kernel["constants"].get("HALVINGS")]
        assert max(kernel["registers"] for kernel in decoding if kernel["constants"]["FORMAT"] == "bf16") <= 168
    backward = [kernel for kernel in kernels if re.search("matmul_backward|(query|key)_gradient", kernel["name"])]
    assert not instruction or all(kernel["mma"] for kernel in backward)
    # Small and large batches are bit-identical only if both multiply with the same kind of instruction.
    for kernel in kernels:
        if instruction and kernel["name"] in ("matmul_kernel", "expert_matmul_kernel", "attention_kernel"):
            assert kernel["mma"]
            assert all(name.startswith(instruction) for name in kernel["mma"]), kernel


def test_a_kernel_is_analysed_once_for_all_layers(monkeypatch):
    analysed = []
    monkeypatch.setattr(triton_kernel_wrap, "generate_ttir", lambda _, given, __: analysed.append(given["WIDTH"]))
    with aoti._kernels_analysed_once():
        for width in 64, 64, 128, 64:
            wrapped = triton.autotune([triton.Config({}, num_warps=8)], [])(sum_kernel)  # as torch does for each launch
            triton_kernel_wrap.generate_ttir(wrapped, {"x": torch.empty(width), "WIDTH": width}, {})
    assert analysed == [64, 128]


@pytest.mark.parametrize(
    ("config", "more"),
    [(TINY, []), pytest.param(MIXTRAL, ["combine", "expert_linear", "route"], marks=pytest.mark.slow)],
)
def test_a_model_exports_for_cuda(tmp_path, config, more):
    (graphs,) = script("export_model", make_llama(tmp_path / "tiny", config))
    few = "add_norm", "attention", "embed", "gated_act", "matmul", "quantize", "rope", "write_kv", *more
    expected = {
        "stage": ([*few, "query_tiles"], [False]),
        "few_stage": (few, [True]),
        "head": (["matmul"], [False]),
        "few_head": (["matmul"], [True]),
        "sample": (["sample"], []),
        "log_softmax": (["log_softmax"], []),
    }
    assert graphs == {
        role: {"ops": sorted(f"ltserve_gpu.{name}.default" for name in names), "device": "cuda:0", "few": flags}
        for role, (names, flags) in expected.items()
    }
