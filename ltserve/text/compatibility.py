"""Checks that a draft model, or an adapter written by another tool, suits this base model.

Only ltserve's adapters record their base's digest. For others, the evidence is the base's name and the saved tokenizer.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from ltserve.package.adapter import AdapterFiles
from ltserve.package.sources import ADAPTER, TEXT_FILES
from ltserve.package.templates import find_templates
from ltserve.spec.errors import LtserveError
from ltserve.text.files import read_json
from ltserve.text.tokenizer import load_backend, named_tokens

_REMEDY = "train it on this model, or pass --allow-base-mismatch"
_PROBE = "The QUICK brown fox's café jumped over 1234567 lazy dogs (naïvely): 你好, привет!\nprint(x_1+y)"

# Words that name a copy of a model in another number format, and not another model.
_PACKAGING = re.compile(
    r"meta|hf|unsloth|bnb|gptq|awq|mlx|gguf|quantized|dynamic|block|bits?|\d+bits?|(int|fp|bf|f|nf|nvfp|mxfp)\d+|w\d+a\d+"
)
_VARIANTS = {"instruct", "chat", "it", "base", "pt", "coder", "math", "thinking", "reasoning"}


def check_adapter(
    adapter: AdapterFiles, base_name: str, base_files: Mapping[str, bytes], *, may_add_tokens: bool = False
) -> None:
    """Raises if the adapter's files show that it was made for another model.

    With `may_add_tokens`, its tokenizer may differ in the added and special tokens.
    """
    declared = read_json({ADAPTER: adapter.config}, ADAPTER, dict[str, Any]).get("base_model_name_or_path")
    if not adapter.record and isinstance(declared, str) and name_different_models(declared, base_name):
        raise LtserveError(f"the adapter was trained on {declared!r:.200}, and this model is {base_name!r}; {_REMEDY}")
    if difference := _tokenizer_difference(adapter.tokenizer, base_files, may_add_tokens):
        raise LtserveError(f"the adapter's tokenizer is not this model's: {difference}; {_REMEDY}")


def check_draft_model(draft_files: Mapping[str, bytes], base_files: Mapping[str, bytes]) -> None:
    """Raises unless the two have one tokenizer. Either may have special tokens that the other lacks."""
    draft, base = ({"tokenizer.json": files["tokenizer.json"]} for files in (draft_files, base_files))
    if (difference := _tokenizer_difference(draft, base, True)) and _tokenizer_difference(base, draft, True):
        raise LtserveError(
            f"the draft model's tokenizer is not this model's: {difference}; use a smaller model of the same family"
        )


def with_own_tokenizer(adapter: AdapterFiles, base_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the base's text files, with the adapter's tokenizer in place of the base's if the two differ."""
    if not _tokenizer_difference(adapter.tokenizer, base_files):
        return dict(base_files)
    # The base's template may be inside the config that is replaced, and its special tokens would override the new ones.
    templates = {name: text.encode() for name, text in find_templates(base_files).items()}
    files = {name: data for name, data in base_files.items() if name != "special_tokens_map.json"} | templates
    return files | {name: data for name, data in adapter.tokenizer.items() if name in TEXT_FILES}


def name_different_models(first: str, second: str) -> bool:
    """Whether two hub ids or paths clearly name different models. A generic one, like `./checkpoint`, never does."""
    one, other = _ModelName.parse(first), _ModelName.parse(second)
    on_hub, sized = one.on_hub and other.on_hub, bool(one.sizes and other.sizes)
    if one.family != other.family:
        return on_hub and sized
    if not sized and (one.sizes or other.sizes or not on_hub):  # one of them says too little
        return False
    if one.releases and other.releases and one.releases != other.releases:  # mirrors may leave the release out
        return True
    return (one.generation, one.sizes, one.variants) != (other.generation, other.sizes, other.variants)


class _ModelName(NamedTuple):
    """The parts of a name such as `mistralai/Mistral-7B-Instruct-v0.3` that tell models apart."""

    on_hub: bool
    family: str
    generation: list[str]
    sizes: list[str]
    variants: set[str]
    releases: list[str]

    @classmethod
    def parse(cls, name: str) -> Self:
        name = re.sub(r".*/models--(.+?)--([^/]+)/snapshots/.*", r"\1/\2", name).lower()
        last = re.split(r"[/\\]", name.rstrip("/\\"))[-1]
        words = [word for word in re.findall(r"[a-z0-9.]+", last) if not _PACKAGING.fullmatch(word)]
        family, number = re.findall(r"([a-z]*)(.*)", words[0] if words else "")[0]

        def matching(pattern: str) -> list[str]:
            return [word for word in [number, *words[1:]] if re.fullmatch(pattern, word)]

        generation, sizes = matching(r"\d\d?(\.\d)?")[:1], matching(r"(\d+x)?[\d.]+[mb]")
        on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None
        return cls(on_hub, family, generation, sizes, _VARIANTS.intersection(words), matching(r"v[\d.]+|\d{4}"))


def _tokenizer_difference(
    own: Mapping[str, bytes], base: Mapping[str, bytes], may_add_tokens: bool = False
) -> str | None:
    """Describes a difference in behaviour. The files may differ anyway, with the transformers that saved them."""
    if own.items() <= base.items():
        return None
    their_names, our_names = named_tokens(own), named_tokens(base)
    for name in () if may_add_tokens else ("bos_token", "eos_token"):
        if their_names.get(name, our_names.get(name)) != our_names.get(name, their_names.get(name)):
            return f"its {name} is {their_names[name]!r:.80}, and this model's is {our_names[name]!r:.80}"

    theirs, ours = load_backend({**base, **own}), load_backend(base)
    listed = read_json(own, "vocab.json", dict[str, int]) | read_json(own, "added_tokens.json", dict[str, int])
    vocabulary, our_vocabulary = theirs.get_vocab() | listed, ours.get_vocab()
    if (padding := their_names.get("pad_token", "")) not in our_vocabulary:  # trainers add one, and it is never read
        vocabulary.pop(padding, None)
    changed = vocabulary.items() ^ our_vocabulary.items()
    if may_add_tokens:  # trainers append tokens, and rename those that a model reserves
        added = theirs.get_added_tokens_decoder()
        ordinary = set(our_vocabulary.values()) - ours.get_added_tokens_decoder().keys()
        changed = {(token, number) for token, number in changed if number not in added or number in ordinary}
    if changed:
        token = min(changed)[0]
        return f"it gives {token!r:.80} the id {vocabulary.get(token)}, and this model {our_vocabulary.get(token)}"
    probe = _PROBE
    for token in vocabulary.keys() - our_vocabulary.keys():  # a new token rightly splits the text that holds it anew
        probe = probe.replace(token, "")
    if theirs.encode(probe, add_special_tokens=False).ids != ours.encode(probe, add_special_tokens=False).ids:
        return "it splits the same text into different tokens"
    return None
