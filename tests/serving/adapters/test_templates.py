"""An adapter keeps the chat template that it was trained with, and fits only its own base's tokenizer."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from ltserve.package.adapter import AdapterFiles
from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.text.compatibility import check_adapter, name_different_models
from tests.adapters import CONFIG, chats, download, finish, jsonl, make_adapter, start_job
from tests.harness import SMOL, compile_package, run, serving
from tests.serving import wire
from tests.text.test_tools import TOOLS

HASHES = "{% for m in messages %}### {{ m.role }}: {{ m.content }}\n{% endfor %}"
HASHES += "{% if add_generation_prompt %}### assistant:{% endif %}"
HI = [{"role": "user", "content": "Hi"}]
HI_WITH_HASHES = [3757, 2914, 42, 21041, 198, 3757, 11173, 42]


@pytest.fixture(scope="module")
def root(tiny_folder, tmp_path_factory):
    make_adapter(tiny_folder, (root := tmp_path_factory.mktemp("adapters")) / "plain")
    (shutil.copytree(root / "plain", root / "hashes") / "chat_template.jinja").write_text(HASHES)
    return root


@pytest.fixture(scope="module")
def server(tiny_package, root):
    with serving(tiny_package, "--adapter-dir", root, f"--adapter=hashes={root / 'hashes'}") as server:
        yield server


def prompt(server, model, messages=HI, **more):
    asked = {"model": model, "messages": messages, "max_tokens": 1, "return_token_ids": True, **more}
    return wire.post(server, "/v1/chat/completions", **asked)["prompt_token_ids"]


def load(server, name, **more):
    return server.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": name, **more})


def saved_by_transformers(root, tiny_folder, name, change):
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)
    change(tokenizer)
    tokenizer.save_pretrained(shutil.copytree(root / "plain", root / name))


def test_each_adapter_and_each_version_of_a_name_has_its_own_template(server, root):
    assert prompt(server, "hashes") == wire.post(server, "/tokenize", model="hashes", messages=HI)["tokens"]
    assert prompt(server, "hashes") == HI_WITH_HASHES
    older = shutil.copytree(root / "plain", root / "older")
    (older / "tokenizer_config.json").write_text(json.dumps({"chat_template": HASHES}))
    assert load(server, "older").is_success and prompt(server, "older") == HI_WITH_HASHES

    wire.post(server, "/v1/names/n/promote", model="plain")
    wire.post(server, "/v1/names/n/promote", model="hashes", canary=0.5)
    seen = {tuple(prompt(server, "n", user=f"u{i}")) for i in range(20)}
    assert seen == {tuple(HI_WITH_HASHES), tuple(prompt(server, server.model))} and len(seen) == 2

    (older / "chat_template.jinja").write_text("{% if %}")
    assert "does not parse" in wire.refusal(load(server, "older"))["message"]


def test_transformers_gives_a_tuned_adapter_the_prompts_that_we_give(server, root, tiny_package, tmp_path):
    (template := tmp_path / "hashes.jinja").write_text(HASHES)
    (data := tmp_path / "train.jsonl").write_bytes(jsonl(chats(4)))
    done = run(
        "lt-tune", tiny_package, "--data", data, "--epochs", 1, "--chat-template", template, "-o", root / "tuned"
    )
    assert done.returncode == 0, done.stderr
    assert load(server, "tuned").is_success and prompt(server, "tuned") == HI_WITH_HASHES
    further = finish(server, start_job(server, chats(4), model="tuned", n_epochs=1))
    assert prompt(server, further.fine_tuned_model) == HI_WITH_HASHES

    messages = [{"role": "user", "content": "Add\n\n  12 and 3"}]
    for model, folder in (
        ("tuned", root / "tuned"),
        (further.fine_tuned_model, download(server, further, tmp_path / "x")),
    ):
        theirs = AutoTokenizer.from_pretrained(folder)
        for tools in None, TOOLS:
            ids = theirs.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False)
            assert ids == prompt(server, model, messages, tools=tools)
            assert ("You can call these functions" in theirs.decode(ids)) == bool(tools)

    (shutil.copytree(tmp_path / "x", root / "bare") / "chat_template.jinja").unlink()
    assert load(server, "bare").is_success
    assert server.http.delete(f"/v1/files/{further.training_file}?cascade=true").is_success
    assert server.status("/v1/models/bare") == 404


@pytest.mark.slow
def test_a_merged_model_keeps_the_adapters_template(tiny_package, root, tmp_path):
    merged = Package.open(compile_package(tiny_package, tmp_path / "merged.pt2", "--merge", root / "hashes"))
    assert merged.text_files()["chat_template.jinja"].decode() == HASHES


def test_another_tokenizer_is_refused_and_the_same_one_saved_again_is_not(server, root, tiny_folder):
    saved_by_transformers(root, tiny_folder, "same", lambda each: each.add_special_tokens({"pad_token": "<|PAD|>"}))
    assert load(server, "same").is_success
    changes = {
        "'Zürich' the id 49152": lambda each: each.add_tokens(["Zürich"]),
        "its eos_token": lambda each: each.add_special_tokens({"eos_token": "<|endoftext|>"}),
    }
    for number, (message, change) in enumerate(changes.items()):
        saved_by_transformers(root, tiny_folder, f"other{number}", change)
        assert message in wire.refusal(load(server, f"other{number}"))["message"]
    assert load(server, "other0", allow_base_mismatch=True).is_success


def test_an_adapter_that_declares_another_base_is_refused(root):
    config = json.loads((root / "plain" / CONFIG).read_text()) | {
        "base_model_name_or_path": "HuggingFaceTB/SmolLM2-135M"
    }
    files = AdapterFiles(json.dumps(config).encode(), AdapterFiles.read(root / "plain").weights)
    with pytest.raises(LtserveError, match="was trained on 'HuggingFaceTB/SmolLM2-135M'"):
        check_adapter(files, SMOL, {})


@pytest.mark.parametrize(
    ("declared", "ours", "differ"),
    [
        ("HuggingFaceTB/SmolLM2-135M", SMOL, True),
        ("meta-llama/Llama-3.2-1B-Instruct", SMOL, True),
        ("Qwen/Qwen2.5-Coder-7B-Instruct", "Qwen/Qwen2.5-7B-Instruct", True),
        ("microsoft/Phi-4-reasoning", "microsoft/phi-4", True),
        ("meta-llama/Meta-Llama-3-8B", "Llama-3.1-8B", True),
        ("/cache/models--HuggingFaceTB--SmolLM2-135M/snapshots/abc", SMOL, True),
        ("unsloth/SmolLM2-135M-Instruct-bnb-4bit", SMOL, False),
        ("unsloth/smollm2-135m-instruct-unsloth-bnb-4bit", "SmolLM2-135M-Instruct", False),
        ("unsloth/Meta-Llama-3.1-8B-bnb-4bit", "RedHatAI/Llama-3.1-8B-FP8-dynamic", False),
        ("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", "Qwen/Qwen2.5-7B-Instruct", False),
        ("C:\\models\\SmolLM2-135M-Instruct-copy\\", SMOL, False),
        ("unsloth/mistral-7b-bnb-4bit", "mistralai/Mistral-7B-v0.1", False),
        ("unsloth/mistral-7b-v0.3-bnb-4bit", "mistralai/Mistral-7B-v0.1", True),
        ("unsloth/tinyllama-chat-bnb-4bit", "TinyLlama/TinyLlama-1.1B-Chat-v1.0", False),
        ("HuggingFaceTB/SmolLM-135M-Instruct", "SmolLM2-135M-Instruct", True),
        ("models/smollm2", SMOL, False),
        ("models/base", SMOL, False),
        ("./checkpoint", SMOL, False),
        (SMOL, "smollm2", False),
        ("", SMOL, False),
    ],
)
def test_only_clearly_different_model_names_count_as_a_mismatch(declared, ours, differ):
    assert name_different_models(declared, ours) == name_different_models(ours, declared) == differ
