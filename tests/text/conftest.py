"""Checkpoints' text files, one for each family of tokenizer, and transformers reading the same files."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from ltserve.text.tokenizer import Tokenizer
from tests.harness import SMOL

CORPUS = """The quick brown fox jumps over the lazy dog. Hello there, world! My cat is Odo, and I repeat: say hi.
You are the user, the system or the assistant. Stop at </ s> or <s > or <| im_end |>, in 1984 [INST] żółć"""

INST_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% else %}[INST] {{ m.content | trim }} [/INST]{% endif %}{% endfor %}"
)


@dataclass
class Checkpoint:
    files: dict[str, bytes]
    ours: Tokenizer
    theirs: PreTrainedTokenizerFast


def load(files: dict[str, bytes], folder: Path) -> Checkpoint:
    for name, data in files.items():
        (folder / name).write_bytes(data)
    # Not AutoTokenizer: its model classes swap the pre-tokenizer in tokenizer.json for one of their own.
    return Checkpoint(files, Tokenizer(files), PreTrainedTokenizerFast.from_pretrained(folder))


def edited(files: dict[str, bytes], name: str, **changes) -> dict[str, bytes]:
    return files | {name: json.dumps(json.loads(files.get(name, b"{}")) | changes).encode()}


def sentencepiece_files(*, legacy: bool) -> dict[str, bytes]:
    """Laid out like Llama 2's: word marks, byte fallback and a BOS. The legacy form marks words in its normalizer."""
    trainee = tokenizers.Tokenizer(models.BPE())
    trainee.pre_tokenizer = pre_tokenizers.Metaspace()
    trainee.train_from_iterator([CORPUS], trainers.BpeTrainer(vocab_size=160, show_progress=False))
    trained = json.loads(trainee.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *trained["vocab"]]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, list(map(tuple, trained["merges"])), byte_fallback=True))
    backend.add_special_tokens(pieces[:3])
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": INST_TEMPLATE}
    return {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}


@pytest.fixture(scope="session")
def smol(tmp_path_factory) -> Checkpoint:
    names = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"]
    files = {name: Path(hf_hub_download(SMOL, name)).read_bytes() for name in names}
    return load(files, tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="session")
def metaspace(tmp_path_factory) -> Checkpoint:
    return load(sentencepiece_files(legacy=False), tmp_path_factory.mktemp("metaspace"))


@pytest.fixture(scope="session")
def legacy(tmp_path_factory) -> Checkpoint:
    return load(sentencepiece_files(legacy=True), tmp_path_factory.mktemp("legacy"))


@pytest.fixture(params=["smol", "metaspace", "legacy"])
def checkpoint(request) -> Checkpoint:
    return request.getfixturevalue(request.param)
