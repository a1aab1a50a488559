"""Serving adapters that PEFT wrote, from a server with two slots."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ltserve.package.lora_config import LoraConfig
from ltserve.spec.errors import LtserveError
from tests.adapters import (
    CONFIG,
    WEIGHTS,
    chats,
    edit_tensors,
    make_adapter,
    start_job,
    tensors,
    wait_for,
    with_adapter,
)
from tests.checkpoints import oracle_logprobs, random_ids, served_logprobs
from tests.compile.test_architectures import agree
from tests.harness import compile_package, serving, suspended, wait_until
from tests.harness import refusal as command_refusal
from tests.serving.wire import COMPLETIONS, deltas, events, open_stream, post, refusal

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
IDS = random_ids(100)
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def root(tiny_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters") / "root"
    for seed, name in enumerate("abc"):
        make_adapter(tiny_folder, root / name, seed)
    return root


@pytest.fixture(scope="module")
def server(tiny_package, root):
    flags = [flag for name in "abc" for flag in ("--adapter", f"{name}={root / name}")]
    with serving(tiny_package, *flags, "--adapter-dir", root, "--max-adapters", 2) as server:
        yield server


def load(server, name, path):
    return server.http.post(LOAD, json={"lora_name": name, "lora_path": str(path)})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"r": 9, "lora_alpha": 18, "use_rslora": True},
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": ["k_proj"]},
        {"r": 27},  # which takes both slots
        {"rank_pattern": {"up_proj": 3, "model.layers.1.self_attn.v_proj": 16}, "alpha_pattern": {"[ko]_proj": 5}},
        {"target_modules": r".*\.0\.mlp\.(up|down)_proj"},
        {"target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [1], "exclude_modules": ["gate_proj"]},
    ],
)
def test_an_adapter_gives_what_peft_gives(server, root, tiny_folder, settings):
    folder = make_adapter(tiny_folder, root / "tried", **settings)
    assert load(server, "tried", "tried").status_code == 200
    ours = served_logprobs(server, IDS, model="tried")
    agree(ours, oracle_logprobs(with_adapter(tiny_folder, folder), IDS))
    assert (ours - served_logprobs(server, IDS)).abs().max() > 0.1


@pytest.mark.slow
def test_a_merged_package_gives_what_peft_merges(tiny_folder, root, tmp_path):
    package = compile_package(tiny_folder, tmp_path / "merged.pt2", "--merge", root / "a")
    merged = with_adapter(tiny_folder, root / "a").merge_and_unload()
    with serving(package) as server:
        agree(served_logprobs(server, IDS), oracle_logprobs(merged, IDS))


def test_more_adapters_than_slots_give_the_bits_that_each_gives_alone(server):
    def ask(model):
        return server.complete(IDS[:20], model=model, n=3, seed=1, max_tokens=40, logprobs=0, ignore_eos=True)[
            "choices"
        ]

    names = ["a", "b", "c", server.model]
    alone = list(map(ask, names))
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, names * 3)) == alone * 3
    assert len({json.dumps(choices) for choices in alone}) == 4


def test_an_adapter_of_a_higher_rank_takes_several_slots(server, root, tiny_folder):
    def ask(model):
        reply = server.complete("Hello", model=model, max_tokens=12, **GREEDY)
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    assert load(server, "wide", make_adapter(tiny_folder, root / "wide", r=32)).status_code == 200
    alone = {model: ask(model) for model in ("a", "wide", "b", server.model)}
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, [*alone] * 6)) == [*alone.values()] * 6
    server.http.post(UNLOAD, json={"lora_name": "wide"}).raise_for_status()


def test_the_prefix_cache_keeps_adapters_apart(server):
    def ask(model):
        return server.complete(random_ids(100, seed=5), model=model, max_tokens=3, **GREEDY)

    cold, warm = ([ask(model) for model in ("a", "b", server.model)] for _ in range(2))
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in cold + warm] == [0] * 3 + [96] * 3
    assert [reply["choices"] for reply in cold] == [reply["choices"] for reply in warm]


def test_a_running_request_keeps_the_version_that_it_began_with(server, root):
    shutil.copytree(root / "a", root / "weekly")
    old = load(server, "weekly", "weekly").json()["system_fingerprint"]
    with suspended(server):
        running = open_stream(server, model="weekly", prompt=[5], max_tokens=2000, **GREEDY)
        wait_until(lambda: server.metric("num_requests_running"))
        shutil.copytree(root / "b", root / "weekly", dirs_exist_ok=True)
        new = load(server, "weekly", root / "weekly").json()["system_fingerprint"]
        assert server.metric("num_requests_running") == 1
        server.worker().kill()  # the restarted worker must find the old weights too
    chunks = events(running.read().decode())
    assert {chunk["system_fingerprint"] for chunk in chunks} == {old} != {new}
    expected = server.complete([5], model="a", max_tokens=2000, **GREEDY)["choices"][0]["text"]
    assert "".join(delta["text"] for delta in deltas(chunks)) == expected
    assert server.complete([5], model="weekly")["system_fingerprint"] == new
    assert torch.equal(served_logprobs(server, IDS, model="weekly"), served_logprobs(server, IDS, model="b"))


def test_an_unload_waits_for_running_requests_and_refuses_new_ones(server):
    load(server, "passing", "c")
    with ThreadPoolExecutor(1) as pool:
        with suspended(server):
            running = open_stream(server, model="passing", prompt=[5], n=3, max_tokens=1000, ignore_eos=True)
            unloading = pool.submit(post, server, UNLOAD, lora_name="passing")
            wait_until(lambda: server.status("/v1/models/passing") == 404)
            assert refusal(server.http.post(COMPLETIONS, json={"model": "passing", "prompt": "Hi"}), 404)
            assert not unloading.done()
        assert unloading.result()["unloaded"]
    assert server.metric("num_requests_running") == 0
    assert deltas(events(running.read().decode()), 2)[-1]["finish_reason"] == "length"
    assert refusal(server.http.post(UNLOAD, json={"lora_name": "passing"}), 404)


def test_the_base_is_listed_first(server):
    base, *others = server.openai.models.list()
    assert base.parent is None
    assert {(model.id, model.parent) for model in others} >= {(name, base.id) for name in "abc"}


def first_changed(change):
    return lambda found: found | {min(found): change(found[min(found)])}


def first_renamed(found):
    return {("x." if name == min(found) else "") + name: tensor for name, tensor in found.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: {f"x.{name}": tensor for name, tensor in found.items()}, "would be ignored: x.base_model"),
        (first_renamed, "would be ignored: x.base_model"),
        (lambda found: dict(sorted(found.items())[1:]), "lacks tensors"),
        (first_changed(lambda tensor: tensor * torch.nan), "NaN"),
        (first_changed(lambda tensor: tensor.T.contiguous()), "has shape [136, 8]"),
        (first_changed(lambda tensor: tensor.int()), "is I32"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_and_the_old_version_stays(server, root, change, message):
    before = server.http.get("/v1/models/a").json()
    folder = edit_tensors(shutil.copytree(root / "b", root / "faulty", dirs_exist_ok=True), change)
    assert message in refusal(load(server, "a", folder))["message"]
    assert server.http.get("/v1/models/a").json() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "embed_tokens"),
        ({"r": 33}, "--max-lora-rank"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_is_not_plain_lora_is_refused_by_name(server, root, tiny_folder, settings, message):
    assert message in refusal(load(server, "odd", make_adapter(tiny_folder, root / "odd", **settings)))["message"]


def test_experts_from_a_peft_that_transposed_them_are_refused():
    def config(version):
        fields = {"peft_type": "LORA", "target_modules": [], "target_parameters": ["gate_up_proj"]}
        return LoraConfig.decode(json.dumps(fields | {"peft_version": version}).encode())

    assert config("0.19.1") == config("0.22.0.dev0@1a2b")
    with pytest.raises(LtserveError, match="transposed its experts"):
        config("0.19.0")


def test_a_setting_from_the_future_is_refused_unless_it_is_off(server, root):
    folder, config = shutil.copytree(root / "a", root / "future"), json.loads((root / "a" / CONFIG).read_text())
    (folder / CONFIG).write_text(json.dumps(config | {"use_magic": False}), encoding="utf-8-sig")
    assert load(server, "future", "future").status_code == 200
    (folder / CONFIG).write_text(json.dumps(config | {"use_magic": True}))
    assert "use_magic" in refusal(load(server, "future", "future"))["message"]


@pytest.mark.parametrize("change", [{"lora_alpha": 1e300}, {"lora_alpha": 10**400}, {"rank_pattern": {"q": 10**400}}])
def test_a_number_out_of_range_is_refused(server, root, change):
    folder = shutil.copytree(root / "a", root / "vast", dirs_exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | change))
    assert min(change) in refusal(load(server, "vast", "vast"))["message"]


def test_a_pickle_is_refused(server, root):
    folder = shutil.copytree(root / "a", root / "pickled")
    torch.save(tensors(folder), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    assert "a pickle" in refusal(load(server, "pickled", "pickled"))["message"]


def test_an_adapter_that_overflows_fails_its_own_requests_and_jobs_alone(server, root):
    edit_tensors(shutil.copytree(root / "a", root / "huge"), lambda found: {k: v * 1e25 for k, v in found.items()})
    assert load(server, "huge", "huge").status_code == 200
    running = open_stream(server, model="a", prompt=[5], max_tokens=1000, **GREEDY)
    for _ in range(2):
        assert "NaN" in refusal(server.http.post(COMPLETIONS, json={"model": "huge", "prompt": IDS}), 500)["message"]
    expected = server.complete([5], model="a", max_tokens=1000, **GREEDY)["choices"][0]["text"]
    assert "".join(delta["text"] for delta in deltas(events(running.read().decode()))) == expected
    assert "the loss is NaN" in wait_for(server, start_job(server, chats(2), model="huge")).error.message


def test_a_path_stays_inside_the_adapter_folder(server, root):
    sibling = shutil.copytree(root / "a", root.parent / "sibling")
    (root / "link").symlink_to(sibling)
    (shutil.copytree(root / "a", root / "half") / WEIGHTS).unlink()
    (root / "half" / WEIGHTS).symlink_to(sibling / WEIGHTS)
    for path in "../sibling", sibling, "link", "half":
        assert "outside --adapter-dir" in refusal(load(server, "escaped", path))["message"]


def test_paths_need_an_adapter_folder(tiny_server, root):
    assert "--adapter-dir" in refusal(load(tiny_server, "a", root / "a"))["message"]


def test_the_base_cannot_be_shadowed(server):
    assert refusal(load(server, server.model, "a"))["param"] == "lora_name"


def test_a_bad_flag_stops_the_server_from_starting(tiny_package, tmp_path):
    assert "not a PEFT adapter" in command_refusal("lt-serve", tiny_package, "--port", 0, "--adapter", f"a={tmp_path}")
