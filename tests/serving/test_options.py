"""One server with a key, a short context, and a template and name of its own."""

import httpx
import pytest

from tests.harness import serving
from tests.serving.wire import CHAT, COMPLETIONS, HI, ROUTES, deltas, post, refusal, stream

KEY = "open-sesame"
NAME = 'team/żółć "v2"'
TEMPLATE = (
    "{% if messages | length > 1 %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ strftime_now('%Y-%m-%d') }} {{ mood }} {{ messages[0].content }}{{ messages[0].__class__ }}"
)


@pytest.fixture(scope="module")
def server(tiny_package, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "template.jinja"
    template.write_text(TEMPLATE, encoding="utf-8-sig")
    options = ["--api-key", KEY, "--max-model-len", "128", "--served-model-name", NAME]
    with serving(tiny_package, *options, "--chat-template", str(template), "--template-date", "2024-07-26") as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


@pytest.mark.parametrize("authorization", [None, "Bearer", "Bearer open", f"Bearer {KEY}!", f"Basic {KEY}", "Bearer ż"])
def test_only_the_probes_are_open_without_the_key(server, authorization):
    routes = [*ROUTES, ("GET", "/no/such/route"), ("GET", "/health/"), ("GET", "/metrics/x")]
    headers = {"authorization": authorization.encode()} if authorization else {}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as client:
        statuses = {(method, path): client.request(method, path).status_code for method, path in routes}
        assert refusal(client.post(CHAT, json={"messages": HI}), 401)["code"] == "invalid_api_key"
    assert {path for (_, path), status in statuses.items() if status != 401} == {
        "/health",
        "/live",
        "/metrics",
        "/",
        "/dashboard",
    }
    assert set(statuses.values()) == {200, 307, 401}


def test_a_served_name_with_special_characters_works_everywhere(server):
    assert server.http.get(f"/v1/models/{NAME}").json()["id"] == NAME
    assert post(server, COMPLETIONS, model=NAME, prompt="Hi")["model"] == NAME
    assert r'model_name="team/żółć \"v2\""' in server.http.get("/metrics").text


def test_chat_and_tokenize_share_the_given_template(server, oracle):
    request = {"messages": HI, "chat_template_kwargs": {"mood": "calm"}}
    expected = oracle.encode("2024-07-26 calm Hi")
    assert post(server, "/tokenize", **request)["tokens"] == expected
    assert post(server, CHAT, **request, max_tokens=1, return_token_ids=True)["prompt_token_ids"] == expected


def test_a_refusal_by_the_template_is_a_400(server):
    assert "Roles must alternate" in refusal(server.http.post(CHAT, json={"messages": HI * 2}))["message"]


def prompt_of(length, path, oracle):
    if path == COMPLETIONS:
        return {"prompt": [5] * length}
    return {"messages": [{"role": "user", "content": "7" * (length - len(oracle.encode("2024-07-26  ")))}]}


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize("max_tokens", [None, 50])
def test_the_last_position_yields_one_token(server, oracle, path, max_tokens):
    request = prompt_of(127, path, oracle) | {"max_tokens": max_tokens, "ignore_eos": True}
    reply = post(server, path, **request)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (127, 1)
    assert reply["choices"][0]["finish_reason"] == "length"
    assert [delta["finish_reason"] for delta in deltas(stream(server, path, **request))] == ["length"]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("length", [128, 129])
def test_a_prompt_that_fills_the_context_is_refused(server, oracle, path, streamed, length):
    error = refusal(server.http.post(path, json=prompt_of(length, path, oracle) | {"stream": streamed}))
    assert error["code"] == "context_length_exceeded"
    assert "is 128 tokens" in error["message"]
    assert f"has {length} tokens" in error["message"]


def test_min_tokens_must_fit_the_context(server):
    error = refusal(server.http.post(COMPLETIONS, json={"prompt": [5] * 120, "min_tokens": 9}))
    assert error["code"] == "context_length_exceeded"
