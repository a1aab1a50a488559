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


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input", []),
        ("input", [{"role": "user"}]),
        ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]),
        ("input", [{"type": "function_call_output", "call_id": "x", "output": ""}]),
        ("input", "word " * 3000),
        ("tools", [{"type": "web_search"}]),
        ("text", {"format": {"type": "json_schema", "schema": {"not": {}}}}),
        ("background", True),
        ("truncation", "auto"),
        ("reasoning", {"effort": "high"}),
    ],
    ids=lambda each: str(each)[:20],
)
def test_refusals(tiny_server, name, value):
    assert refusal(tiny_server.http.post(PATH, json={"input": "Hi", name: value}))["param"] == name
