"""Speculation never changes the output."""

from concurrent.futures import ThreadPoolExecutor

from ltserve.engine.drafts import NgramDrafter
from tests.harness import serving

PARAGRAPH = (
    "Mara Quill kept the lighthouse on the northern cape for eleven years. Every evening she climbed the ninety steps, "
    "trimmed the lamp, and wrote the weather in a green notebook. "
)
STYLES = [
    {"temperature": 0},
    {"temperature": 0.7, "seed": 5, "n": 2},
    {"temperature": 0, "repetition_penalty": 1.05, "frequency_penalty": 0.1},
    {"temperature": 0, "stop": "ninety"},
    {"temperature": 0, "stop_token_ids": [28], "min_tokens": 22},
]


def ask(server, style):
    options = {"max_tokens": 45, "logprobs": 2, "return_token_ids": True}
    reply = server.complete(PARAGRAPH * 2 + "Mara Quill", **options, **style)
    return reply["choices"], reply["usage"]["completion_tokens"]


def test_the_same_bits_with_and_without(smol_package, smol_server):
    expected = [ask(smol_server, style) for style in STYLES]
    assert smol_server.metric("spec_decode_num_drafts_total") == 0
    with serving(smol_package, "--speculate", "ngram") as server, ThreadPoolExecutor(2) as pool:
        assert [ask(server, style) for style in STYLES] == expected
        assert list(pool.map(lambda style: ask(server, style), STYLES)) == expected
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert 100 < accepted < server.metric("spec_decode_num_draft_tokens_total")
        assert server.metric("kv_cache_usage_perc") == 0


def test_a_longer_match_gives_a_longer_draft():
    text = list(range(20))
    assert [NgramDrafter().propose([*text, 99, *text[8 - matched : 8]], 4) for matched in (2, 3, 5, 8)] == [
        [],
        [8],
        [8, 9, 10],
        [8, 9, 10, 11],
    ]
