"""Packages that are damaged, foreign or from another machine; and what serving one needs."""

import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.export.pt2_archive import PT2ArchiveReader

from ltserve.package.reader import Package
from tests.checkpoints import make_checkpoint, oracle, oracle_logprobs, random_ids, served_logprobs
from tests.compile.test_architectures import agree
from tests.harness import compile_package, refusal, run, serving, wait_until

UP = "archive/extra/weights/model.layers.0.mlp.up_proj.weight.safetensors"


def rewrite(source, target, change):
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["archive/extra/manifest.json"])
    change(manifest, members)
    members["archive/extra/manifest.json"] = json.dumps(manifest)
    with zipfile.ZipFile(target, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return target


def needing(**needs):
    return lambda manifest, _: manifest["native"]["platform"].update(needs)


def test_it_is_pytorchs_archive_and_the_code_holds_no_weights(smol_package):
    assert "extra/manifest.json" in PT2ArchiveReader(str(smol_package)).get_file_names()
    package = Package.open(smol_package)
    assert package.size(package.native().ranks[0].graphs["stage"].library) < 4e6
    assert smol_package.stat().st_size < 2 * 134_515_008 + 10e6  # the tied embedding is stored once


def test_inspect(smol_package):
    shown = run("lt-compile", smol_package, "--inspect").stdout
    for fact in (
        "SmolLM2-135M-Instruct@",
        "llama",
        "134,515,008 bfloat16",
        "8192 tokens",
        torch.__version__[:4],
        "yes",
    ):
        assert fact in shown


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "is not a .pt2 package"),
        (lambda data: b"GGUF" + bytes(99), "is not a .pt2 package"),
        (lambda data: data[:1_000_000] + bytes([data[1_000_000] ^ 1]) + data[1_000_001:], "embed_tokens"),
    ],
)
def test_a_damaged_file_is_named(tiny_package, tmp_path, damage, message):
    (path := tmp_path / "bad.pt2").write_bytes(damage(tiny_package.read_bytes()))
    assert message in refusal("lt-serve", path, "--port", 0)
    assert message in refusal("lt-compile", path, "--inspect")


def test_threads_can_read_one_package(tiny_package):
    package = Package.open(tiny_package)
    members = package.members("extra/weights/model.layers") * 50
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(package.read, members)) == list(map(package.read, members))


def test_another_tools_package_is_refused(tmp_path):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), tmp_path / "foreign.pt2")
    assert "is not an ltserve package" in refusal("lt-serve", tmp_path / "foreign.pt2", "--port", 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (needing(cpu_features=["avx2", "avx1024"]), "needs the CPU features avx1024, which this CPU lacks; rebuild"),
        (needing(libraries={"GLIBC": "9.1"}), "needs GLIBC 9.1, and this system has 2."),
        (needing(libraries={"GLIBCXX": "3.4.999"}), "needs GLIBCXX 3.4.999, and this system has 3.4."),
        (needing(os="plan9"), "built for plan9"),
        (lambda manifest, _: manifest.update(format=99), "format 99 and this release reads 1; upgrade"),
        (lambda manifest, _: manifest.pop("vocab_size"), "vocab_size"),
        (lambda _, members: members.pop(UP), "up_proj.weight.safetensors is missing"),
    ],
)
def test_a_package_that_does_not_fit_is_refused_before_native_code_loads(tiny_package, tmp_path, change, message):
    path = rewrite(tiny_package, tmp_path / "other.pt2", change)
    assert message in refusal("lt-serve", path, "--port", 0, env={"LT_CACHE_DIR": str(tmp_path / "cache")})
    assert not (tmp_path / "cache").exists()


def test_swapped_weights_fail_their_checksum(tiny_package, tmp_path):
    path = rewrite(
        tiny_package, tmp_path / "x.pt2", lambda _, members: members.update({UP: members[UP][:-2] + bytes(2)})
    )
    assert "does not match its checksum" in refusal("lt-serve", path, "--port", 0)


def test_a_package_that_needs_less_loads_quietly(tiny_package, tmp_path):
    with serving(
        rewrite(tiny_package, tmp_path / "modest.pt2", needing(cpu_features=[])), "--no-log-requests"
    ) as server:
        assert server.complete("Hi", max_tokens=1)["usage"]["completion_tokens"] == 1
        lines = wait_until(lambda: f"Dashboard: {server.url}/dashboard" in server.log and server.log.splitlines())
        words = [line.split()[0] for line in lines]
        words[1:3] = sorted(words[1:3])  # the data folder opens while the workers start
        assert words == ["Device:", "Data", "Workers", "Serving", "Dashboard:"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (needing(torch="2.9.0"), f"built with torch 2.9.0, and torch {torch.__version__.partition('+')[0]} is"),
        pytest.param(
            lambda manifest, _: manifest.update(native_version=0, native="unknown"),
            "whose kernels differ",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_rebuild_that_an_error_names_works(tiny_package, tiny_server, tmp_path, change, message):
    path = rewrite(tiny_package, tmp_path / "old.pt2", change)
    said = refusal("lt-serve", path, "--port", 0)
    assert message in said
    assert f"lt-compile {path}" in said
    assert "runs here     no" in run("lt-compile", path, "--inspect").stdout
    assert run("lt-compile", path).returncode == 0
    with serving(path) as server:
        assert server.model == tiny_server.model
        assert torch.equal(served_logprobs(server, random_ids(50)), served_logprobs(tiny_server, random_ids(50)))


def test_serving_needs_no_compiler_cache_or_network_and_kills_leave_no_files(tiny_package, tmp_path):
    for folder in ("bin", "home", "tmp"):
        (tmp_path / folder).mkdir()
    for name in ("g++", "gcc", "c++", "cc", "clang++"):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\necho >{tmp_path}/a-compiler-ran\n")
        (tmp_path / "bin" / name).chmod(0o755)
    env = {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp"), "HF_HUB_OFFLINE": "1"}
    env |= {"LT_CACHE_DIR": "", "XDG_CACHE_HOME": ""}
    listings = []
    for path in ["", str(tmp_path / "bin"), ""]:
        with serving(tiny_package, env=env | {"PATH": path}) as server:
            assert server.complete("Hi", max_tokens=1)["usage"]["completion_tokens"] == 1
            server.worker().kill()
        listings.append(sorted(tmp_path.rglob("*")))
    assert listings[0] == listings[1] == listings[2]
    assert not (tmp_path / "a-compiler-ran").exists()
    assert not list((tmp_path / "tmp").iterdir())


def test_one_writable_folder_is_enough_and_none_names_the_setting(tiny_package, tmp_path):
    env = {"HOME": os.devnull, "LT_CACHE_DIR": "", "XDG_CACHE_HOME": ""}
    with serving(tiny_package, env=env | {"TMPDIR": str(tmp_path)}) as server:
        assert server.complete("Hi", max_tokens=1)["usage"]["completion_tokens"] == 1
    assert list(tmp_path.rglob("kernels.so"))
    assert "set LT_CACHE_DIR" in refusal("lt-serve", tiny_package, "--port", 0, env=env | {"TMPDIR": os.devnull})


@pytest.mark.slow
def test_weights_past_two_gigabytes(tmp_path):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 17, "num_attention_heads": 32}
    folder = make_checkpoint(tmp_path / "large", std=0.01, **shape, num_key_value_heads=32)
    package = compile_package(folder, tmp_path / "large.pt2")
    assert package.stat().st_size > 2.2e9
    with serving(package) as server:
        agree(served_logprobs(server, random_ids(40)), oracle_logprobs(oracle(folder), random_ids(40)))


def test_an_index_that_overstates_a_size_is_damage(tiny_package, tmp_path):
    data = bytearray(tiny_package.read_bytes())
    data[data.rindex(UP.encode()) - 19] = 1  # the top byte of the size, in the entry that ends with the name
    (tmp_path / "bad.pt2").write_bytes(data)
    assert "is not of the size" in refusal("lt-compile", tmp_path / "bad.pt2", "--inspect")
