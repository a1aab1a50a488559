"""The Responses API, through the official SDK."""

import openai
import pytest

from tests.serving.generation.test_structured import GetTime, Pet
from tests.serving.wire import CHAT, post, refusal

PATH = "/v1/responses"
TIME = {"type": "function", "name": "GetTime", "parameters": GetTime.model_json_schema(), "strict": True}


@pytest.fixture
def create(tiny_server):
    def create(input, method="create", **request):
        call = getattr(tiny_server.openai.responses, method)
        return call(model=tiny_server.model, input=input, **{"temperature": 0, "max_output_tokens": 60} | request)

    return create


def as_chat(server, *turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    return post(server, CHAT, messages=messages, temperature=0, max_tokens=60)["choices"][0]["message"]["content"]


def test_a_conversation_matches_the_equivalent_chat(tiny_server, create):
    first = create("Hi", instructions="Be brief", metadata={"run": "1"})
    assert first.output_text == as_chat(tiny_server, ("system", "Be brief"), ("user", "Hi"))
    assert (first.status, first.incomplete_details.reason, first.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        60,
    )
    parts = [{"type": "input_text", "text": "More"}]
    second = create([{"role": "user", "content": parts}], previous_response_id=first.id)
    assert second.output_text == as_chat(
        tiny_server, ("user", "Hi"), ("assistant", first.output_text), ("user", "More")
    )
    again = create([{"role": "user", "content": "Hi"}, *first.output, {"role": "user", "content": "More"}], store=False)
    named = [{"type": "item_reference", "id": first.output[0].id}, {"role": "user", "content": "More"}]
    assert again.output_text == second.output_text == create([{"role": "user", "content": "Hi"}, *named]).output_text

    client = tiny_server.openai.responses
    assert client.retrieve(first.id) == first
    client.delete(first.id)
    items = list(client.input_items.list(second.id, order="asc", limit=2))
    assert [item.content[0].text for item in items] == ["Hi", first.output_text, "More"]
    for gone in first, again:
        with pytest.raises(openai.NotFoundError, match=gone.id):
            create("Hi", previous_response_id=gone.id)


def test_the_events_add_up_to_the_response(tiny_server, create):
    with create("Hi", "stream", text_format=Pet) as stream:
        events, final = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert "".join(event.delta for event in events if event.type.endswith("delta")) == final.output_text
    assert final.output_parsed == create("Hi", "parse", text_format=Pet).output_parsed is not None
    assert tiny_server.openai.responses.retrieve(final.id).output_text == final.output_text


def test_a_function_call_and_its_output(tiny_server, create):
    request = {"tools": [TIME], "tool_choice": {"type": "function", "name": "GetTime"}}
    with create("Time?", "stream", **request) as stream:
        pieces = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        (call,) = (first := stream.get_final_response()).output
    assert GetTime.model_validate_json("".join(pieces)) == GetTime.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}
    chained = create([result], previous_response_id=first.id, tools=[TIME])
    assert chained.output_text == create([{"role": "user", "content": "Time?"}, call, result], tools=[TIME]).output_text
    assert [item.type for item in tiny_server.openai.responses.input_items.list(chained.id)] == [
        "function_call_output",
        "function_call",
        "message",
    ]


def test_a_call_that_was_cut_off_does_not_end_its_conversation(create):
    cut = create("Time?", tools=[TIME], tool_choice="required", max_output_tokens=22)
    assert [(item.type, item.status) for item in cut.output] == [("function_call", "incomplete")]
    assert create("Again", previous_response_id=cut.id, reasoning={"effort": None}, text={"format": None}).output


def test_what_an_agent_merely_offers_changes_nothing(tiny_server, create):
    hosted = [{"type": "web_search", "external_web_access": False}, {"type": "mcp", "server_label": "docs"}]
    hints = {"reasoning": {"effort": "high", "summary": "detailed"}, "text": {"verbosity": "low"}}
    hints |= {"include": ["web_search_call.action.sources"], "extra_body": {"client_metadata": {"turn": "1"}}}
    padded, plain = create("Hi", tools=[*hosted, TIME], **hints), create("Hi", tools=[TIME])
    assert (padded.output_text, padded.tools) == (plain.output_text, plain.tools)
    request = {"input": "Hi", "tools": hosted, "tool_choice": "required"}
    assert refusal(tiny_server.http.post(PATH, json=request))["param"] == "tool_choice"


def test_a_function_that_only_programs_may_call_is_not_offered(create):
    hidden = create("Time?", tools=[TIME | {"allowed_callers": ["programmatic"]}], max_output_tokens=1)
    assert hidden.usage.input_tokens == create("Time?", max_output_tokens=1).usage.input_tokens


def test_an_allowed_function_in_a_namespace_is_called_as_often_as_it_may_be(create, oracle):
    tools = [TIME, {"type": "namespace", "name": "clock", "description": "Clocks.", "tools": [TIME]}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "clock"}]}
    again = {"logit_bias": {str(oracle.encode("\n")[0]): 100}}  # favours another call over ending the turn
    first = create("Time?", tools=tools, tool_choice=choice, max_tool_calls=2, max_output_tokens=300, extra_body=again)
    assert [(call.namespace, call.name, call.status) for call in first.output] == [
        ("clock", "GetTime", "completed")
    ] * 2

    def prompt_tokens(**fields):
        calls = [call.model_dump() | fields for call in first.output]
        return create([{"role": "user", "content": "Time?"}, *calls], max_output_tokens=1).usage.input_tokens

    assert prompt_tokens() == prompt_tokens(namespace=None, name="clock.GetTime") > prompt_tokens(namespace=None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input", []),
        ("input", [{"role": "user"}]),
        ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]),
        ("input", [{"type": "function_call_output", "call_id": "x", "output": ""}]),
        ("input", "word " * 3000),
        ("tools", [{"type": "custom", "name": "patch"}]),
        ("tools", [{"type": "function", "function": {"name": "time"}}]),
        ("tool_choice", {"type": "web_search"}),
        ("tool_choice", {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]}),
        ("tool_choice", {"type": "allowed_tools", "tools": [{"type": "function", "name": "date"}]}),
        ("include", ["message.output_text.logprobs"]),
        ("text", {"format": {"type": "json_schema", "schema": {"not": {}}}}),
        ("background", True),
        ("truncation", "auto"),
        ("reasoning", {"effort": "extreme"}),
    ],
    ids=lambda each: str(each)[:20],
)
def test_refusals(tiny_server, name, value):
    assert refusal(tiny_server.http.post(PATH, json={"input": "Hi", name: value}))["param"] == name
