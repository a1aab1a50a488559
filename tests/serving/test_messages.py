"""Anthropic's Messages API, over plain HTTP. tests/third_party runs its SDK."""

import json
import re
from functools import partial

import httpx
import pytest

from ltserve.serving.generation.bodies import parse
from ltserve.serving.limits import MAX_BODY_BYTES
from ltserve.serving.messages.params import MessageParams
from tests.adapters import edit_tensors, make_adapter
from tests.harness import in_flight, serving, suspended, wait_until
from tests.monitoring.test_request_log import entry
from tests.serving.generation.test_structured import PET, GetTime, Pet
from tests.serving.wire import CHAT, HI, connect, post

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
KEY, CONTEXT = "open-sesame", 512
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ 'Briefly.' if low_effort }}{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
SCHEMA = GetTime.model_json_schema() | {"additionalProperties": False}
TIME = {"name": "GetTime", "description": "The time.", "input_schema": SCHEMA}
CHAT_TIME = {"type": "function", "function": {"name": "GetTime", "description": "The time.", "parameters": SCHEMA}}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}
ONE_CALL = {"tools": [TIME], "tool_choice": {"type": "tool", "name": "GetTime"}, "max_tokens": 80}
THINKING = {"type": "enabled", "budget_tokens": 5}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
CACHED = {"cache_control": {"type": "ephemeral"}}
DEFAULTS = {"messages": HI, "max_tokens": 16, "temperature": 0}


@pytest.fixture(scope="module")
def server(tiny_package, tiny_folder, tmp_path_factory):
    """A server with a key, a template that can reason, and two adapters, of which one overflows."""
    root = tmp_path_factory.mktemp("messages")
    (root / "template.jinja").write_text(TEMPLATE)
    options = ["--api-key", KEY, "--max-model-len", CONTEXT, "--chat-template", root / "template.jinja"]
    for name in "tuned", "huge":
        options += "--adapter", f"{name}={make_adapter(tiny_folder, root / name)}"
    edit_tensors(root / "huge", lambda tensors: {name: tensor * 1e30 for name, tensor in tensors.items()})
    with serving(tiny_package, *options) as server:
        server.http.headers["x-api-key"] = KEY
        yield server


def text(value):
    return {"type": "text", "text": value}


def user(*blocks):
    return {"role": "user", "content": blocks}


def assistant(*blocks):
    return {"role": "assistant", "content": blocks}


def use(id, city="Oslo"):
    return {"type": "tool_use", "id": id, "name": "GetTime", "input": {"city": city}}


def result(id, content="noon", **fields):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **fields}


def create(server, **request):
    return post(server, PATH, **DEFAULTS | request)


def chat(server, **request):
    reply = post(server, CHAT, **DEFAULTS | request)
    return reply["choices"][0]["message"], reply["usage"]["prompt_tokens"]


def prompt_tokens(message):
    return message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"]


def stream(server, **request):
    response = server.http.post(PATH, json=DEFAULTS | request | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *blocks, end = response.text.split("\n\n")
    events = [json.loads(block.partition("\ndata: ")[2]) for block in blocks]
    assert [block.partition("\n")[0] for block in blocks] == [f"event: {event['type']}" for event in events]
    assert end == ""
    return events


def assemble(events):
    """Builds a message as a client does, and fails on any event that is out of order."""
    start, *middle, delta, stop = events
    assert (start["type"], delta["type"], stop) == ("message_start", "message_delta", {"type": "message_stop"})
    message, block = start["message"], None
    assert (message["content"], message["stop_reason"], message["usage"]["output_tokens"]) == ([], None, 0)
    for event in middle:
        assert event["index"] == len(message["content"])
        match block, event["type"], event.get("delta"):
            case None, "content_block_start", None:
                block, arguments = event["content_block"], ""
            case {"type": "text"}, "content_block_delta", {"type": "text_delta", "text": piece}:
                block["text"] += piece
            case {"signature": ""}, "content_block_delta", {"type": "thinking_delta", "thinking": piece}:
                block["thinking"] += piece
            case {"signature": ""}, "content_block_delta", {"type": "signature_delta", "signature": signature}:
                block["signature"] = signature
            case {"type": "tool_use"}, "content_block_delta", {"type": "input_json_delta", "partial_json": piece}:
                arguments += piece
            case dict(), "content_block_stop", None:
                message["content"].append(block | ({"input": json.loads(arguments)} if arguments else {}))
                block = None
            case _:
                pytest.fail(f"{event} came in {block}")
    assert block is None
    return message | delta["delta"] | {"usage": delta["usage"]}


def both_ways(server, **request):
    """Returns a message, having checked that its stream is the same but for ids and the cache."""

    def comparable(message):
        content = [block | {"id": None} for block in message["content"]]
        usage = prompt_tokens(message), message["usage"]["output_tokens"]
        return message | {"id": None, "content": content, "usage": usage}

    whole = create(server, **request)
    assert comparable(assemble(stream(server, **request))) == comparable(whole)
    return whole


def refusal(response, status=400, kind="invalid_request_error"):
    assert response.status_code == status, response.text
    message = response.json()["error"]["message"]
    error = {"type": kind, "message": message}
    assert response.json() == {"type": "error", "error": error, "request_id": response.headers["request-id"]}
    return message


def test_a_message_matches_the_equivalent_chat(server):
    message = both_ways(server, system="Be brief")
    expected, count = chat(server, messages=[{"role": "system", "content": "Be brief"}, *HI])
    assert message["id"].startswith("msg_")
    assert message | {"id": None, "usage": prompt_tokens(message)} == {
        **{"id": None, "type": "message", "role": "assistant", "model": server.model},
        **{"content": [text(expected["content"])], "stop_reason": "max_tokens", "stop_sequence": None, "usage": count},
    }


def test_blocks_become_chat_messages():
    thought = {"type": "thinking", "thinking": "Two cities.", "signature": "from another server"}
    messages = [
        user(text("Time?") | CACHED),
        {"role": "user", "content": "In both."},
        assistant(thought, {"type": "redacted_thinking", "data": "x"}, text("Wait."), use("a"), use("b", "Lima")),
        user(result("b", [text("No"), text("clock")], is_error=True), result("a"), text("Thanks")),
        {"role": "system", "content": "Be kind"},
    ]
    body = json.dumps({"system": [text("One"), text("Two")], "messages": messages, "max_tokens": 1}).encode()
    calls = [
        {"id": id, "type": "function", "function": {"name": "GetTime", "arguments": {"city": city}}}
        for id, city in (("a", "Oslo"), ("b", "Lima"))
    ]
    assert [message.for_template() for message in parse(body, MessageParams).as_chat().messages] == [
        {"role": "system", "content": "One\nTwo"},
        {"role": "user", "content": "Time?\nIn both."},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Two cities.", "tool_calls": calls},
        {"role": "tool", "content": "Error: No\nclock", "tool_call_id": "b"},
        {"role": "tool", "content": "noon", "tool_call_id": "a"},
        {"role": "user", "content": "Thanks"},
        {"role": "system", "content": "Be kind"},
    ]


def test_what_claude_code_adds_changes_nothing(server):
    request = DEFAULTS | {
        "system": [text("x-anthropic-billing-header: cc_version=2; cch=fa690;"), text("Be brief") | CACHED],
        "messages": [user(text("Hi") | CACHED | {"citations": None})],
        "tools": [SEARCH, TIME | CACHED | {"eager_input_streaming": True}],
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    message = post(server, f"{PATH}?beta=true", **request)
    messages = [{"role": "system", "content": "Be brief"}, *HI]
    expected, count = chat(server, messages=messages, tools=[CHAT_TIME], reasoning_effort="high")
    assert (message["content"][0]["thinking"], prompt_tokens(message)) == (expected["reasoning_content"], count)


def test_a_final_assistant_message_is_continued(server):
    messages = [*HI, {"role": "assistant", "content": "My pick is"}]
    message = create(server, messages=messages)
    expected, count = chat(server, messages=messages, continue_final_message=True)
    assert (message["content"], prompt_tokens(message)) == ([text(expected["content"])], count)


def test_a_tool_call_and_its_result(server):
    first = both_ways(server, **ONE_CALL)
    (call,) = first["content"]
    assert (first["stop_reason"], call["type"], call["name"]) == ("tool_use", "tool_use", "GetTime")
    GetTime.model_validate(call["input"])
    second = create(server, tools=[TIME], messages=[*HI, assistant(call), user(result(call["id"]))])
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "GetTime", "arguments": call["input"]}}]}
    expected, count = chat(server, tools=[CHAT_TIME], messages=[*HI, called, {"role": "tool", "content": "noon"}])
    assert (second["content"], prompt_tokens(second)) == ([text(expected["content"])], count)


def test_parallel_calls_can_be_disabled(server, oracle):
    request = {"tools": [TIME], "max_tokens": 100, "logit_bias": {oracle.eos_token_id: -100}}
    single = create(server, **request, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert (len(single["content"]), single["stop_reason"]) == (1, "tool_use")
    request |= {"max_tokens": 2 * single["usage"]["output_tokens"] + 10, "tool_choice": {"type": "any"}}
    first, second, *_ = create(server, **request)["content"]
    assert first["id"] != second["id"]
    starts = [event for event in stream(server, **request) if event["type"] == "content_block_start"]
    assert [(event["index"], event["content_block"]["name"]) for event in starts[:2]] == [
        (0, "GetTime"),
        (1, "GetTime"),
    ]


def test_a_call_that_is_cut_off_has_no_input(server):
    sizes = range(create(server, **ONE_CALL)["usage"]["output_tokens"] - 1, 0, -1)
    cut = (create(server, **ONE_CALL | {"max_tokens": size}) for size in sizes)
    message = next(each for each in cut if not each["content"][0]["input"])
    assert (message["content"][0]["input"], message["stop_reason"]) == ({}, "max_tokens")


def test_thinking_is_off_until_it_is_asked_for(server):
    def kinds(**request):
        return [block["type"] for block in create(server, **request)["content"]]

    assert kinds() == kinds(thinking={"type": "disabled"}, output_config={"effort": "high"}) == ["text"]
    assert kinds(thinking={"type": "adaptive"}) == kinds(output_config={"effort": "high"}) == ["thinking"]
    assert kinds(chat_template_kwargs={"enable_thinking": True}) == ["thinking"]
    low = create(server, thinking={"type": "adaptive"}, output_config={"effort": "low"})
    assert prompt_tokens(low) == chat(server, reasoning_effort="low")[1] > chat(server, reasoning_effort="high")[1]


def test_a_budget_ends_the_thinking_and_omitted_thinking_still_comes_back(server):
    shown, omitted = (both_ways(server, thinking=THINKING | {"display": each}) for each in ("summarized", "omitted"))
    expected, _ = chat(server, reasoning_effort="medium", thinking_token_budget=5)
    thought, answer = shown["content"]
    assert (thought["thinking"], answer) == (expected["reasoning_content"], text(expected["content"]))
    assert thought["signature"]
    assert 5 <= shown["usage"]["output_tokens_details"]["thinking_tokens"] < 16
    assert (omitted["content"][0]["thinking"], omitted["content"][1]) == ("", answer)
    later, count = chat(server, messages=[*HI, expected, *HI])
    for message in shown, omitted:
        reply = create(server, messages=[*HI, assistant(*message["content"]), *HI])
        assert (reply["content"], prompt_tokens(reply)) == ([text(later["content"])], count)


def test_a_format_constrains_the_answer(server):
    format = {"type": "json_schema", "schema": PET}
    message = create(server, output_config={"format": format}, max_tokens=100)
    Pet.model_validate_json(message["content"][0]["text"])
    assert (message["stop_reason"], message["stop_sequence"]) == ("end_turn", None)
    assert create(server, output_format=format, max_tokens=100)["content"] == message["content"]


def test_the_reply_names_its_stop_sequence(server, oracle):
    whole = create(server)["content"][0]["text"]
    message = both_ways(server, stop_sequences=["never said", stop := whole[12:22]])
    assert message["content"] == [text(whole.partition(stop)[0])]
    assert (message["stop_reason"], message["stop_sequence"]) == ("stop_sequence", stop)
    bias = {oracle.convert_tokens_to_ids("<repo_name>"): 100}  # a control token, which the text does not show
    message = both_ways(server, stop_sequences=["<repo_name>"], logit_bias=bias)
    assert (message["content"], message["stop_sequence"]) == ([], "<repo_name>")


def test_the_end_of_the_context_and_the_cache(server):
    def long(count, **request):
        return DEFAULTS | {"messages": [user(text(" a" * count))]} | request

    cold, warm = (post(server, PATH, **long(CONTEXT - 16)) for _ in range(2))
    room = CONTEXT - prompt_tokens(cold)
    assert (cold["stop_reason"], cold["usage"]["output_tokens"]) == ("model_context_window_exceeded", room)
    assert post(server, PATH, **long(CONTEXT - 16, max_tokens=room))["stop_reason"] == "max_tokens"
    assert (cold["usage"]["cache_read_input_tokens"], warm["usage"]["cache_read_input_tokens"]) == (0, CONTEXT - 32)
    assert prompt_tokens(warm) == prompt_tokens(cold)
    assert stream(server, **long(CONTEXT - 16))[-2]["usage"] == warm["usage"]
    assert "prompt is too long" in refusal(server.http.post(PATH, json=long(CONTEXT, stream=True)))
    assert post(server, COUNT, messages=long(CONTEXT)["messages"]) == {"input_tokens": prompt_tokens(cold) + 16}


def test_the_count_is_that_of_the_prompt(server):
    requests = [
        {},
        {"tools": [TIME], "system": "Be brief"},
        {"tools": [TIME | {"input_examples": [{"city": "Oslo"}]}], "system": "Be brief"},
        {"tools": [TIME], "system": "Be brief", "tool_choice": {"type": "none"}},
        {"thinking": THINKING},
        {"messages": [*HI, assistant(text("Well"))]},
    ]
    counts = [post(server, COUNT, **{"messages": HI} | request)["input_tokens"] for request in requests]
    assert counts == [prompt_tokens(create(server, **request, max_tokens=1)) for request in requests]
    assert len(set(counts)) == len(requests)


@pytest.mark.parametrize(
    ("request_fields", "words"),
    [
        ({"max_tokens": None}, "`max_tokens` is required"),
        ({"container": "c"}, "`container` is not supported"),
        ({"mcp_servers": [{"name": "m"}]}, "`mcp_servers`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"messages": [user(IMAGE)]}, "reads no images"),
        ({"messages": [user({"type": "document", "source": {}})]}, "'document' is not supported"),
        ({"messages": [*HI, assistant(use("a")), user(result("a", [IMAGE]))]}, "reads no images"),
        ({"messages": [user(use("a"))]}, "'tool_use' is not supported in user content"),
        ({"messages": [user({"type": "text"})]}, "needs `text`"),
        ({"messages": [user(result("a"))]}, "no `tool_use` with its id, a"),
        ({"messages": [*HI, assistant(use("a"), use("b")), user(result("b"))]}, "no `tool_result` for its id, a"),
        ({"messages": [*HI, assistant(use("a"))]}, "no `tool_result` for its id, a"),
        ({"messages": [*HI, assistant(use("a")), user(result("a"), result("a"))]}, "only one `tool_result`"),
        ({"messages": [assistant({"type": "thinking", "thinking": "", "signature": "ltserve:?"}), *HI]}, "damaged"),
        ({"tools": [{"name": "f"}]}, "`input_schema`"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124' is not supported"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "server tools cannot be called"),
        ({"tools": [SEARCH, TIME], "tool_choice": {"type": "tool", "name": "web_search"}}, "the tool 'web_search'"),
        ({"tools": [TIME], "tool_choice": {"type": "tool"}}, "`tool_choice.name`"),
        ({"thinking": {"type": "enabled"}}, "`thinking.budget_tokens`"),
        (
            {"output_format": {"type": "json_schema", "schema": PET}, "messages": [*HI, assistant(text("{"))]},
            "cannot go with a final assistant message",
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": PET}}, "stop_sequences": ["}"]},
            "`stop_sequences` cannot go with `output_config.format`",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, request_fields, words):
    assert words in refusal(server.http.post(PATH, json=DEFAULTS | request_fields))


def test_every_error_has_anthropics_shape(server):
    assert "'claude'" in refusal(server.http.post(PATH, json=DEFAULTS | {"model": "claude"}), 404, "not_found_error")
    refusal(server.http.post(f"{PATH}/batches"), 404, "not_found_error")
    refusal(server.http.get(PATH), 405)
    refusal(server.http.post(COUNT, content=b"{"))
    refusal(server.http.post(PATH, content=bytes(MAX_BODY_BYTES + 1)), 413, "request_too_large")


def test_either_header_can_carry_the_key(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        count = partial(client.post, COUNT, json={"messages": HI})
        for wrong in {}, {"x-api-key": ""}, {"x-api-key": KEY[:-1]}, {"x-api-key": f"Bearer {KEY}"}:
            assert "x-api-key" in refusal(count(headers=wrong), 401, "authentication_error")
        for bearer, key in (KEY, "unused"), ("unused", KEY):
            assert count(headers={"authorization": f"Bearer {bearer}", "x-api-key": key}).status_code == 200


def test_an_adapter_answers_by_name_and_is_logged_and_counted(server):
    response = server.http.post(PATH, json=DEFAULTS | {"model": "tuned"})
    assert re.search(r'name="tuned",outcome="ok",version="\w+"} 1.0', server.http.get("/metrics").text)
    message, (expected, count) = response.json(), chat(server, model="tuned")
    assert message["model"] == "tuned"
    assert message["content"] == [text(expected["content"])] != create(server)["content"]
    logged = {"route": f"POST {PATH}", "status": 200, "model": "tuned", "input_tokens": count, "output_tokens": 16}
    assert entry(server, response.headers["request-id"]).items() >= logged.items()


def test_a_failure_ends_the_stream_with_an_error_event(server):
    start, error = stream(server, model="huge")
    assert (start["type"], error["type"], error["error"]["type"]) == ("message_start", "error", "api_error")
    assert refusal(server.http.post(PATH, json=DEFAULTS | {"model": "huge"}), 500, "api_error")


def test_deep_nesting_is_refused(server):
    for depth in 100, 5000:
        deep = '{"a":' * depth + "1" + "}" * depth
        for fields in (
            {"messages": [*HI, assistant(use("a") | {"input": "DEEP"}), user(result("a"))]},
            {"tools": [TIME | {"input_schema": "DEEP"}]},
        ):
            body = json.dumps(DEFAULTS | fields).replace('"DEEP"', deep)
            assert "nested" in refusal(server.http.post(PATH, content=body))


@pytest.mark.parametrize("streamed", [False, True])
def test_hanging_up_aborts_the_request(server, streamed):
    body = json.dumps(DEFAULTS | {"stream": streamed})
    head = f"POST {PATH} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {KEY}\r\ncontent-length: {len(body)}\r\n\r\n"
    wait_until(lambda: in_flight(server) == 0)
    with suspended(server):
        with connect(server) as client:
            client.sendall((head + body).encode())
            wait_until(lambda: in_flight(server) == 1)
        wait_until(lambda: in_flight(server) == 0)
