"""Choosing a device, on made-up machines."""

from types import SimpleNamespace

import pynvml
import pytest

from ltserve.host import accelerators
from ltserve.package import platforms
from ltserve.spec.errors import LtserveError
from ltserve.spec.target import CPU, Target
from tests.harness import refusal

CARDS = [("V100", (7, 0)), ("A100", (8, 0)), ("H100", (9, 0))]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """It has NVIDIA's and AMD's GPUs both, so the build of torch decides."""
    fakes = {
        "Init": lambda: None,
        "DeviceGetCount": lambda: len(CARDS),
        "DeviceGetHandleByIndex": lambda i: i,
        "DeviceGetUUID": lambda i: f"GPU-{i}abc",
        "DeviceGetHandleByUUID": lambda name: 9,
        "DeviceGetDeviceHandleFromMigDeviceHandle": lambda part: 2,
        "DeviceGetName": lambda i: CARDS[i][0],
        "DeviceGetCudaComputeCapability": lambda i: CARDS[i][1],
        "DeviceGetMemoryInfo": lambda i: SimpleNamespace(total=10 if i == 9 else 80),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", fake)
    for node, version in enumerate([0, 90010, 90402]):
        (tmp_path / f"{node}/mem_banks/0").mkdir(parents=True)
        (tmp_path / f"{node}/properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
        (tmp_path / f"{node}/mem_banks/0/properties").write_text("heap_type 1\nsize_in_bytes 192\n")
    monkeypatch.setattr(accelerators, "_AMD_NODES", tmp_path)

    def become(build, visible=None):
        monkeypatch.setattr(accelerators, "torch_builds", lambda: [build] if build else [])
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        accelerators.detect.cache_clear()

    yield become
    accelerators.detect.cache_clear()


@pytest.mark.parametrize(
    ("build", "visible", "arch", "reason"),
    [
        ("cuda13.0", None, "sm_80", "A100"),
        ("cuda13.0", "2, 1", "sm_90", "H100"),
        ("cuda13.0", "GPU-2a", "sm_90", "H100"),
        ("cuda13.0", "MIG-1", "sm_90", "H100"),
        ("cuda13.0", "0", None, "does not support an sm_70 GPU, such as this V100"),
        ("cuda13.0", "", None, "no NVIDIA GPU is visible"),
        ("cuda13.0", "-1,2", None, "no NVIDIA GPU is visible"),
        ("hip7.1", "0", None, "does not support a gfx90a GPU"),
        ("hip7.1", None, "gfx942", "AMD gfx942"),
        ("hip7.1", "1", "gfx942", "AMD gfx942"),
        (None, None, None, "torch is built for the CPU alone"),
    ],
)
def test_auto_says_which_and_why(machine, build, visible, arch, reason):
    machine(build, visible)
    target, why = accelerators.choose("auto", None)
    assert target == Target(arch)
    assert reason in why
    assert accelerators.choose("cpu", None)[0] == CPU


def test_an_arch_chooses_among_the_gpus_here(machine):
    machine("cuda13.0")
    assert {accelerators.choose("auto", name)[0] for name in ("sm_90", "sm90a", "9.0", "90")} == {Target("sm_90")}
    for arch, message in ("sm_100", "this machine has sm_80, sm_90"), ("hopper", "such as sm_90"):
        with pytest.raises(LtserveError, match=message):
            accelerators.choose("cuda", arch)


def test_a_package_needs_its_own_gpu_and_build_of_torch(machine):
    machine("cuda13.0", "2")
    needs = platforms.describe([], [], Target("sm_90"))
    assert platforms.incompatibility(needs) is None
    machine("cuda13.0", "1")
    assert platforms.incompatibility(needs) == "it was built for an sm_90 GPU, and this machine has an sm_80 GPU"
    machine("cuda12.8", "2")
    assert "+cuda13.0, and torch" in platforms.incompatibility(needs)


def test_what_a_gpu_cannot_run_is_refused_by_name(tiny_folder):
    plan = "lt-profile", tiny_folder, "--cuda-arch", "sm_80", "--memory", "40GiB"
    assert "sm_80 GPU cannot run fp8 weights or an fp8 KV cache" in refusal(
        *plan, "--quant", "fp8", "--kv-dtype", "fp8"
    )
    assert [Target(arch).precision("auto") for arch in ("sm_75", "sm_80", "gfx942")] == ["fp16", "bf16", "bf16"]
    with pytest.raises(LtserveError, match="gfx1100 GPU is not supported"):
        Target("gfx1100").check({"bf16"}, "auto")
    for target, message in (Target("sm_75"), "has no tf32"), (CPU, "the CPU trains in float32"):
        with pytest.raises(LtserveError, match=message):
            target.precision("tf32")
