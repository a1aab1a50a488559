"""Fuzzes requests on their way to a prompt, and tool calls on their way back."""

import contextlib
import json

import pytest

from ltserve.serving.generation import chats, constraints
from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.params import ChatParams
from ltserve.serving.messages.params import MessageParams
from ltserve.serving.responses.params import ResponseParams
from ltserve.serving.responses.tools import Toolset
from ltserve.spec.errors import InvalidRequest
from tests.fuzz.mutations import cases, value_changed
from tests.text.test_families import ARGUMENTS, ASKED, CALLS, FORMATS, NOTE, TOOLS, calling, family

ONE_FOR_EACH_FORMAT = list({tool_format: name for name, tool_format in FORMATS.items()}.values())
SCHEMA = {"type": "object", "properties": NOTE}
CHAT = {
    "messages": [*ASKED, calling(CALLS[:1]), {"role": "tool", "content": "ok", "tool_call_id": "call00000"}],
    "tools": TOOLS,
    "tool_choice": {"type": "function", "function": {"name": "save_note"}},
    "reasoning_effort": "low",
}
MESSAGE = {
    "max_tokens": 9,
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "user", "content": "Note it"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "save", "input": ARGUMENTS}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "ok"}]},
    ],
    "tools": [{"name": "save", "input_schema": SCHEMA, "strict": True}],
    "thinking": {"type": "enabled", "budget_tokens": 5},
}
RESPONSE = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Note it"}]},
        {"type": "function_call", "call_id": "a", "name": "save", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "call_id": "a", "output": "ok"},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "save", "parameters": SCHEMA}]}
    ],
    "text": {"format": {"type": "json_schema", "name": "note", "schema": SCHEMA}},
}


def as_chat(kind, body):
    params = parse(body, kind)
    if kind is ResponseParams:
        return params.as_chat(params.items, Toolset(params.tools))
    return params.as_chat() if kind is MessageParams else params


@pytest.mark.parametrize(("kind", "body"), [(ChatParams, CHAT), (MessageParams, MESSAGE), (ResponseParams, RESPONSE)])
def test_a_request_gives_a_prompt_or_gets_a_400(kind, body):
    accepted = 0
    for rng in cases(150):
        template = family(rng.choice(["qwen3_5_think", "gemma4", "gptoss", "lfm2", "mistral_medium_3_5"])).template
        with contextlib.suppress(InvalidRequest):
            params = as_chat(kind, json.dumps(value_changed(rng, body)).encode())
            format, calls = constraints.format_of(params), constraints.tool_constraint_of(params)
            prompt = chats.render(template, params.messages, params, params.prompt_tools)
            constraints.reply_format_of(template, prompt, format, calls)
            accepted += 1
    assert accepted


@pytest.mark.parametrize("name", ONE_FOR_EACH_FORMAT)
def test_a_changed_call_that_the_grammar_allows_is_read_as_valid_json(name):
    model, accepted = family(name), 0
    ((_, tokens),) = model.labels([*ASKED, calling(CALLS[:1])], tools=TOOLS)
    pieces = [*map(model.encode, [*"\"'\\<>{}[](),:= \n0-.eé", "null", "None", "\\u", "\\x"]), []]
    for rng in cases(15):
        changed = tokens[:-1]
        at = rng.randrange(len(changed))
        changed[at : at + rng.randint(0, 2)] = rng.choice([*pieces, [rng.choice(changed)]])
        # `say` decodes each call's arguments, and so fails if they are not JSON.
        if said := model.say([*changed, tokens[-1]], tools=TOOLS, tool_choice=rng.choice(["auto", "required"])):
            assert all(called in ("save_note", "save") and isinstance(given, dict) for called, given in said[2])
            accepted += len(said[2])
    assert accepted
