"""Constrained replies and tool calls, through the official SDK. A random model shows that the grammar does the work."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jsonschema
import openai
import psutil
import pydantic
import pytest

from ltserve.serving.generation.grammars.limits import MAX_BYTES
from tests.harness import serving, wait_until
from tests.serving.wire import CHAT, COMPLETIONS, HI, connect, post, refusal


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: Annotated[int, pydantic.Field(ge=0, le=30)]
    name: Annotated[str, pydantic.Field(max_length=6)]
    tame: bool


class GetTime(pydantic.BaseModel):
    city: Literal["Lima", "Oslo"]


PET = Pet.model_json_schema() | {"additionalProperties": False}
TIME = openai.pydantic_function_tool(GetTime)
ARITHMETIC = r"\d\d?(\+\d\d?){1,3}"


def texts(server, path=CHAT, **request):
    request |= {"messages": HI} if path == CHAT else {"prompt": "Hi"}
    choices = post(server, path, n=4, seed=1, max_tokens=200, **request)["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["stop"] * 4
    return [choice["message"]["content"] if path == CHAT else choice["text"] for choice in choices]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("choice", ["żółć", 'say "hi"'], 'żółć|say "hi"'),
        ("regex", r"[a-c]{3}/[0-9]{2}", r"[a-c]{3}/[0-9]{2}"),
        ("grammar", 'start: N ("+" N)~1..3\nN: /[0-9]{1,2}/', ARITHMETIC),
        ("grammar", 'root ::= n ("+" n){1,3}\nn ::= [0-9] [0-9]?', ARITHMETIC),
        ("json", json.dumps({"type": "boolean"}), "true|false"),
    ],
    ids=["choice", "regex", "lark", "gbnf", "json"],
)
def test_vllms_constraints(tiny_server, path, kind, value, pattern):
    found = texts(tiny_server, path, structured_outputs={kind: value})
    assert all(re.fullmatch(pattern, text) for text in found), found
    assert texts(tiny_server, path, **{f"guided_{kind}": value}) == found


def test_parse_and_its_stream_helper(tiny_server):
    request = {"model": tiny_server.model, "messages": HI, "response_format": Pet, "seed": 3}
    whole = tiny_server.openai.chat.completions.parse(**request).choices[0].message
    with tiny_server.openai.chat.completions.stream(**request) as stream:
        assert (
            stream.get_final_completion().choices[0].message.parsed
            == whole.parsed
            == Pet.model_validate_json(whole.content)
        )


def test_whitespace_is_bounded_and_a_cut_reply_says_so(tiny_server, oracle):
    spaces = {str(token): 100 for text in ("\n", " ", "  ", "\t") for token in oracle.encode(text)}
    schema = {
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
        "type": "object",
    }
    for text in texts(
        tiny_server, guided_json=schema | {"x-guidance": {"whitespace_flexible": True}}, logit_bias=spaces
    ):
        jsonschema.validate(json.loads(text), schema)
    cut = post(tiny_server, CHAT, messages=HI, guided_json=PET, max_tokens=2)["choices"][0]
    assert (cut["message"]["content"][0], cut["finish_reason"]) == ("{", "length")


@pytest.mark.slow
def test_batching_speculation_and_parallelism_change_nothing(tiny_server, tiny_package, grid_package):
    repetitive = {"guided_regex": r"(a b c d (e|f|g) ){12}", "temperature": 0.01}  # yields drafts, some rejected
    expected = texts(tiny_server, **repetitive), texts(tiny_server, guided_json=PET)
    with serving(tiny_package, "--speculate", "ngram", "--max-num-seqs", 2) as server, ThreadPoolExecutor(1) as other:
        unconstrained = other.submit(server.complete, "Hi", max_tokens=300, ignore_eos=True)
        assert (texts(server, **repetitive), texts(server, guided_json=PET)) == expected
        assert unconstrained.result()["usage"]["completion_tokens"] == 300
        assert (
            0
            < server.metric("spec_decode_num_accepted_tokens_total")
            < server.metric("spec_decode_num_draft_tokens_total")
        )
    with serving(grid_package, "--speculate", "ngram") as server:
        assert all(re.fullmatch(repetitive["guided_regex"], text) for text in texts(server, **repetitive))
        assert all(Pet.model_validate_json(text) for text in texts(server, guided_json=PET))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"guided_json": {"$ref": "other.json"}}, "remote references are not supported"),
        ({"guided_json": {"not": {"$ref": "other.json"}}}, "other.json"),
        ({"guided_json": {"uniqueItems": "yes"}}, "at `/uniqueItems`"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"guided_json": "[1]"}, "must be a JSON object"),
        ({"guided_regex": "a" * MAX_BYTES}, f"the limit is {MAX_BYTES}"),
        ({"guided_grammar": "start: " + "(" * 50_000}, "cannot be enforced"),
        ({"guided_grammar": "start: <[999999]>"}, "cannot be enforced"),
        ({"guided_grammar": "start: x+\nx: x x | /[a-z ]/", "logit_bias": {"2": -100}, "n": 8}, "too ambiguous"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "can have one constraint"),
        ({"guided_regex": "a", "stop": "a"}, "`stop` cannot go with `guided_regex`"),
        ({"tools": [TIME], "ignore_eos": True}, "`ignore_eos` cannot go with `tools`"),
        ({"tools": [TIME, TIME]}, "two functions named 'GetTime'"),
        ({"tools": [TIME], "tool_choice": {"type": "function", "function": {"name": "date"}}}, "no function 'date'"),
    ],
)
def test_what_cannot_be_enforced_is_refused(tiny_server, request_, message):
    assert message in refusal(tiny_server.http.post(CHAT, json={"messages": HI, **request_}))["message"]


def test_a_slow_grammar_delays_no_other_request_and_is_killed_on_disconnect(tiny_server):
    hard = "root ::= r0\n" + "".join(f"r{i} ::= r{i + 1} r{i + 1} | 'a'\n".replace("'", '"') for i in range(7000))
    body, process = (
        json.dumps({"messages": HI, "guided_grammar": hard + 'r7000 ::= "b"'}),
        psutil.Process(tiny_server.process.pid),
    )
    with connect(tiny_server) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        (validator,) = wait_until(
            lambda: [child for child in process.children() if "ltserve.serving.generation.grammars" in child.cmdline()]
        )
        validator.suspend()  # simulates a grammar that never finishes compiling
        assert post(tiny_server, CHAT, messages=HI, guided_choice=["yes"])["choices"][0]["message"]["content"] == "yes"
        assert validator.is_running()
    wait_until(lambda: not validator.is_running(), 3)


def test_parallel_calls_stream_as_they_are_answered(tiny_server, oracle):
    again = {str(oracle.encode("\n")[0]): 100}  # favours another call over ending the turn
    request = {"model": tiny_server.model, "messages": HI, "tools": [TIME], "tool_choice": "required", "seed": 0}
    request |= {"logit_bias": again, "max_tokens": 90}
    whole = tiny_server.openai.chat.completions.create(**request).choices[0]
    assert (whole.message.content, whole.finish_reason) == (None, "length")
    pieces = [
        piece
        for chunk in tiny_server.openai.chat.completions.create(**request, stream=True)
        for piece in chunk.choices[0].delta.tool_calls or ()
    ]
    for index, call in enumerate(whole.message.tool_calls):
        first, *rest = [piece for piece in pieces if piece.index == index]
        assert (first.function.name, [piece.id for piece in rest]) == ("GetTime", [None] * len(rest))
        assert "".join(piece.function.arguments for piece in (first, *rest)) == call.function.arguments
    assert len({piece.id for piece in pieces if piece.id}) == len(whole.message.tool_calls) >= 2


def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(tiny_server):
    tools = [{"type": "function", "function": {"name": name}} for name in "abc"]

    def ask(choice):
        options = {"temperature": 0, "parallel_tool_calls": False, "return_token_ids": True}
        reply = post(tiny_server, CHAT, messages=HI, tools=tools, tool_choice=choice, **options)
        return reply["prompt_token_ids"], reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"]

    prompt, _ = ask("required")
    for tool in tools:
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
        assert ask(choice) == (prompt, tool["function"]["name"])


def test_a_tool_call_and_its_result_round_trip(tiny_server):
    client, request = tiny_server.openai.chat.completions, {"model": tiny_server.model, "tools": [TIME], "seed": 0}
    with client.stream(
        **request, messages=HI, tool_choice={"type": "function", "function": {"name": "GetTime"}}
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", GetTime)
    messages = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "noon"}]
    reply = client.create(**request, messages=messages, max_tokens=1, extra_body={"return_token_ids": True})
    prompt = post(tiny_server, "/detokenize", tokens=reply.prompt_token_ids)["prompt"]
    assert f'"arguments": {call.function.parsed_arguments.model_dump_json().replace(":", ": ")}' in prompt
    assert "<tool_response>\nnoon" in prompt
    assert "None" not in prompt
