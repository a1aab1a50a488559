"""Speculation never changes the output."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ltserve.package.reader import Package
from ltserve.spec.errors import LtserveError
from ltserve.text.compatibility import check_draft_model
from tests.drafting import check_drafts_its_own_tokens
from tests.harness import run, serving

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


@pytest.fixture(scope="module")
def plain(smol_package):
    with serving(smol_package, "--speculate", "off", "--draft-model", "unused") as server:
        yield server


def test_the_same_bits_with_and_without(plain, smol_server):
    expected = [ask(plain, style) for style in STYLES]
    assert plain.metric("spec_decode_num_drafts_total") == 0
    before = smol_server.metric("spec_decode_num_accepted_tokens_total")
    with ThreadPoolExecutor(2) as pool:
        assert [ask(smol_server, style) for style in STYLES] == expected
        assert list(pool.map(lambda style: ask(smol_server, style), STYLES)) == expected
    accepted = smol_server.metric("spec_decode_num_accepted_tokens_total")
    assert before + 100 < accepted < smol_server.metric("spec_decode_num_draft_tokens_total")
    assert accepted == smol_server.metric("spec_decode_num_accepted_tokens_per_pos_total")
    assert smol_server.metric("kv_cache_usage_perc") == 0


def test_a_prediction_is_drafted_and_counted_and_changes_nothing(plain, smol_server):
    def chat(server, **options):
        messages = [{"role": "user", "content": "Describe a harbour at dawn."}]
        reply = server.openai.chat.completions.create(
            model=server.model, messages=messages, temperature=0, max_tokens=30, **options
        )
        details = reply.usage.completion_tokens_details
        counts = details and (details.accepted_prediction_tokens, details.rejected_prediction_tokens)
        return reply.choices[0].message.content, counts

    text, _ = chat(plain)
    parts = [{"type": "text", "text": part} for part in (text[:9], text[9:], " 12")]
    before = smol_server.metric("spec_decode_num_accepted_tokens_total")
    for server in plain, smol_server:
        assert chat(server, prediction={"type": "content", "content": parts}) == (text, (30, 3))
    assert smol_server.metric("spec_decode_num_accepted_tokens_total") > before + 15
    assert chat(smol_server, prediction={"type": "content", "content": "012"}) == (text, (0, 3))
    for content, message in (7, "Expected `str | array`"), ("1 " * 20000, "over twice the context"):
        with pytest.raises(openai.BadRequestError, match=re.escape(message)):
            chat(smol_server, prediction={"type": "content", "content": content})


def test_a_draft_model_shares_the_noise_and_survives_a_crash(plain, smol_package, tiny_package):
    # The bias leaves eight tokens, and the temperature makes them about as likely: only shared noise can guess them.
    style = {"temperature": 2, "seed": 1, "logit_bias": dict.fromkeys(map(str, range(32, 40)), 100)}
    styles = [style, style | {"guided_regex": "[0-3]{9}-[4-7]{9}"}, style | {"n": 3, "frequency_penalty": 0.5}]
    with serving(smol_package, "--draft-model", tiny_package) as server:
        assert ask(server, style) == ask(plain, style)
        assert server.metric("spec_decode_num_draft_model_tokens_total") > 15
        assert server.metric("spec_decode_num_accepted_tokens_total") > 10
        (ledger,) = server.http.get("/profile").json()["models"][0]["ledgers"]
        server.worker().kill()
        assert [ask(server, each) for each in styles[1:]] == [ask(plain, each) for each in styles[1:]]
    plan = json.loads(run("lt-profile", smol_package, "--draft-model", tiny_package, "--json").stdout)["plan"]
    weights = Package.open(tiny_package).native().ranks[0].weight_bytes
    assert weights < ledger["held"]["draft_model"] <= plan["processes"]["rank 0"]["draft_model"]


def test_a_model_drafts_its_own_tokens(kernels, tiny_package, tiny_server):
    check_drafts_its_own_tokens(tiny_package, tiny_server)


def test_a_draft_model_needs_the_same_tokenizer(tiny_package):
    files = Package.open(tiny_package).text_files()
    tokenizer = json.loads(files["tokenizer.json"])
    extra = tokenizer["added_tokens"][-1] | {"id": 49152, "content": "<extra>"}
    longer = {"tokenizer.json": json.dumps(tokenizer | {"added_tokens": [*tokenizer["added_tokens"], extra]}).encode()}
    check_draft_model(files, longer)
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    with pytest.raises(LtserveError, match="draft model's tokenizer is not this model's: it gives 'a' the id"):
        check_draft_model({"tokenizer.json": json.dumps(tokenizer).encode()}, files)
