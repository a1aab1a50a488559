"""Tiny random checkpoints written by transformers, and transformers' own answers for them."""

import shutil

import torch
import transformers
from huggingface_hub import hf_hub_download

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


def make_checkpoint(folder, model_type="llama", *, seed=0, shard="1GB", std=0.15, **settings):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **TINY | settings)
    )
    # transformers starts norms at one and biases at zero, where ignoring them would go unnoticed.
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=1 if "norm" in name else 0, std=std)
    model.bfloat16().save_pretrained(folder, max_shard_size=shard)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOL, name), folder / name)
    return folder


def oracle(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


@torch.no_grad()
def oracle_logprobs(model, ids):
    """Of each token after the first."""
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def served_logprobs(server, ids, **options):
    choice = server.complete(ids, max_tokens=0, echo=True, logprobs=0, **options)["choices"][0]
    return torch.tensor(choice["logprobs"]["token_logprobs"][1:])


def random_ids(count, seed=0):
    return torch.randint(20, TINY["vocab_size"], (count,), generator=torch.Generator().manual_seed(seed)).tolist()
