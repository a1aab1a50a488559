"""A checkpoint's every tensor and setting is used, or it is refused by name."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import ltserve
from ltserve.compile import tensors
from ltserve.compile.export import export
from ltserve.kernels import ops
from ltserve.models.checkpoint import store_of
from ltserve.models.config import DecoderConfig
from ltserve.models.language_model import attention_layers
from ltserve.spec.errors import LtserveError
from tests.checkpoints import TINY, TOWERS, VARIETIES
from tests.harness import refusal

NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(folder, change):
    held = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    change(held)
    safetensors.torch.save_file(held, folder / "model.safetensors")


@pytest.fixture(scope="module")
def stored(kernels, tiny_folder):
    ops.register_shape_rules()
    exported = export(ltserve.from_pretrained(tiny_folder))

    def stored(folder):
        store = store_of(ltserve.Checkpoint(folder))
        tensors.check_names(store, exported.weights)
        return dict(tensors.stored(store, exported.weights, exported.own))

    return stored


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "phi", "architectures": ["Phi"]}, "Phi .*nearest by name is phi3.*custom-models.md"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"transformers_weights": "tuned.safetensors"}, "transformers_weights"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "extrapolation_factor": 2}}, "extrapolation_factor"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "gemma3"}, "text_config"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8.0}}, "lacks a factor"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        *(({"model_type": kind, "is_causal": False}, "is_causal") for kind in VARIETIES if kind not in TOWERS),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"num_key_value_heads": 3}, "3 KV heads cannot share"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
    ],
)
def test_a_setting_that_we_do_not_honour_is_named(folder, settings, named):
    configure(folder, **settings)
    with pytest.raises(LtserveError, match=named):
        ltserve.from_pretrained(folder)


def test_other_spellings_are_read_as_transformers_reads_them(tmp_path):
    def first_layer(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return attention_layers(ltserve.from_pretrained(tmp_path))[0], transformers.AutoConfig.from_pretrained(tmp_path)

    ours, theirs = first_layer(model_type="gpt2", n_embd=48, n_head=12, num_attention_heads=6)
    assert ours.head_config.queries == theirs.n_head == 6
    ours, theirs = first_layer(**TINY, model_type="mistral", sliding_window=20, layer_types=["full_attention"] * 2)
    assert theirs.model_type == "ministral" and not ours.head_config.window


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 123456},
        {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 99.0, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {
            "rope_theta": 5e5,
            "max_position_embeddings": 131072,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 32.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        },
    ],
)
def test_rotary_frequencies_equal_those_of_transformers(rope):
    config = TINY | {"head_dim": 64} | rope
    ours = DecoderConfig.read(config).rope(0).frequencies
    assert torch.equal(ours, LlamaRotaryEmbedding(transformers.LlamaConfig(**config)).inv_freq)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda held: held.pop(UP), f"lacks tensors that the model needs: {UP}"),
        (lambda held: held.update({"model.norm.bias": torch.ones(64)}), "would ignore: model.norm.bias"),
        (lambda held: held.update({"lm_head.weight": held["model.embed_tokens.weight"] * 2}), "lm_head.weight differs"),
        (lambda held: held.update({UP: held[UP].T.contiguous()}), r"has shape \[64, 136\], and the model needs"),
        (lambda held: held.update({UP: held[UP].to(torch.int8)}), f"{UP} is torch.int8"),
        (lambda held: held[UP][3, 3:4].fill_(torch.nan), f"{UP} holds NaN"),
        (lambda held: held[NORM][:1].fill_(-torch.inf), f"{NORM} holds NaN or infinite"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(folder, stored, change, message):
    edit_tensors(folder, change)
    with pytest.raises(LtserveError, match=message):
        stored(folder)


def test_harmless_extras_and_wider_types_are_accepted(folder, tiny_folder, stored, capsys):
    def change(held):
        held["lm_head.weight"] = held["model.embed_tokens.weight"].clone()
        held["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
        held[UP] = held[UP].float() * 1.0001

    edit_tensors(folder, change)
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    torch.testing.assert_close(stored(folder), stored(tiny_folder), rtol=0, atol=0)
    assert "1 matrices had more bits than bf16 holds" in capsys.readouterr().err


def test_damaged_or_missing_weight_files_are_named(folder, stored):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(LtserveError, match=r"cannot read .*model\.safetensors"):
        stored(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(LtserveError, match="pickles, which we do not load"):
        stored(folder)
    for shard, message in [("gone.safetensors", r"gone\.safetensors"), ("../x.safetensors", "files beside it")]:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: shard}}))
        with pytest.raises(LtserveError, match=message):
            stored(folder)


@pytest.mark.slow
def test_a_failed_compile_leaves_the_old_package_as_it_was(folder, tmp_path):
    edit_tensors(folder, lambda held: held[UP].fill_(torch.nan))
    (output := tmp_path / "model.pt2").write_bytes(b"last week's")
    assert "holds NaN" in refusal("lt-compile", folder, "-o", output)
    assert output.read_bytes() == b"last week's"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "model.pt2"]


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for source in tmp_path, tmp_path / "model-Q4_K_M.gguf":
        with pytest.raises(LtserveError, match=r"GGUF format.*16-bit model"):
            ltserve.from_pretrained(source)


def test_an_adapter_left_beside_the_weights_is_not_ignored(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(LtserveError, match="its adapter would be ignored"):
        ltserve.from_pretrained(folder)


def test_a_save_during_a_compile_is_noticed(folder):
    store = store_of(ltserve.Checkpoint(folder))
    store.check_unchanged()
    edit_tensors(folder, lambda held: held[UP].mul_(2))
    with pytest.raises(LtserveError, match="changed while it was being read"):
        store.check_unchanged()
