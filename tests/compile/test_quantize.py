"""`--quant`, `--kv-dtype`, `--calibrate` and `--check`, through the commands."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tokenizers import Tokenizer

from ltserve.models.checkpoint import PackageStore
from ltserve.package.reader import Package
from ltserve.quant.formats import FORMATS
from tests.checkpoints import oracle, oracle_logprobs, random_ids, served_logprobs
from tests.compile.test_programs import OWN_ARCHITECTURE, write
from tests.conftest import ROOT
from tests.harness import SMOL, compile_package, refusal, run, serving

TEXT = ROOT / "LICENSE"
CALIBRATION = ROOT / "tests/compile/calibration.txt"  # never edited, since the limits below depend on it


def checked(*args, cwd=None):
    done = run("lt-compile", *args, "--check", TEXT, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def figure(report, name):
    return float(re.search(rf"^{name} +([\d.]+)", report, re.MULTILINE)[1])


@pytest.fixture(scope="module")
def nvfp4(tiny_package, tmp_path_factory):
    """An NVFP4 package converted from the 16-bit one under the default name, and its `--check` report."""
    folder = tmp_path_factory.mktemp("nvfp4")
    report = checked(tiny_package, "--quant", "nvfp4", "--kv-dtype", "fp8", cwd=folder)
    return folder / "tiny-nvfp4-kvfp8.pt2", report


def test_the_package_holds_what_its_formats_imply(nvfp4):
    package = Package.open(nvfp4[0])
    formats = {name: matrix.dtype for name, matrix in package.manifest.matrices.items()}
    assert formats.pop("model.embed_tokens.weight") == "int8"  # once, though it is the head too
    assert list(formats.values()) == ["nvfp4"] * 14
    implied = 49152 * 64 * 34 / 32 + 2 * (64 * 64 * 3 + 64 * 136 * 3) * 9 / 16
    assert implied < package.native().weight_bytes < implied + 20_000
    assert "nvfp4" in run("lt-compile", nvfp4[0], "--inspect").stdout


def test_serving_matches_the_dequantized_weights_in_any_batch(nvfp4, tiny_folder):
    package, model, ids = Package.open(nvfp4[0]), oracle(tiny_folder), random_ids(300)
    before = oracle_logprobs(model, ids)
    for name, matrix in package.manifest.matrices.items():
        model.get_parameter(name).data = FORMATS[matrix.dtype].decode(PackageStore(package).matrix(name), matrix.shape)
    decoded = oracle_logprobs(model, ids)
    with serving(nvfp4[0], "--speculate", "ngram") as server, ThreadPoolExecutor(8) as pool:
        alone = served_logprobs(server, ids)
        batched = pool.map(lambda length: served_logprobs(server, ids[:length]), range(20, 300, 35))
        assert all(torch.equal(part, alone[: len(part)]) for part in batched)
        choice = server.complete(ids, max_tokens=40, seed=1, logprobs=0, return_token_ids=True)["choices"][0]
        assert served_logprobs(server, ids + choice["token_ids"])[299:].tolist() == choice["logprobs"]["token_logprobs"]
    # What is left is the rounding of activations and of the KV cache, which is far below that of 4-bit weights.
    assert (alone - decoded).abs().mean() < (before - decoded).abs().mean() / 3


def test_the_report_is_what_transformers_would_compute(nvfp4, tiny_folder):
    model, tokenizer = oracle(tiny_folder), Tokenizer.from_file(str(tiny_folder / "tokenizer.json"))
    ids = tokenizer.encode(TEXT.read_text()).ids
    windows = [ids[i : i + 512] for i in range(0, len(ids), 512)][:6]
    with serving(nvfp4[0]) as server:
        served = torch.cat([served_logprobs(server, window) for window in windows])
    exact = torch.cat([oracle_logprobs(model, window) for window in windows])
    assert figure(nvfp4[1], "perplexity") == pytest.approx((-served.mean()).exp().item(), rel=1e-4)
    assert float(re.search(r"model's is ([\d.]+)", nvfp4[1])[1]) == pytest.approx(
        (-exact.mean()).exp().item(), rel=1e-4
    )
    assert 0 < figure(nvfp4[1], "top-1 agreement") < 100


@pytest.mark.slow
def test_calibration_lowers_the_divergence(nvfp4, tiny_folder, tmp_path):
    report = checked(
        tiny_folder, "-o", tmp_path / "c.pt2", "--quant", "nvfp4", "--kv-dtype", "fp8", "--calibrate", CALIBRATION
    )
    assert 0 < figure(report, "KL divergence") < figure(nvfp4[1], "KL divergence")
    assert Package.open(tmp_path / "c.pt2").manifest.calibration


@pytest.mark.slow
def test_a_rebuild_keeps_every_code_and_setting(nvfp4, tmp_path):
    copy = shutil.copy(nvfp4[0], tmp_path / "copy.pt2")
    before, after = Package.open(copy).manifest, Package.open(compile_package(copy, copy)).manifest
    assert (after.checksums, after.matrices, after.kv_dtype) == (before.checksums, before.matrices, "fp8")


@pytest.mark.slow
def test_serving_converts_a_package_that_is_not_as_asked(nvfp4, tiny_package):
    with serving(tiny_package, "--quant", "nvfp4", "--kv-dtype", "fp8") as converted, serving(nvfp4[0]) as direct:
        assert torch.equal(served_logprobs(converted, random_ids(50)), served_logprobs(direct, random_ids(50)))


@pytest.mark.slow
def test_what_cannot_be_done_is_named(nvfp4, tiny_package, tmp_path):
    output = tmp_path / "out.pt2"
    assert "already quantized to nvfp4" in refusal("lt-compile", nvfp4[0], "--quant", "int8", "-o", output)
    assert "'int4' is not one of" in refusal("lt-compile", tiny_package, "--quant", "int4")
    assert "for the 4-bit formats" in refusal("lt-compile", tiny_package, "--quant", "int8", "--calibrate", TEXT)
    (short := tmp_path / "short.txt").write_text("Too short.")
    assert "has 3 tokens" in refusal("lt-compile", tiny_package, "--quant", "mxfp4", "--calibrate", short, "-o", output)
    assert "they need the 16-bit model" in checked(nvfp4[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ([], 0),
        (["--quant", "int8"], 0.005),
        (["--quant", "fp8"], 0.02),
        (["--quant", "fp8-block"], 0.02),
        (["--quant", "nvfp4"], 0.16),
        (["--quant", "nvfp4", "--calibrate", CALIBRATION], 0.12),
    ],
)
def test_the_divergence_of_smollm2(options, limit, tmp_path):
    assert figure(checked(SMOL, *options, "-o", tmp_path / "smol.pt2"), "KL divergence") <= limit


@pytest.mark.slow
@torch.no_grad()
def test_an_fp8_cache_costs_what_its_rounding_costs_transformers(tmp_path):
    def rounded(module, query, key, value, *arguments, **options):
        scales = [x.abs().amax(-1, keepdim=True) / 448 for x in (key, value)]
        key, value = ((x / s).to(torch.float8_e4m3fn).float() * s for x, s in zip((key, value), scales, strict=True))
        return transformers.AttentionInterface()["sdpa"](module, query, key, value, *arguments, **options)

    transformers.AttentionInterface.register("fp8_cache", rounded)
    exact, theirs = oracle(SMOL), oracle(SMOL)
    theirs.set_attn_implementation("fp8_cache")
    ids, divergences = Tokenizer.from_pretrained(SMOL).encode(TEXT.read_text()).ids, []
    for window in torch.tensor(ids).split(512):
        p, q = (model(window[None]).logits[0, :-1].log_softmax(-1) for model in (exact, theirs))
        divergences.append((p.exp() * (p - q)).sum(-1))
    ours = figure(checked(SMOL, "--kv-dtype", "fp8", "-o", tmp_path / "smol.pt2"), "KL divergence")
    assert ours == pytest.approx(torch.cat(divergences).mean().item(), rel=0.15)  # ties break differently per layer


@pytest.mark.slow
@pytest.mark.parametrize(("quant", "limit"), [("bf16", 1e-5), ("int8", 0.005)])
def test_a_custom_architecture_is_checked_against_its_own_values(tiny_folder, tmp_path, quant, limit):
    program = write(tmp_path, tiny_folder, OWN_ARCHITECTURE)  # each run of it makes different values
    assert figure(checked(program, "--quant", quant, "-o", tmp_path / "own.pt2"), "KL divergence") <= limit
