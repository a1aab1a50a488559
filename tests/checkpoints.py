"""Tiny random checkpoints written by transformers, and transformers' own answers for them."""

import shutil

import torch
import transformers
from huggingface_hub import hf_hub_download

from ltserve.kernels.reference import as_cached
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
# Each architecture, with its own settings moved away from their defaults.
VARIETIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "qwen2": {"num_key_value_heads": 1, "hidden_size": 48, "vocab_size": 49155, "tie_word_embeddings": False},
    "qwen3": {"head_dim": 40, "rms_norm_eps": 1e-2},
    "mistral": {"sliding_window": 20, "head_dim": 24},
    "gemma3_text": {
        "head_dim": 24,
        "sliding_window": 20,
        "query_pre_attn_scalar": 400,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": _GEMMA_ROPE,
    },
    "gpt2": {"n_inner": 136, "scale_attn_by_inverse_layer_idx": True},
    "mixtral": {"num_local_experts": 5, "sliding_window": 50},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "mlp_only_layers": [0]},
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE | {"shared_intermediate_size": 72},
}


def make_checkpoint(folder, model_type="llama", *, seed=0, shard="1GB", std=0.15, dtype=torch.bfloat16, **settings):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **TINY | settings)
    )
    # transformers starts norms at one and biases at zero, where ignoring them would go unnoticed.
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=1 if "norm" in name or ".ln_" in name else 0, std=std)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOL, name), folder / name)
    return folder


def oracle(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def with_rounded_cache(model, kv_dtype="auto"):
    """Makes transformers round keys and values as our KV cache does, so that it breaks a router's near-ties alike."""

    def attend(module, query, key, value, *rest, **options):
        rounded = (x + (as_cached(x, kv_dtype).float() - x).detach() for x in (key, value))
        return transformers.AttentionInterface()["sdpa"](module, query, *rounded, *rest, **options)

    transformers.AttentionInterface.register("rounded_cache", attend)
    transformers.AttentionMaskInterface.register("rounded_cache", transformers.AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation("rounded_cache")
    return model


@torch.no_grad()
def oracle_logprobs(model, ids):
    """Returns transformers' log-probability of each token after the first."""
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def served_logprobs(server, ids, **options):
    choice = server.complete(ids, max_tokens=0, echo=True, logprobs=0, **options)["choices"][0]
    return torch.tensor(choice["logprobs"]["token_logprobs"][1:])


def random_ids(count, seed=0):
    return torch.randint(20, TINY["vocab_size"], (count,), generator=torch.Generator().manual_seed(seed)).tolist()
