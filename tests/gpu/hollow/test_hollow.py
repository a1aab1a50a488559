"""The host side of GPU support, on a CUDA build of torch and a stub ("hollow") driver: `make test-cuda-build`.

Inductor compiles the graphs, the workers load and capture them, Triton launches the trainer's kernels, and torch checks
each tensor's device. No value is computed, so this says nothing about results or speed.
"""

import os
import re
import subprocess
import zipfile
from collections import Counter
from pathlib import Path

import pytest

from ltserve.spec.target import CUDA_GRAPH_SIZES, FEW_TOKENS
from tests.adapters import make_adapter
from tests.gpu.journey import PROMPTS, answers, tune
from tests.gpu.models import TINY, make_llama
from tests.harness import compile_package, run, serving

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def hollow(tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("hollow"), Path(__file__).parent
    driver, home = folder / "libcuda.so.1", os.environ.get("CUDA_HOME", "/usr/local/cuda")
    flags = "-shared", "-fPIC", f"-I{home}/include", f"-Wl,-soname,{driver.name}"
    subprocess.run(["cc", *flags, here / "driver.c", "-o", driver], check=True, timeout=60)
    for name in "libcuda.so", "libnvidia-ml.so.1":
        (folder / name).symlink_to(driver)
    paths = {"LD_PRELOAD": driver, "LD_LIBRARY_PATH": folder, "LIBRARY_PATH": folder, "TRITON_LIBCUDA_PATH": folder}
    paths |= {"PYTHONPATH": here, "CUDA_HOME": home, "TRITON_CACHE_DIR": folder / "triton"}
    return {name: str(path) for name, path in paths.items()} | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}


@pytest.fixture(scope="module")
def folder(once):
    return once("bytes", make_llama)


def use(server, **settings):
    assert [len(tokens) for tokens, _ in answers(server)] == [4, 4, 4]
    answers(server, temperature=1, top_p=0.9, frequency_penalty=1, logit_bias={"5": 1}, echo=True, min_tokens=2)
    answers(server, guided_regex="!{9}", ignore_eos=False)  # token 0, the only one that the stub ever samples
    name, steps = tune(server, dropout=0.1, **settings)
    assert len(steps) == 2
    answers(server, model=name)
    ledgers = server.http.get("/profile").json()["models"][0]["ledgers"]
    assert all(abs(ledger["held"]["unaccounted"]) < 1 << 20 for ledger in ledgers), ledgers
    assert server.metric("worker_restarts_total") == 0
    return ledgers


def test_compiling_holds_the_weights_once(hollow, tmp_path):
    """The model's largest matrix is 128 MiB, and no other tensor comes close."""
    sizes = {"hidden_size": 2048, "intermediate_size": 16384, "num_attention_heads": 16, "num_hidden_layers": 1}
    done = run("lt-compile", make_llama(tmp_path / "wide", TINY | sizes), "-o", tmp_path / "wide.pt2", env=hollow)
    assert done.returncode == 0, done.stderr
    lowering = done.stderr.partition("Compiling the graphs ...")[2].partition("Compiling the graphs: done")[0]
    assert lowering.count("hollow: took 100 MiB") == 2  # the placeholder, and what its kernel is tried on


def test_one_gpu(hollow, folder, tmp_path):
    package = compile_package(folder, tmp_path / "one.pt2", env=hollow)
    assert sum(name.endswith(".cubin") for name in zipfile.ZipFile(package).namelist()) > 10
    assert re.search(r"built for .*\+cuda.*, sm_90", run("lt-compile", package, "--inspect", env=hollow).stdout)
    adapters = [f"--adapter=a{i}={make_adapter(folder, tmp_path / f'a{i}', seed=i)}" for i in range(2)]
    options = "--data-dir", tmp_path / "data", "--max-adapters", 1, "--host-memory", "64MiB", "--speculate", "ngram"
    with serving(package, *options, *adapters, "--train-precision", "fp16", env=hollow) as server:
        assert "Device: an sm_90 GPU, as this machine has Hollow H100" in server.log
        for name in "a0", "a1", "a0":  # through the host's pool
            answers(server, PROMPTS[1:], model=name)
        assert "libtriton" not in Path(f"/proc/{server.worker().pid}/maps").read_text()  # nothing was compiled
        (ledger,) = use(server, gradient_checkpointing=True)
        assert ledger["device"] == "cuda:0"
        # The tiny model has two blocks. Large steps list their query tiles once, and have no splits to merge.
        launches = Counter(map(int, re.findall(r"hollow: captured (\d+)", server.log)))
        few, many = sum(size <= FEW_TOKENS for size in CUDA_GRAPH_SIZES), sum(s > FEW_TOKENS for s in CUDA_GRAPH_SIZES)
        assert launches == {2 + 2 * 9: few, 2 + 2 * 13: few, 3 + 2 * 8: many, 3 + 2 * 12: many}
        assert "hollow: replayed" in server.log


def test_a_job_borrows_from_the_kv_pool(hollow, folder, tmp_path):
    package = compile_package(folder, tmp_path / "one.pt2", env=hollow)
    with serving(
        package, "--data-dir", tmp_path / "data", "--memory", "3GiB", "--max-adapters", 32, env=hollow
    ) as server:

        def pool():
            return server.http.get("/profile").json()["models"][0]["ledgers"][0]["held"]["kv_free"]

        before = pool()
        use(server, rank=512)  # whose weights, gradient and moments take 16 MiB, so several of the pool's chunks
        assert before > 1.7 * 2**30
        assert pool() < before - (8 << 20)  # until requests reach those blocks again


@pytest.mark.parametrize("visible", ["0,1,2,3", "0"], ids=["nccl", "sharing"])
def test_four_ranks(hollow, once, folder, tmp_path, visible):
    options = "--tp", 2, "--pp", 2, "--quant", "nvfp4", "--kv-dtype", "fp8"
    package = once("grid.pt2", lambda path: compile_package(folder, path, *options, env=hollow))
    env = hollow | {"CUDA_VISIBLE_DEVICES": visible}
    with serving(package, "--data-dir", tmp_path, "--memory", "20GiB", env=env) as server:
        devices = [ledger["device"] for ledger in use(server)]
        apart = visible != "0"
        assert devices == [f"cuda:{i * apart}" for i in range(4)]
        assert ("hollow: gathered in a capture" in server.log) == ("hollow: captured" in server.log) == apart
        assert all(address.startswith("127.") for address in server.listeners())
