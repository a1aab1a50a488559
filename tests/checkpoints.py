"""Tiny random checkpoints written by transformers, and transformers' own answers for them."""

import copy
import shutil
import sys

import torch
import transformers
from huggingface_hub import hf_hub_download

from ltserve.compile import tensors
from ltserve.kernels.reference import as_cached
from ltserve.layers.weight import weights_of
from ltserve.models.checkpoint import store_of
from ltserve.models.pretrained import from_pretrained
from ltserve.worker.weights import prepare
from tests.harness import SMOL

TINY = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GRANITE = {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 40, "logits_scaling": 2.0}
_GRANITE |= {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
_GEMMA_ROPE = {"full_attention": {"rope_type": "linear", "factor": 4.0}, "sliding_attention": {"rope_theta": 50.0}}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
_WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 = _WINDOWS | {"head_dim": 24, "query_pre_attn_scalar": 400, "rope_parameters": _GEMMA_ROPE}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 20, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"num_hidden_layers": 4, "layer_types": _WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
_GEMMA4_SMALL = _GEMMA4 | {
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 49152,
    "num_key_value_heads": 1,
}
_GEMMA4_LARGE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}
_MINISTRAL3 = {
    "head_dim": 24,
    "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 0.5},
}
_MROPE = {
    "head_dim": 16,
    "rope_parameters": {"rope_theta": 500.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True},
}
_LONG_ROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.75}
_LONG_ROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 2.0], "long_factor": [1.5, 2.0, 4.0, 8.0, 16.0, 32.0]}
_SIGMOID = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "first_k_dense_replace": 1}
_LATENT = {
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "num_key_value_heads": 4,
}
_DEEPSEEK = _SIGMOID | _LATENT | {"q_lora_rank": 24, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
_DEEPSEEK |= {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}, "attention_bias": True}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
}
_DELTA |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA |= {"rms_norm_eps": 1e-2}
_DELTA |= {"head_dim": 16, "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5}}
_QWEN3_5 = _DELTA | {"rope_parameters": _DELTA["rope_parameters"] | {"mrope_section": [2, 1, 1]}}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_QWEN_EXPERTS |= {
    "shared_expert_intermediate_size": 40,
    "num_hidden_layers": 2,
    "layer_types": _DELTA["layer_types"][:2],
}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "norm_eps": 1e-2}
_GRANITE_HYBRID = _GRANITE | {"num_hidden_layers": 3, "layer_types": _DELTA["layer_types"], "mamba_n_heads": 4}
_GRANITE_HYBRID |= {"mamba_d_state": 12, "shared_intermediate_size": 72, "mamba_proj_bias": True}
_NEMOTRON = {"hybrid_override_pattern": "M*-ME", "num_hidden_layers": 5, "head_dim": 24, "tie_word_embeddings": False}
_NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 20, "n_groups": 2, "ssm_state_size": 16, "mlp_bias": True}
_NEMOTRON |= {"n_routed_experts": 8, "moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 40}
_NEMOTRON |= {"moe_latent_size": 32, "routed_scaling_factor": 2.5, "time_step_limit": [0.01, 0.3], "conv_kernel": 3}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
# The multimodal architectures, each with a vision tower.
TOWERS = {
    "gemma3": _TOWER | {"image_size": 64, "patch_size": 4},
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "gemma4_unified": {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2, "mm_posemb_size": 16},
    "idefics3": _TOWER,
    "smolvlm": _TOWER,
    "mistral3": _TOWER | {"head_dim": 8},
    "qwen3_vl": _QWEN_TOWER,
    "qwen3_vl_moe": _QWEN_TOWER,
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
}
# Each architecture, with its own settings moved away from their defaults.
VARIETIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "qwen2": {"num_key_value_heads": 1, "hidden_size": 48, "vocab_size": 49155, "tie_word_embeddings": False},
    "qwen3": {"head_dim": 40, "rms_norm_eps": 1e-2, "rope_parameters": _YARN}
    | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "mistral": {"sliding_window": 20, "head_dim": 24},
    "gemma3_text": _GEMMA3,
    "gpt2": {"n_inner": 136, "scale_attn_by_inverse_layer_idx": True},
    "mixtral": {"num_local_experts": 5, "sliding_window": 50},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "mlp_only_layers": [0]}
    | {"use_sliding_window": True, "sliding_window": 50},
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE | {"shared_intermediate_size": 72},
    "granite": {key: value for key, value in _GRANITE.items() if "experts" not in key} | {"mlp_bias": True},
    "gemma2": {"head_dim": 24, "sliding_window": 20, "query_pre_attn_scalar": 20}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4_SMALL | {"use_double_wide_mlp": True},
    "gemma4_text": _GEMMA4_LARGE | _GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0},
    "gemma4_unified": _GEMMA4_LARGE | _WINDOWS | {"num_hidden_layers": 2, "num_kv_shared_layers": 0},
    "gemma4_unified_text": _GEMMA4 | {"attention_bias": True},
    "gpt_oss": {"head_dim": 16, "sliding_window": 20, "num_local_experts": 5, "num_experts_per_tok": 2}
    | {"intermediate_size": 96, "swiglu_limit": 1.5, "rope_parameters": _YARN | {"truncate": False}},
    "qwen3_vl": _MROPE,
    "qwen3_vl_moe": _MROPE | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "ministral": _WINDOWS | {"head_dim": 24},
    "ministral3": _MINISTRAL3,
    "mistral3": _MINISTRAL3 | {"model_type": "ministral3", "tie_word_embeddings": False},
    "phi3": {
        "rope_parameters": _LONG_ROPE,
        "original_max_position_embeddings": 80,
        "sliding_window": 150,
        "pad_token_id": 0,
    },
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 20, "pad_token_id": 0},
    "olmo2": {"num_key_value_heads": 1, "pad_token_id": 0},
    "olmo3": _WINDOWS
    | {"rope_parameters": {"full_attention": _YARN | {"attention_factor": 1.2}, "sliding_attention": {}}}
    | {"pad_token_id": 0},
    "deepseek_v3": _DEEPSEEK,
    "glm4_moe": _SIGMOID | {"head_dim": 24, "use_qk_norm": True, "attention_bias": True, "norm_topk_prob": False},
    "glm4_moe_lite": _SIGMOID | _LATENT | {"q_lora_rank": None, "rope_interleave": False},
}
HYBRIDS = {
    "qwen3_5": _QWEN3_5 | {"attention_bias": True, "linear_conv_kernel_dim": 5},
    "qwen3_5_moe": _QWEN3_5 | _QWEN_EXPERTS | {"linear_num_key_heads": 1},
    "qwen3_next": _DELTA | _QWEN_EXPERTS | {"linear_num_key_heads": 1, "mlp_only_layers": [0], "norm_topk_prob": False},
    "lfm2": _LFM2 | {"conv_bias": True, "block_multiple_of": 8, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": _LFM2
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "granitemoehybrid": _GRANITE_HYBRID,
    "nemotron_h": _NEMOTRON,
}
VARIETIES |= HYBRIDS


def has_experts(model_type):
    return any("experts" in setting for setting in VARIETIES.get(model_type, ()))


def tiny_config(model_type, /, outer=None, **settings):
    """`outer` has settings for a multimodal model as a whole."""
    settings = copy.deepcopy(TINY | settings)  # transformers fills in the rope settings that it is given
    if model_type in TOWERS:
        tied = settings["tie_word_embeddings"]
        settings = {"text_config": settings, "vision_config": TOWERS[model_type].copy(), "tie_word_embeddings": tied}
    return transformers.AutoConfig.for_model(model_type, **settings | copy.deepcopy(outer or {}))


def make_checkpoint(
    folder, model_type="llama", /, *, seed=0, shard="1GB", std=0.15, dtype=torch.bfloat16, fused=False, **settings
):
    torch.manual_seed(seed)
    model = _auto_class(model_type).from_config(tiny_config(model_type, **settings))
    # transformers starts norms at one and biases at zero, where ignoring them would go unnoticed.
    buffers = [
        each for each in model.named_buffers() if each[0].endswith(("layer_scalar", "correction_bias", "expert_bias"))
    ]
    for name, tensor in *model.named_parameters(), *buffers:
        is_factor = "norm" in name or ".ln_" in name or name.endswith(("scale", "scalar"))
        is_factor &= not (model_type.startswith(("qwen3_5", "qwen3_next")) and tensor.eq(0).all())  # they add the 1
        torch.nn.init.normal_(tensor, mean=1 if is_factor else 0, std=std)
        if name.endswith(
            ("mamba.conv1d.weight", "mixer.conv1d.weight")
        ):  # or else the state would be too small to matter
            tensor.data *= 4
        if name.endswith("dt_bias"):  # from heads that forget at once to those that remember hundreds of tokens
            tensor.data += torch.linspace(-6, 1, len(tensor))
    for name, tensor in model.named_buffers():  # of Gemma 4's tower
        if name.endswith(("put_min", "put_max", "std_bias", "std_scale")):
            torch.nn.init.normal_(tensor, {"min": -1.5, "max": 1.5, "ale": 1}.get(name[-3:], 0), std)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard, save_original_format=not fused)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOL, name), folder / name)
    return folder


def _auto_class(model_type):
    return transformers.AutoModelForImageTextToText if model_type in TOWERS else transformers.AutoModelForCausalLM


def oracle(source):
    """Only transformers' eager attention applies a soft cap."""
    model_type = transformers.AutoConfig.from_pretrained(source).model_type
    options = {"attn_implementation": "eager"} if model_type == "gemma2" else {}
    return _auto_class(model_type).from_pretrained(source, dtype=torch.float32, **options)


def with_rounded_cache(model, kv_dtype="auto"):
    """Makes transformers round keys and values as our KV cache does, so that it breaks a router's near-ties alike."""

    def rounded(x):
        return x + (as_cached(x, kv_dtype).float() - x).detach()

    def attend(module, query, key, value, *rest, **options):
        if not hasattr(module, "expand_kv"):
            key, value = rounded(key), rounded(value)
        return sys.modules[type(module).__module__].eager_attention_forward(module, query, key, value, *rest, **options)

    def round_latent(expand):
        return lambda *parts: expand(*rounded(torch.cat(parts, -1)).split([part.shape[-1] for part in parts], -1))

    for module in model.modules():
        if hasattr(module, "expand_kv"):
            module.expand_kv = round_latent(module.expand_kv)
    transformers.AttentionInterface.register("rounded_cache", attend)
    transformers.AttentionMaskInterface.register("rounded_cache", transformers.AttentionMaskInterface()["eager"])
    model.set_attn_implementation("rounded_cache")
    return model


@torch.no_grad()
def oracle_logprobs(model, ids):
    """Returns transformers' log-probability of each token after the first."""
    ids = torch.tensor(ids)
    return model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def served_logprobs(server, ids, **options):
    choice = server.complete(ids, max_tokens=0, echo=True, logprobs=0, **options)["choices"][0]
    return torch.tensor(choice["logprobs"]["token_logprobs"][1:])


def random_ids(count, seed=0):
    return torch.randint(20, TINY["vocab_size"], (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def eager_model(folder):
    """Our model of a bf16 checkpoint, with its weights loaded and nothing compiled. The kernels must be loaded."""
    model = from_pretrained(folder).requires_grad_(False)
    store = store_of(model.checkpoint)
    tensors.check_names(store, (weight.spec for weight in weights_of(model)))
    for weight in weights_of(model):
        weight.data = prepare(weight.spec, (tensors.read(store, weight.spec, part) for part in weight.spec.parts))
    return model
