import json
import random

import pytest

from ltserve.spec.errors import InvalidRequest
from ltserve.text.detokenizer import Detokenizer
from ltserve.text.tokenizer import Tokenizer, TooManyTokens, load_backend, truncate_roughly
from tests.text.conftest import edited

FRAGMENTS = [
    "Hello",
    " world",
    " ",
    "  ",
    "\n",
    "\n\n",
    "1984",
    "🦩",
    " żółć",
    "日本語",
    ".",
    "<",
    "|",
    "s>",
    "\t",
    "é",
]


def texts(count, extra=()):
    rng = random.Random(0)
    return ["".join(rng.choices([*FRAGMENTS, *extra], k=rng.randint(1, 12))) for _ in range(count)]


def decode(tokenizer, ids, after=None):
    detokenizer = Detokenizer(tokenizer)
    if after is not None:
        detokenizer.resume_after(after)
    return detokenizer.extend(ids) + detokenizer.finish()


@pytest.mark.parametrize("special", [True, False])
def test_ids_equal_transformers(checkpoint, special):
    for text in texts(200, extra=[checkpoint.theirs.eos_token]):
        expected = checkpoint.theirs.encode(text, add_special_tokens=special)
        assert checkpoint.ours.encode(text, add_special_tokens=special) == expected


def test_quoted_text_is_tokenized_as_if_there_were_no_control_tokens(checkpoint):
    ours, theirs = checkpoint.ours, checkpoint.theirs
    for text in texts(200, extra=[theirs.eos_token, theirs.bos_token] * 3):
        ids = ours.encode(ours.quote(text), add_special_tokens=False)
        assert ids == theirs.encode(text, add_special_tokens=False, split_special_tokens=True)
        assert not ours.control_ids.intersection(ids)


def test_a_control_token_that_cannot_be_quoted_is_refused(metaspace):
    added = [token | {"normalized": True} for token in json.loads(metaspace.files["tokenizer.json"])["added_tokens"]]
    tokenizer = Tokenizer(edited(metaspace.files, "tokenizer.json", added_tokens=added))
    assert tokenizer.quote("plain") == "plain"
    with pytest.raises(InvalidRequest, match="</s>"):
        tokenizer.quote("the end is </s>")


def test_stored_truncation_padding_and_dropout_are_ignored(metaspace):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    model = json.loads(metaspace.files["tokenizer.json"])["model"] | {"dropout": 0.9}
    assert model["type"] == "BPE"
    files = edited(metaspace.files, "tokenizer.json", truncation=truncation, padding=padding, model=model)
    tokenizer = Tokenizer(files)
    text = "The quick brown fox jumps over the lazy dog"
    assert tokenizer.encode(text, add_special_tokens=True) == metaspace.theirs.encode(text)


def test_tokens_listed_in_the_config_alone_are_added(metaspace):
    new_id = len(metaspace.theirs)
    listed = {new_id: {"content": "<|end|>", "special": True}}
    tokenizer = Tokenizer(edited(metaspace.files, "tokenizer_config.json", added_tokens_decoder=listed))
    assert tokenizer.encode("<|end|>", add_special_tokens=False) == [new_id]
    assert new_id in tokenizer.control_ids


def test_offsets_mark_where_each_token_begins(checkpoint):
    text = "Hello there, 🦩 żółć  world"
    ids = checkpoint.ours.encode(text, add_special_tokens=True)
    offsets = checkpoint.ours.offsets(text, add_special_tokens=True)
    shown = [[token for token in ids[:i] if token not in checkpoint.ours.control_ids] for i in range(len(ids))]
    assert offsets == [len(Detokenizer(checkpoint.ours).extend(before)) for before in shown]


def test_text_equals_transformers(checkpoint):
    for text in texts(200):
        ids = checkpoint.theirs.encode(text, add_special_tokens=False)
        assert decode(checkpoint.ours, ids) == checkpoint.theirs.decode(ids)


def test_any_bytes_decode_as_in_transformers(smol):
    rng = random.Random(0)
    for _ in range(500):
        ids = [rng.randrange(rng.choice([260, len(smol.theirs)])) for _ in range(12)]  # single bytes come first
        assert decode(smol.ours, ids) == smol.theirs.decode(ids)


def test_a_prompt_and_its_continuation_join_up_wherever_they_are_cut(checkpoint):
    for text in texts(100):
        ids = checkpoint.theirs.encode(text, add_special_tokens=False)
        for cut in range(1, len(ids)):
            prompt = Detokenizer(checkpoint.ours).extend(ids[:cut])
            assert prompt + decode(checkpoint.ours, ids[cut:], after=ids[:cut]) == checkpoint.theirs.decode(ids)


def test_a_character_waits_for_its_last_byte(checkpoint):
    detokenizer = Detokenizer(checkpoint.ours)
    pieces = [detokenizer.add(token) for token in checkpoint.ours.encode("🦩", add_special_tokens=False)]
    assert len(pieces) > 1
    assert pieces == [""] * (len(pieces) - 1) + ["🦩"]


def test_the_first_word_after_bos_alone_has_no_space(metaspace):
    bos, *hello = metaspace.theirs.encode("Hello")
    assert decode(metaspace.ours, hello, after=[bos]) == "Hello"
    assert decode(metaspace.ours, hello, after=[bos, *hello]) == " Hello"


def test_rows_beyond_the_tokenizer_have_no_text(checkpoint):
    assert decode(checkpoint.ours, [len(checkpoint.theirs) + 5]) == ""


def test_an_added_token_is_text_and_not_byte_level_pieces(smol):
    ours = Tokenizer(edited(smol.files, "tokenizer_config.json", added_tokens_decoder={49152: {"content": "Zürich"}}))
    ids = ours.encode("In Zürich, é", add_special_tokens=False)
    assert 49152 in ids
    assert b"".join(map(ours.token_bytes, ids)).decode() == "In Zürich, é"


def test_thousands_of_control_tokens_are_quoted_without_trying_each_at_every_place(smol):
    spellings = [*(f"<unused{i}>" for i in range(6000)), "<unused1>>", "[x", "[x]"]
    added = {49152 + i: {"content": each, "special": True} for i, each in enumerate(spellings)}
    ours = Tokenizer(edited(smol.files, "tokenizer_config.json", added_tokens_decoder=added))
    text = "<<unused<unused1>><unused6000>[[x]" + "".join(spellings[::97])
    assert ours.encode(ours.quote(text), add_special_tokens=False) == smol.ours.encode(text, add_special_tokens=False)
    assert ours.control_tokens_in("<unused1>> [x [x]").keys() == {"<unused1>>", "[x", "[x]"}
    assert ours._spelling_start.pattern.count("unused") == 1


def test_a_huge_text_is_refused_after_a_small_part_of_it(checkpoint):
    backend = load_backend(checkpoint.files)
    assert len(truncate_roughly(backend, "🦩" * 2**20, 8192)) == 8192
    with pytest.raises(TooManyTokens):
        checkpoint.ours.encode("🦩" * 2**20, add_special_tokens=False, limit=8192)
    fitting = checkpoint.ours.quote(f"Hello {checkpoint.theirs.eos_token} there " * 5000)
    ids = checkpoint.ours.encode(fitting, add_special_tokens=False)
    assert checkpoint.ours.encode(fitting, add_special_tokens=False, limit=len(ids)) == ids
