"""How to make an architecture of your own from ltserve's layers, shown on GPT-2 with its pretrained tensors.

    lt-compile examples/gpt2.py -o gpt2.pt2 --quant int8 --tp 2

Paged serving, quantization, ranks and fine-tuning come with the layers.
"""

import torch

import ltserve
from ltserve import layers

SOURCE = "distilbert/distilgpt2"


def convert(name, tensor):
    """From the checkpoint's names and shapes to those that the layers read."""
    name = name.removeprefix("transformer.")
    if name.endswith((".attn.bias", ".attn.masked_bias")):
        return {}  # the causal mask, which Attention has built in
    if ".c_" in name and tensor.ndim == 2:
        tensor = tensor.T  # GPT-2 stores a matrix as [in, out]
    if ".c_attn." in name:
        return {name.replace("c_attn", f"{role}_proj"): part for role, part in zip("qkv", tensor.chunk(3), strict=True)}
    for theirs, ours in ("attn.c_proj", "attn.o_proj"), ("mlp.c_fc", "mlp.up_proj"), ("mlp.c_proj", "mlp.down_proj"):
        name = name.replace(theirs, ours)
    return {name: tensor}


class Positions(torch.nn.Module):
    """The first block. It starts the residual stream with a learned vector for each position."""

    def __init__(self, config):
        super().__init__()
        self.table = layers.Embedding("wpe", config["n_positions"], config["n_embd"])

    def forward(self, x, residual, batch):
        return x, self.table(batch.positions)


class Block(torch.nn.Module):
    def __init__(self, name, config):
        super().__init__()
        width, heads, eps = config["n_embd"], config["n_head"], config["layer_norm_epsilon"]
        self.norm1 = layers.LayerNorm(f"{name}.ln_1", width, eps)
        self.attention = layers.Attention(
            f"{name}.attn", width, heads=heads, kv_heads=heads, qkv_bias=True, out_bias=True
        )
        self.norm2 = layers.LayerNorm(f"{name}.ln_2", width, eps)
        self.mlp = layers.MLP(f"{name}.mlp", width, 4 * width, layers.gelu, bias=True)

    def forward(self, x, residual, batch):
        x, residual = self.norm1(x, residual)  # adds x to the residual stream, then normalizes
        x, residual = self.norm2(self.attention(x, batch), residual)
        return self.mlp(x), residual


def build():
    checkpoint = ltserve.Checkpoint(SOURCE, convert=convert)
    config = checkpoint.config
    vocab, width = config["vocab_size"], config["n_embd"]
    return ltserve.LanguageModel(
        checkpoint,
        embed=layers.Embedding("wte", vocab, width),
        blocks=[Positions(config), *(Block(f"h.{i}", config) for i in range(config["n_layer"]))],
        norm=layers.LayerNorm("ln_f", width, config["layer_norm_epsilon"]),
        head=layers.Linear(width, {"wte": vocab}),  # the same name ties the two
        context_length=config["n_positions"],
    )
