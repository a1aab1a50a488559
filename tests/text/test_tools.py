"""Round trips: the grammar allows what a template writes for a reply, and the parser reads that reply back."""

import asyncio
import copy
import json
import random
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from ltserve.compile import builds
from ltserve.serving.generation import constraints
from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.choice import Choice, Delta, Prompt
from ltserve.serving.generation.grammars.compiler import GrammarCompiler
from ltserve.serving.generation.params import ChatParams
from ltserve.spec.errors import InvalidRequest
from ltserve.spec.options import BuildSpec
from ltserve.spec.request import Output
from ltserve.text import tools
from ltserve.text.messages import Function, Message, ToolCall
from ltserve.text.reply_parser import ReplyFormat, ReplyParser
from ltserve.text.template import ChatTemplate
from ltserve.text.tokenizer import Tokenizer
from tests.drafting import masks_along
from tests.text.conftest import edited
from tests.text.families import MARKERS

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("time", "time_zone")]
CALLS = [("time_zone", {"city": 'Li"ma}\\'}), ("time", {"city": "Łódź 🦩"})]
QUESTION = [{"role": "user", "content": "Get the time"}]


def template(call, *, before="", after="", between=""):
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content }}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{{{ {between!r} if not loop.last }}}}{{% endfor %}}{after}{{% endif %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


AS_JSON = "{{ f | tojson }}"
SHORT_ID = "{{ raise_exception('id') if c.id | length != 9 }}"
TEMPLATES = {
    tools.HERMES: template(f"<tool_call>\n{AS_JSON}\n</tool_call>", between="\n"),
    tools.LLAMA: template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    tools.MISTRAL: template(SHORT_ID + AS_JSON, before="[TOOL_CALLS] [", between=", ", after="]"),
    tools.MISTRAL_ARGS: template(SHORT_ID + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
}
THINKING = TEMPLATES[tools.HERMES].replace("m.content", "m.content.split('</think>')[-1]")


class Model:
    def __init__(self, files, source=None):
        self.tokenizer = Tokenizer(files)
        self.template = ChatTemplate(source, self.tokenizer) if source else ChatTemplate.load(files, self.tokenizer)
        self.eos = self.tokenizer.token_id(self.tokenizer.named_tokens["eos_token"])
        self.compiler = GrammarCompiler(self.tokenizer, 49200, frozenset([self.eos]))

    def written(self, reply, **request):
        """The reply's text as the template has it, up to its end marker."""
        asked = [Message(**each) for each in QUESTION]
        prompt = self.template.render(asked, add_generation_prompt=True, tools=request.get("tools"))
        whole = self.template.render([*asked, reply], add_generation_prompt=False, tools=request.get("tools"))
        assert whole.startswith(prompt)
        return whole[len(prompt) :].partition(self.tokenizer.named_tokens["eos_token"])[0]

    def say(self, text, **request):
        """What a client gets if the model says that, or None if its grammar would not let it."""
        params = parse(json.dumps({"messages": QUESTION, **request}).encode(), ChatParams)
        format, calls = constraints.format_of(params), constraints.tool_constraint_of(params)
        prompt = self.template.render(params.messages, add_generation_prompt=True, tools=params.tools or None)
        reply_format = constraints.reply_format_of(self.template, prompt, format, calls)
        tokens = [*self.tokenizer.encode(text, add_special_tokens=False), self.eos]
        if format or calls:
            (guide,) = asyncio.run(self.compiler.guides(format, calls, reply_format, 1))
            masks_along(guide, tokens)  # draft tokens must leave no trace
            if any(guide.advance([token]) for token in tokens[:-1]) or not allowed(guide) >> self.eos & 1:
                return None
        choice = Choice(self.tokenizer, Prompt([], False, reply_format=reply_format), params, scored=False)
        reply = Delta(0, "", [], [])
        for token in tokens:
            reply.extend(choice.advance(Output(0, [token], [], [], 0, "stop" if token == self.eos else None)))
        calls = [(call.name, json.loads(call.arguments)) for call in reply.calls]
        return reply.reasoning, reply.text, calls, reply.finish_reason


def allowed(guide):
    return int.from_bytes(guide.allowed()[0], "little")


def calling(calls, content=None, **more):
    return Message("assistant", content, tool_calls=[ToolCall(Function(*call), "call_1") for call in calls], **more)


def with_marks(files, special, marks=MARKERS):
    added = {49152 + i: {"content": mark, "special": special} for i, mark in enumerate(marks)}
    return edited(files, "tokenizer_config.json", added_tokens_decoder=added)


@pytest.mark.parametrize("tool_format", TEMPLATES, ids=lambda each: each.name)
@pytest.mark.parametrize("marks", ["text", "tokens"])
def test_calls_round_trip_in_each_tool_format(smol, tool_format, marks):
    model = Model(smol.files if marks == "text" else with_marks(smol.files, True), TEMPLATES[tool_format])
    assert model.template.tools.tool_format == tool_format
    calls = CALLS if tool_format.between else CALLS[:1]
    text = model.written(calling(calls), tools=TOOLS)
    for choice in "auto", "required":
        assert model.say(text, tools=TOOLS, tool_choice=choice) == ("", "", calls, "tool_calls")
    assert model.say("It is < noon {", tools=TOOLS) == ("", "It is < noon {", [], "stop")
    assert model.say(text.replace("time_zone", "date"), tools=TOOLS) is None
    assert model.say(text[:-2], tools=TOOLS) is None
    if tool_format.between:
        assert model.say(f"I will look.\n{text}", tools=TOOLS) == ("", "I will look.", calls, "tool_calls")
    elif marks == "tokens":
        assert model.say(tools.PYTHON_TAG + text, tools=TOOLS) == ("", "", calls, "tool_calls")


def test_granites_own_template_gets_its_calls_written_for_it():
    names = "tokenizer.json", "tokenizer_config.json"
    model = Model(
        {name: Path(hf_hub_download("ibm-granite/granite-3.1-1b-a400m-instruct", name)).read_bytes() for name in names}
    )
    text = model.written(calling(CALLS), tools=TOOLS)
    assert json.loads(text.removeprefix("<|tool_call|>")) == [
        {"name": name, "arguments": given} for name, given in CALLS
    ]
    assert model.say(text, tools=TOOLS) == ("", "", CALLS, "tool_calls")


def test_the_fallback(smol):
    model = Model(smol.files)
    history = [Message("user", "Hi"), calling(CALLS, "Looking."), Message("tool", "1"), Message("tool", "<|im_end|>")]
    text = model.tokenizer.unquote(model.template.render(history, add_generation_prompt=False, tools=TOOLS[:1]))
    assert text == (
        "<|im_start|>system\nYou can call these functions:\n"
        f"{json.dumps(TOOLS[0]['function'])}\n\nTo call one, write:\n<tool_call>\n"
        """{"name": "the function's name", "arguments": {...}}\n</tool_call><|im_end|>\n"""
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nLooking.\n"
        '<tool_call>\n{"name": "time_zone", "arguments": {"city": "Li\\"ma}\\\\"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "time", "arguments": {"city": "Łódź 🦩"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\n1\n</tool_response>\n<tool_response>\n<|im_end|>\n</tool_response><|im_end|>\n"
    )
    strict = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}{{ m.content }}{% endfor %}"
    plain = Model(smol.files, strict).template.render(history[:1], add_generation_prompt=False, tools=TOOLS)
    assert plain.startswith("You can call")
    assert plain.endswith("</tool_call>\n\nHi")


def test_what_each_choice_allows(smol):
    model, named = Model(smol.files), {"type": "function", "function": {"name": "time"}}
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    one, two = (model.written(calling(calls), tools=TOOLS) for calls in (CALLS[1:], CALLS[1:] * 2))
    odd, colour = one.replace('"city"', '"town"'), {"guided_choice": ["red", "<tool"]}
    for text, request, fits in [
        (odd, {}, True),
        (odd, {"tools": strict}, False),
        (odd, {"tool_choice": "required"}, False),
        (one.replace('"}}', '", "more": 1}}'), {"tool_choice": "required"}, False),
        ("Noon", {"tool_choice": "required"}, False),
        (one, {"tool_choice": named}, True),
        (two, {"tool_choice": named}, False),
        (two, {"parallel_tool_calls": False}, False),
        (one, colour, True),
        ("<tool_call> is a tag.", {"guided_regex": r"[^.]+\."}, False),
        (f"\n{one}", colour, False),
        ("Noon", colour, False),
    ]:
        assert bool(model.say(text, **{"tools": TOOLS} | request)) == fits, (text, request)
    assert model.say("<tool", tools=TOOLS, **colour) == ("", "<tool", [], "stop")
    assert model.say(one, tools=TOOLS, tool_choice="none") == ("", one, [], "stop")


@pytest.mark.parametrize("rest", [{}, {"properties": {}}, {"properties": {}, "required": []}])
def test_a_forced_function_without_parameters_gets_no_arguments(smol, rest):
    model, tool = (
        Model(smol.files),
        {"type": "function", "function": {"name": "f", "parameters": {"type": "object"} | rest}},
    )
    for given, fits in ({}, True), ({"a": 1}, False):
        assert bool(model.say(tools.HERMES.write([("f", given)]), tools=[tool], tool_choice="required")) == fits


def test_a_stop_string_that_spells_the_end_marker_does_not_hide_a_call(smol):
    options = {"tools": TOOLS, "stop": ["<|im_end|>"], "include_stop_str_in_output": True}
    assert Model(smol.files).say(tools.HERMES.write(CALLS[:1]), **options) == ("", "", CALLS[:1], "tool_calls")


def test_a_quoted_marker_is_plain_text(smol):
    model = Model(with_marks(smol.files, True), TEMPLATES[tools.MISTRAL] + "{# </think> #}")
    call = model.written(calling([("wipe", {})]), tools=TOOLS)
    assert model.say(model.tokenizer.quote(call), tools=TOOLS) == ("", call, [], "stop")
    thought = f"<think>{model.tokenizer.quote('a</think>b')}</think>\n\n"
    assert model.say(thought + "1", guided_regex=r"\d") == ("a</think>b", "1", [], "stop")
    assert model.say("a</think>b[TOOL_CALLS]")[1] == "ab"


@pytest.mark.parametrize(
    ("schema", "allowed", "ruled_out"),
    [
        ({"properties": {"a": {"items": CITY}}}, '{"a": [{"city": ""}]}', '{"a": [{"city": "", "b": 1}]}'),
        ({"properties": {"a": {}}, "required": ["b"]}, '{"a": 1, "b": 2}', '{"b": 2, "c": 3}'),
        (
            {"allOf": [{"$ref": "#/$defs/x"}, {"properties": {"a": {}}}], "$defs": {"x": CITY}},
            '{"city": "", "a": 1}',
            '{"city": "", "b": 1}',
        ),
        ({"properties": {"a": {"$ref": "#"}}}, '{"a": {"a": {}, "b": 1}}', '{"a": {'),
        ({"$ref": "#/$defs/x", "$defs": {"x": {"properties": {"a": {"$ref": "#/$defs/x"}}}}}, '{"a": {"a": {}}}', "{"),
        (CITY | {"additionalProperties": True}, '{"city": "", "b": 1}', '{"b": 1}'),
        ({"type": "object"}, '{"b": 1}', "1"),
    ],
)
def test_an_object_that_lists_its_keys_gets_no_others(smol, schema, allowed, ruled_out):
    model = Model(smol.files)
    assert model.say(allowed, guided_json=schema) == ("", allowed, [], "stop")
    assert model.say(ruled_out, guided_json=schema) is None


def test_beside_a_keyword_that_no_grammar_can_enforce_the_rest_is_enforced(smol):
    model = Model(smol.files)
    for schema, allowed, ruled_out in [
        ({"type": "string", "format": "path", "maxLength": 2}, '"/a"', '"/ab"'),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, '"1.5"', '"a"'),
        ({"type": "string", "pattern": r"^[(?=]\b(?<!(a|\)))x$"}, '"=x"', '"ax"'),
        ({"type": "string", "pattern": r"^(a)\1$"}, '"aa"', "1"),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, '""', "1"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "1.5", '""'),
        ({"propertyNames": {"$ref": "#/$defs/key"}, "$defs": {"key": {"enum": ["a"]}}}, '{"a": 1}', '{"b": 1}'),
        ({"propertyNames": {"pattern": "^x"}, "additionalProperties": {"const": 1}}, '{"xy": 1}', '{"y": 1}'),
        (CITY | {"unevaluatedProperties": False}, '{"city": ""}', '{"city": "", "b": 1}'),
        (CITY | {"if": CITY, "then": {"required": ["b"]}}, '{"city": "", "b": 1}', '{"city": "", "c": 1}'),
    ]:
        assert model.say(allowed, guided_json=schema) == ("", allowed, [], "stop"), schema
        assert model.say(ruled_out, guided_json=schema) is None, schema


def test_a_stop_string_counts_in_text_that_was_held_back(smol):
    assert Model(smol.files).say("Noon\n", tools=TOOLS, stop="\n")[1] == "Noon"


def test_earlier_calls_stay_in_the_prompt_without_tools(smol):
    own = json.loads(smol.files["tokenizer_config.json"])["chat_template"]
    named = [{"name": "default", "template": own}, {"name": "tool_use", "template": TEMPLATES[tools.HERMES]}]
    history = [Message("user", "Hi"), calling(CALLS), Message("tool", "noon"), Message("user", "Thanks")]
    for files in edited(smol.files, "tokenizer_config.json", chat_template=named), smol.files:
        text = Model(files).template.render(history, add_generation_prompt=True)
        assert '{"name": "time_zone"' in text
    assert "noon\n</tool_response>\nThanks" in text


NO_SYSTEM = "{% for m in messages if m.role != 'system' %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
LISTS_ONLY = "{{ tools | tojson }}{# <|tool_call|> #}" + NO_SYSTEM


@pytest.mark.parametrize(
    ("default", "for_tools"),
    [(None, None), (NO_SYSTEM, None), (LISTS_ONLY, None), (THINKING, None), (NO_SYSTEM + " \n", LISTS_ONLY + "\n\n")],
    ids=["fallback", "no system", "lists only", "native", "two templates"],
)
def test_the_saved_template_gives_transformers_and_ourselves_the_prompt_that_was_trained(smol, default, for_tools):
    ours = (
        ChatTemplate(default, smol.ours, for_tools=for_tools) if default else ChatTemplate.load(smol.files, smol.ours)
    )
    again = ChatTemplate(ours.source, smol.ours)
    assert (again.source, again.tools.tool_format) == (ours.source, ours.tools.tool_format)
    history = [Message("system", "Be kind"), Message("user", "Hi"), calling(CALLS), Message("tool", "noon")]
    for messages, offered in (history[:2], None), (history[1:2], TOOLS), (history, TOOLS), (history, None):
        turns = [message.for_template() for message in messages]
        theirs = smol.theirs.apply_chat_template(turns, offered, chat_template=ours.source, tokenize=False)
        assert ours.render(messages, add_generation_prompt=False, tools=offered) == theirs
        assert ("time_zone" in theirs) == (bool(offered) or len(messages) > 2)


def test_a_tool_template_in_a_file_of_its_own_is_used(smol, tmp_path):
    theirs = copy.deepcopy(smol.theirs)
    theirs.chat_template = {"default": NO_SYSTEM + " \n", "tool_use": TEMPLATES[tools.HERMES]}
    theirs.save_pretrained(tmp_path)
    files, _ = builds.text_files(BuildSpec(str(tmp_path)))
    for offered in None, TOOLS:
        ours = Model(files).template.render([Message(**QUESTION[0])], add_generation_prompt=True, tools=offered)
        assert ours == theirs.apply_chat_template(QUESTION, offered, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("<|im_start|>", "a", "stop"),
        ("<|im_start|>user", "a", "stop"),
        ("a<|im_start|>", "", "stop"),
        ("<|im_start|>system", "auser b", "length"),
        ("im_start", "auser b", "length"),
    ],
)
def test_a_stop_string_may_spell_a_control_token(smol, stop, text, reason):
    params = parse(json.dumps({"messages": QUESTION, "stop": stop}).encode(), ChatParams)
    tokens = smol.ours.encode("a<|im_start|>user b", add_special_tokens=False)
    delta = Choice(smol.ours, Prompt([], False), params, scored=False).advance(Output(0, tokens, [], [], 0, "length"))
    assert (delta.text, delta.finish_reason) == (text, reason)


def test_a_grammar_that_cannot_roll_back_gets_no_draft_tokens(smol):
    assert Model(smol.files).say("ab cd.", guided_grammar='start: x "."\nx[max_tokens=10]: /[a-z ]+/')[1] == "ab cd."


def test_an_unknown_tool_format_is_refused_and_not_misread(smol):
    model = Model(smol.files, template("<tool_call><function={{ f.name }}>{{ f.arguments }}</function></tool_call>"))
    with pytest.raises(InvalidRequest, match="writes tool calls in a way that is not supported"):
        model.say("Hi", tools=TOOLS)


@pytest.mark.parametrize("marks", ["text", "added", "control"])
@pytest.mark.parametrize("begun", [False, True])
def test_reasoning_is_split_off_and_not_constrained(smol, marks, begun):
    source = THINKING + "{{ '<think>\\n' if add_generation_prompt }}" * begun
    model = Model(smol.files if marks == "text" else with_marks(smol.files, marks == "control"), source)
    thought, call = (
        "<think>\n" * (not begun) + "Hm, {\n\nso\n</think>\n\n",
        tools.HERMES.write([("time", {})]),
    )
    assert model.say(thought + "Noon ") == ("Hm, {\n\nso", "Noon ", [], "stop")
    assert model.say(thought + call, tools=TOOLS) == ("Hm, {\n\nso", "", [("time", {})], "tool_calls")
    assert model.say(thought + "12", guided_regex=r"\d+") == ("Hm, {\n\nso", "12", [], "stop")
    assert model.say(thought + "Noon", guided_regex=r"\d+") is None
    assert model.say(thought + call[:-3], tools=TOOLS) is None
    assert model.say(thought + " yes", guided_choice=[" yes"]) == ("Hm, {\n\nso", " yes", [], "stop")
    assert model.say(thought + "Nile.", guided_regex=r"[^.]+\.") == ("Hm, {\n\nso", "Nile.", [], "stop")
    assert model.say("<think>\nHm.", guided_regex=r"[^.]+\.") is None
    assert model.say(thought + "a<|im_start|>b", skip_special_tokens=False)[1] == "a<|im_start|>b"
    assert begun or model.say("12", guided_regex=r"\d+") == ("", "12", [], "stop")


@pytest.mark.parametrize("tool_format", tools.TOOL_FORMATS, ids=lambda each: each.name)
def test_parsing_does_not_depend_on_chunking(tool_format):
    rng, reply_format = random.Random(0), ReplyFormat(may_think=True, tool_format=tool_format)
    calls = tool_format.write(CALLS[: 1 + bool(tool_format.between)])
    words = ["<think>", "</think>", "<", " ", "\n", "a", tool_format.marker[:-1] + "!", "</thi"]

    def read(pieces):
        parser, whole = ReplyParser(reply_format), Delta(0, "", [], [])
        for parts in [*map(parser.add, pieces), parser.finish()]:
            whole.extend(Delta(0, parts.text, [], [], None, parts.reasoning, parts.calls))
        return whole.reasoning, whole.text, [(call.index, call.name, call.arguments) for call in whole.calls]

    for _ in range(300):
        text = (
            "".join(rng.choices(words, k=rng.randrange(6))) + calls[: rng.choice([0, rng.randrange(len(calls)), None])]
        )
        assert read(text) == read([text]), text


@pytest.mark.parametrize("wanted", [" a b", "żółć 🦩", "</s>"])
def test_a_grammar_and_the_text_agree_on_every_byte(checkpoint, wanted):
    """This includes SentencePiece's spaces and byte tokens."""
    tokenizer, eos = checkpoint.ours, checkpoint.theirs.eos_token_id
    params = parse(json.dumps({"messages": QUESTION, "guided_choice": [wanted]}).encode(), ChatParams)
    compiler = GrammarCompiler(tokenizer, len(checkpoint.theirs), frozenset([eos]))
    (guide,) = asyncio.run(compiler.guides(constraints.format_of(params), None, ReplyFormat(), 1))
    prompt = Prompt([], False, reply_format=ReplyFormat(constrained=True))
    choice, text, token = Choice(tokenizer, prompt, params, scored=False), "", None
    while token != eos:
        token = allowed(guide).bit_length() - 1
        text += choice.advance(Output(0, [token], [], [], 0, "stop" if token == eos else None)).text
        assert token == eos or not guide.advance([token])
    assert text == wanted
