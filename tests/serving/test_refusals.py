import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.wire import CHAT, COMPLETIONS, HI, connect, deltas, events, open_stream, post, refusal

VALID = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 4},
    CHAT: {"messages": HI, "max_tokens": 4},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}

BAD_VALUES = [
    (COMPLETIONS, "prompt", [None, "", [], [[]], [-1], [10**6], [10**30], [1, "a"], [1.5], [True], 5, ["a"] * 2000]),
    (COMPLETIONS, "max_tokens", [0, -1, 1.5, "4", 10**30]),
    (COMPLETIONS, "temperature", [-0.1, 2.1, "hot"]),
    (COMPLETIONS, "top_p", [-0.1, 1.1]),
    (COMPLETIONS, "top_k", [-2]),
    (COMPLETIONS, "min_p", [1.1]),
    (COMPLETIONS, "n", [0, 129]),
    (COMPLETIONS, "seed", [2**63, -(2**63) - 1]),
    (COMPLETIONS, "logprobs", [-1, 21, True]),
    (COMPLETIONS, "logit_bias", [{"a": 1}, {"-1": 1}, {"1000000": 1}, {"5": 101}]),
    (COMPLETIONS, "frequency_penalty", [2.1]),
    (COMPLETIONS, "repetition_penalty", [0]),
    (COMPLETIONS, "min_tokens", [5]),
    (COMPLETIONS, "stop", [["a"] * 65, "a" * 1025, [1], "\ud800"]),
    (COMPLETIONS, "stop_token_ids", [[10**6]]),
    (COMPLETIONS, "suffix", ["the end"]),
    (COMPLETIONS, "best_of", [2]),
    (COMPLETIONS, "guided_regex", ["a(", 5]),
    (COMPLETIONS, "temprature", [0]),
    (CHAT, "messages", [None, [], [{"role": "user"}], [{"role": "wizard", "content": "Hi"}]]),
    (CHAT, "messages", [[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]]),
    (CHAT, "messages", [[{"role": "user", "content": "\udc00"}], [{"role": "assistant", "prefix": True}]]),
    (CHAT, "messages", [[{"role": "user", "content": "Hi", "images": ["AAAA"]}]]),
    (CHAT, "verbosity", ["loud"]),
    (CHAT, "max_tool_calls", [0]),
    (CHAT, "top_logprobs", [2]),
    (CHAT, "tools", [[{"type": "web_search"}], [{"type": "function", "function": {"name": 'a"b'}}], [{}]]),
    (CHAT, "tool_choice", ["required", {"type": "allowed_tools"}, {"type": "function"}]),
    (CHAT, "response_format", [{"type": "json_schema"}, {"type": "yaml"}]),
    (CHAT, "chat_template", ["{{ 1 }}"]),
    (CHAT, "chat_template_kwargs", [{"messages": []}, {"chat_template": "{{ 1 }}"}]),
    ("/tokenize", "prompt", [None]),
    ("/tokenize", "chat_template", ["{{ 1 }}"]),
    ("/detokenize", "tokens", [[-1], [10**6]]),
]

MALFORMED = [
    b"",
    b"{",
    b"[]",
    b'{"prompt": "\xff"}',
    b'{"\xff": 1}',
    b'{"messages": [], "temperature": NaN}',
    b'{"messages": [], "temperature": Infinity}',
    b'{"temperature": 1e999}',
    b'{"best_of": 1e999}',
    b'{"seed": %s}' % (b"9" * 5000),
    b'{"metadata": %s}' % (b"[" * 100_000),
    *(
        b'{"messages": %s, "chat_template_kwargs": {"a": %s}}' % (json.dumps(HI).encode(), b"[" * depth + b"]" * depth)
        for depth in (100, 900, 950, 970, 100_000)
    ),
]


@pytest.mark.parametrize(("path", "name", "values"), BAD_VALUES, ids=[row[1] for row in BAD_VALUES])
def test_a_bad_value_is_refused_by_name(tiny_server, path, name, values):
    for value in values:
        error = refusal(tiny_server.http.post(path, content=json.dumps(VALID[path] | {name: value})))
        # A lone surrogate makes the whole body invalid JSON.
        assert error["param"] == name or ("\\ud" in json.dumps(value) and "JSON" in error["message"])


def test_an_error_gives_the_value_and_the_bound(tiny_server):
    message = refusal(tiny_server.http.post(COMPLETIONS, json={"prompt": "Hi", "temperature": 7.5}))["message"]
    assert all(part in message for part in ("temperature", "7.5", "<= 2"))


def test_neutral_and_ignored_parameters_are_accepted(tiny_server):
    extras = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "guided_json": None}
    extras |= {"user": "me", "metadata": {"run": "1"}, "store": False, "temperature": None, "stop": ""}
    plain, padded = (post(tiny_server, CHAT, **VALID[CHAT], seed=1, **more)["choices"] for more in ({}, extras))
    assert padded == plain


def test_what_a_client_adds_for_itself_changes_nothing(tiny_server):
    def chat(added, **extras):
        messages = [*HI, {"role": "assistant", "content": "Hello"} | added, *HI]
        return post(tiny_server, CHAT, messages=messages, max_tokens=4, seed=1, **extras)["choices"]

    added = {"provider_specific_fields": {"refusal": None}, "thinking_blocks": [], "images": [], "prefix": False}
    extras = {"client_metadata": {"a": "b"}, "litellm_metadata": {}, "reasoning_effort": "high", "verbosity": "low"}
    assert chat(added, **extras) == chat({})


def test_top_p_of_zero_is_greedy(tiny_server):
    def text(**options):
        return tiny_server.complete("Hi", max_tokens=8, **options)["choices"][0]["text"]

    assert text(top_p=0, temperature=2) == text(temperature=0)


def test_a_running_request_never_notices_malformed_ones(tiny_server):
    request = {"prompt": "Hi", "max_tokens": 1500, "seed": 1, "ignore_eos": True}
    running = open_stream(tiny_server, **request)
    for body in MALFORMED:
        assert refusal(tiny_server.http.post(CHAT, content=body))["type"] == "invalid_request_error"
    text = "".join(delta["text"] for delta in deltas(events(running.read().decode())))
    assert text == post(tiny_server, COMPLETIONS, **request)["choices"][0]["text"]


def test_unknown_routes_and_methods(tiny_server):
    assert "/v1/moderations" in refusal(tiny_server.http.post("/v1/moderations", json={}), 404)["message"]
    response = tiny_server.http.get(COMPLETIONS)
    assert "GET" in refusal(response, 405)["message"]
    assert response.headers["allow"] == "POST"


def test_a_huge_body_is_refused_with_or_without_a_length(tiny_server):
    megabyte = b" " * 2**20
    for content in (megabyte * 9, iter([megabyte] * 9)):
        assert str(8 * 2**20) in refusal(tiny_server.http.post(COMPLETIONS, content=content), 413)["message"]


@pytest.mark.parametrize("data", [b"not http\r\n\r\n", b"GET /live HTTP/1.1\r\nx: ".ljust(2**16 + 1, b"a")], ids=len)
def test_malformed_http_gets_the_same_error_format(tiny_server, data):
    with connect(tiny_server) as client:
        client.sendall(data)
        head, _, body = client.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400")
    assert json.loads(body)["error"]["type"] == "invalid_request_error"


def test_work_beyond_the_limits_is_refused(tiny_server):
    error = refusal(tiny_server.http.post(COMPLETIONS, json={"prompt": "word " * 10**6}))
    assert error["code"] == "context_length_exceeded"
    assert "5000000 characters" in error["message"]
    assert str(2**20) in refusal(tiny_server.http.post(COMPLETIONS, json={"prompt": [[]] * 2**19}))["message"]
    request = {"prompt": [5] * 2000, "echo": True, "logprobs": 20, "n": 128}
    assert refusal(tiny_server.http.post(COMPLETIONS, json=request))["param"] == "logprobs"


def test_tokenizing_a_long_prompt_does_not_stall_the_server(tiny_server):
    with ThreadPoolExecutor(1) as client:
        began, waits = time.perf_counter(), []
        # A completion would stop tokenizing at twice the context, too soon to tell a stall from a busy machine.
        long = client.submit(tiny_server.http.post, "/tokenize", json={"prompt": "a b c 1 " * 2**17})
        while not long.done():
            sent = time.perf_counter()
            post(tiny_server, "/tokenize", prompt="Hi")
            waits.append(time.perf_counter() - sent)
        assert max(waits) < (time.perf_counter() - began) / 2
    assert refusal(long.result())["code"] == "context_length_exceeded"
