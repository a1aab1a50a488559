"""`lt-compile --export`: transformers reads the merged model, and agrees with PEFT and with the server."""

import json
import shutil

import pytest
import torch
import transformers

from ltserve.compile import merged_checkpoint
from ltserve.spec.options import BuildSpec, ExportJob
from tests.adapters import add_tokens, chats, everything, finish, make_trained_adapter, start_job
from tests.checkpoints import (
    TINY,
    VARIETIES,
    make_checkpoint,
    oracle,
    oracle_logprobs,
    random_ids,
    served_logprobs,
    with_rounded_cache,
)
from tests.eager import logprobs, merged_model
from tests.harness import refusal, run, serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = random_ids(72)
PROJECTIONS = r"(?!.*(vision|visual|audio|mixer\.out_|_projector)).*\.\d+\..*(_proj(_[abz]|_qkv)?|c_attn|c_fc)"


def export(base, adapter, folder, **options):
    merged_checkpoint.run(ExportJob(BuildSpec(str(base), merge=str(adapter), **options), str(folder)))
    return folder


def gap(folder, trained, ids=IDS):
    return (oracle_logprobs(oracle(folder), ids) - oracle_logprobs(trained, ids)).abs().mean()


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[pytest.mark.slow] * bool(i % 3)) for i, name in enumerate(VARIETIES)]
)
def test_every_family_is_exported_in_its_own_layout(tmp_path, model_type):
    base = make_checkpoint(tmp_path / "base", model_type, **VARIETIES[model_type])
    settings = everything(model_type) or {"target_modules": PROJECTIONS}
    trained = make_trained_adapter(base, tmp_path / "adapter", **settings)
    assert gap(export(base, tmp_path / "adapter", tmp_path / "out"), trained) < 1e-4
    assert gap(base, trained) > 0.02


@pytest.mark.parametrize(
    ("model_type", "embedding"), [("llama", "embed_tokens"), ("gemma3", "embed_tokens"), ("gpt2", "wte")]
)
def test_added_tokens_and_an_untied_head_are_exported(kernels, tmp_path, model_type, embedding):
    base = make_checkpoint(tmp_path / "base", model_type, **VARIETIES[model_type] | {"tie_word_embeddings": True})
    resize = add_tokens(base, adapter := tmp_path / "adapter", eos_token="<end>")
    settings = {"target_modules": PROJECTIONS, "modules_to_save": [embedding, "lm_head"], "use_dora": True}
    trained = make_trained_adapter(base, adapter, resize, **settings)
    folder, ids = export(base, adapter, tmp_path / "out"), [*IDS, TINY["vocab_size"], 5, TINY["vocab_size"] + 1]
    assert gap(folder, trained, ids) < 1e-4
    assert transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<end>") == ids[-1]
    assert ids[-1] in transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    assert (logprobs(merged_model(folder), ids) - oracle_logprobs(trained, ids)).abs().mean() < 0.005


def test_a_large_model_is_sharded_and_may_be_exported_in_16_bits(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(merged_checkpoint, "SHARD_BYTES", 50_000)
    trained = make_trained_adapter(tiny_folder, tmp_path / "adapter")
    folder = export(tiny_folder, tmp_path / "adapter", tmp_path / "out", quant="f16")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == torch.float16
    assert gap(folder, trained) < 0.005


@pytest.mark.slow
def test_a_jobs_model_is_exported_while_its_server_runs(tiny_package, tiny_folder, tmp_path):
    (template := tmp_path / "own.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    with serving(tiny_package, "--data-dir", tmp_path / "data", "--chat-template", template) as server:
        name = finish(server, start_job(server, chats(16), n_epochs=2, learning_rate=0.01)).fine_tuned_model
        ours = served_logprobs(server, IDS, model=name)
        assert (ours - served_logprobs(server, IDS)).abs().mean() > 0.05
        for source in tiny_package, tiny_folder:
            shutil.rmtree(folder := tmp_path / "out", ignore_errors=True)
            done = run("lt-compile", source, "--merge", name, "--data-dir", tmp_path / "data", "--export", folder)
            assert done.returncode == 0, done.stderr
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)  # with the type that its config names
            assert (oracle_logprobs(with_rounded_cache(model), IDS) - ours).abs().mean() < 0.005
            prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
                [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
            )
            assert prompt == "user: Hi<|im_end|>assistant: "
            assert "eos_token_id" in json.loads((folder / "generation_config.json").read_text())
    arguments = "lt-compile", tiny_folder, "--data-dir", tmp_path / "data"
    assert "not an empty folder" in refusal(*arguments, "--merge", name, "--export", folder)
    assert "there is no model 'ft:other'" in refusal(*arguments, "--merge", "ft:other", "--export", tmp_path / "new")
    assert "add --merge" in refusal(*arguments, "--export", tmp_path / "new")
    assert "not int8" in refusal(*arguments, "--merge", name, "--export", tmp_path / "new", "--quant", "int8")
    assert not (tmp_path / "new").exists()
