"""Random Llamas and Mixtrals that need no network. Their vocabulary can be small, as the interpreter needs."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TINY = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
MIXTRAL = TINY | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
}


def shapes(config):
    """Yields the tensors' shapes by name, in one dict for each checkpoint file."""
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    dim = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, kv = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    experts = config.get("num_local_experts", 0)
    yield {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,), "lm_head": (vocab, hidden)}
    block = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    block |= {} if experts else {"mlp.down_proj": (hidden, inner)}
    block |= {f"self_attn.{name}_proj": (size, hidden) for name, size in zip("qkv", (queries, kv, kv), strict=True)}
    block["self_attn.o_proj"] = hidden, queries
    if experts:
        block["block_sparse_moe.gate"] = experts, hidden
        each = {"w1": (inner, hidden), "w3": (inner, hidden), "w2": (hidden, inner)}
        block |= {f"block_sparse_moe.experts.{e}.{name}": each[name] for e in range(experts) for name in each}
    else:
        block |= {f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")}
    for i in range(config["num_hidden_layers"]):
        yield {f"model.layers.{i}.{name}": shape for name, shape in block.items()}


def make_llama(folder, config=TINY, place="cpu"):
    """Writes a random checkpoint with a byte-level tokenizer."""
    folder.mkdir()
    random, index = torch.Generator(place).manual_seed(0), {}

    def tensor(shape):
        values = torch.randn(shape, generator=random, device=place)
        return (1 + values / 8 if len(shape) == 1 else values / shape[1] ** 0.5).bfloat16().cpu()

    for i, some in enumerate(shapes(config)):
        save_file({f"{name}.weight": tensor(shape) for name, shape in some.items()}, folder / f"{i}.safetensors")
        index |= {f"{name}.weight": f"{i}.safetensors" for name in some}
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"t{i}" for i in range(256, config["vocab_size"] - 1))]
    tokenizer = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "model.safetensors.index.json": {"metadata": {}, "weight_map": index},
        "config.json": {"model_type": "llama"} | config | {"tie_word_embeddings": False, "eos_token_id": len(names)},
        "tokenizer_config.json": {"eos_token": "<|end|>"},
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    return folder
