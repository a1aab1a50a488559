"""Each family's real template: what it renders, what we train on it, and that a model can generate just that."""

import asyncio
import json
import random
import re
from datetime import datetime
from functools import cache
from pathlib import Path

import jsonschema
import msgspec
import pydantic
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from ltserve.serving.generation import chats, constraints
from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.choice import Choice, Delta, Prompt
from ltserve.serving.generation.grammars.compiler import GrammarCompiler
from ltserve.serving.generation.params import ChatParams
from ltserve.serving.generation.thinking_budget import BudgetGuide, ThinkingBudget
from ltserve.spec.errors import InvalidRequest, LtserveError
from ltserve.spec.request import Output
from ltserve.text import fallback, tools
from ltserve.text.argument_grammars import arguments_rule
from ltserve.text.examples import Chat
from ltserve.text.model import TemplateChoice, TextModel
from ltserve.text.reply_parser import ReplyFormat, ReplyParser
from ltserve.text.rules import Rules
from ltserve.text.signatures import MAX_BRANCHES, Signature
from ltserve.text.template import ChatTemplate
from tests.drafting import masks_along
from tests.text.families import family_files, real_template

VOCAB_SIZE = 512
FORMATS = {
    "deepseek_r1_distill": tools.DEEPSEEK_V3,
    "deepseekv3_v4": tools.DEEPSEEK_V3,
    "deepseekv3_v6": tools.DEEPSEEK_V3_1,
    "gemma3": tools.HERMES,
    "gemma4": tools.GEMMA,
    "gemma4_v10": tools.GEMMA,
    "glm4moe": tools.GLM_4_5,
    "glm4_7": tools.GLM_4_7,
    "gptoss": tools.HARMONY_CALL,
    "granite_3_3": tools.GRANITE,
    "lfm2": tools.LFM,
    "lfm2_2_5": tools.LFM,
    "lfm2_2_5_v3": tools.LFM,
    "llama3_1": tools.LLAMA,
    "mistral_7b_v0_3": tools.MISTRAL,
    "mistral_medium_3_5": tools.MISTRAL_ARGS,
    "nemotron_3_nano": tools.QWEN_XML,
    "olmo3_instruct": tools.OLMO,
    "olmo3_think": tools.OLMO,
    "phi4_mini": tools.PHI,
    "phi4_mini_reasoning": tools.PHI,
    "qwen2_5_base": tools.HERMES,
    "qwen3": tools.HERMES,
    "qwen3_5_think": tools.QWEN_XML,
    "qwen3_coder_v2": tools.QWEN_XML,
    "smollm3": tools.HERMES,
}
ONE_FOR_EACH_SYNTAX = "qwen3_5_think", "glm4_7", "gemma4", "lfm2_2_5_v3"

STRING, NULL = {"type": "string"}, {"type": "null"}
PLACE = {"type": "object", "properties": {"city": {"type": "string"}, "rooms": {"type": "array", "items": {}}}}
NOTE = {  # in alphabetical order, which Gemma's template imposes
    "code": {"type": "string", "description": "Digits."},
    "count": {"type": "integer", "description": "How many."},
    "done": {"type": "boolean", "description": "Whether it is."},
    "owner": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Whose."},
    "place": PLACE | {"description": "Where."},
    "text": {"type": "string", "description": "What."},
}
ARGUMENTS = {
    "code": "007",
    "count": -12,
    "done": True,
    "owner": None,
    "place": {"city": "Łódź", "rooms": [1.5, False, "a, b: {c}", {"k": []}]},
    "text": "if a < b:\n\tprint('🦩', \"\\n\")\n\n  end",
}


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def calling(calls, **more):
    written = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": name, "arguments": given}}
        for i, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": written, **more}


TOOLS = [tool("save_note", NOTE, required=["text"]), tool("save", {})]
CALLS = [("save_note", ARGUMENTS), ("save", {})]
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Note it"}]
THOUGHT = "Hm, {so}\n\nżółć"


class Family:
    def __init__(self, name, control, source):
        self.source = source or real_template(name)
        self.text = TextModel(family_files(name, self.source, control=control), VOCAB_SIZE, TemplateChoice())
        self.tokenizer, self.template, self.eos_ids = (
            self.text.tokenizer,
            self.text.template(),
            self.text.defaults.eos_ids,
        )
        self.compiler = GrammarCompiler(self.tokenizer, VOCAB_SIZE, self.eos_ids)

    def params(self, **request):
        return parse(json.dumps({"messages": ASKED} | request).encode(), ChatParams)

    def prompt(self, **request):
        params = self.params(**request)
        return chats.render(self.template, params.messages, params, params.tools)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens):
        return b"".join(map(self.tokenizer.token_bytes, tokens)).decode()

    def labels(self, messages, **line):
        """The prompt and the labels of each answer."""
        chat = msgspec.convert({"messages": messages, **line}, Chat)
        sequences = self.text.labeller(datetime.now(), 4096).label(chat)
        return [
            (list(each.tokens[: answer.start]), list(each.tokens[answer.start : answer.stop]))
            for each in sequences
            for answer in each.answers
        ]

    def start(self, **request):
        params = self.params(**request)
        format, calls = constraints.format_of(params), constraints.tool_constraint_of(params)
        prefill = params.messages[-1].content if params.continue_final_message else ""
        reply_format = constraints.reply_format_of(self.template, self.prompt(**request), format, calls, prefill)
        guide = asyncio.run(self.compiler.guides(format, calls, reply_format, 1))[0] if format or calls else None
        if (tokens := chats.thinking_budget(self.template, params)) is not None:
            guide = BudgetGuide(ThinkingBudget(tokens, self.tokenizer, VOCAB_SIZE, reply_format), guide)
        return guide, Choice(self.tokenizer, Prompt([], False, reply_format=reply_format), params, scored=False)

    def read(self, choice, tokens):
        reply = Delta(0, "", [], [])
        for token in tokens:
            reply.extend(choice.advance(Output(0, [token], [], [], 0, "stop" if token in self.eos_ids else None)))
        return reply.reasoning, reply.text, [(call.name, json.loads(call.arguments)) for call in reply.calls]

    def say(self, said, **request):
        """What a client gets if the model says that, or None if a mask would not let it."""
        tokens = [*self.encode(said), min(self.eos_ids)] if isinstance(said, str) else said
        guide, choice = self.start(**request)
        if guide and (any(guide.advance([token]) for token in tokens[:-1]) or tokens[-1] not in allowed(guide)):
            return None
        return self.read(choice, tokens)

    def babble(self, seed, **request):
        """The reply of a random model that likes punctuation and control tokens, and so comes to an end."""
        rng, tokens = random.Random(seed), []
        guide, choice = self.start(**request)
        closers = {token for text in "\"']})," for token in self.encode(text)} | self.tokenizer.control_ids
        tag = self.encode("\n</parameter>\n")
        while not tokens or tokens[-1] not in self.eos_ids:
            options = allowed(guide)
            step = [rng.choice(sorted(closers.intersection(options)) * 60 + options)]
            if rng.random() < 0.2 and len(masks_along(guide, tag)) > len(tag):
                step = tag
            tokens += step
            assert step[0] in self.eos_ids or not guide.advance(step)
            assert len(tokens) < 3000
        return self.read(choice, tokens)


_cached_family = cache(Family)


def family(name, control=True, source=None):
    return _cached_family(name, control, source)


def allowed(guide):
    mask = int.from_bytes(guide.allowed()[0], "little")
    return [token for token in range(VOCAB_SIZE) if mask >> token & 1]


def check_round_trip(model, tool_format):
    """Each answer of a tool loop is trained after its serving prompt, and can be generated and read back."""
    assert model.template.tools.tool_format == tool_format
    calls, thought = CALLS if tool_format.between else CALLS[:1], THOUGHT * bool(model.template.reasoning)
    results = [{"role": "tool", "content": "ok", "tool_call_id": f"call0000{i}"} for i in range(len(calls))]
    messages = [*ASKED, calling(calls, reasoning_content=thought), *results, {"role": "assistant", "content": "Done."}]
    request = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
    (prompt, first), (later_prompt, second) = model.labels(messages, **request)
    assert prompt == model.encode(model.prompt(**request))
    assert "save_note" in model.decode(prompt)
    for choice in "auto", "required":
        assert model.say(first, tool_choice=choice, **request) == (thought, "", calls), model.decode(first)
    request["messages"] = messages[:-1]
    assert later_prompt == model.encode(model.prompt(**request))
    assert "Łódź" in model.decode(later_prompt)
    reasoning, text, made = model.say(second, **request)
    assert (reasoning, text.strip(), made) == ("", "Done.", [])
    for labels in first, second:
        assert [token for token in labels if token in model.eos_ids] == labels[-1:]


@pytest.mark.parametrize("name", FORMATS)
def test_what_is_trained_can_be_generated_and_parsed(name):
    check_round_trip(family(name), FORMATS[name])


@pytest.mark.parametrize("name", [*ONE_FOR_EACH_SYNTAX, "glm4moe", "nemotron_3_nano", "olmo3_instruct"])
def test_markers_may_be_plain_text(name):
    check_round_trip(family(name, control=False), FORMATS[name])


def stand_in(call, before="", after="", between=""):
    """Like Hermes' template, it writes a result differently when that is the last message."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% if m.tool_calls %}"
        f"{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{{{ {between!r} if not loop.last }}}}"
        f"{{% endfor %}}{after}{{% endif %}}"
        "{{ '\n' if m.role == 'tool' and not loop.last }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


@pytest.mark.parametrize(
    ("tool_format", "source"),
    [
        (
            tools.MISTRAL_CALL_ID,
            stand_in("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments|tojson }}"),
        ),
        (tools.NEMOTRON, stand_in("{{ f | tojson }}", "<TOOLCALL>[", "]</TOOLCALL>", ", ")),
        (
            tools.KIMI,
            stand_in(
                "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>",
                "<|tool_calls_section_begin|>",
                "<|tool_calls_section_end|>",
            ),
        ),
    ],
    ids=["call ids", "nemotron 2", "kimi"],
)
def test_formats_whose_templates_the_wheel_lacks(tool_format, source):
    check_round_trip(family("stand-in", source=source), tool_format)


@pytest.mark.parametrize("name", FORMATS)
def test_we_render_as_transformers_does_and_so_does_the_stored_template(name):
    model = family(name)
    support, stored = model.template.tools, model.template.source
    loop = [*ASKED, calling(CALLS[:1]), {"role": "tool", "content": "ok", "tool_call_id": "call00000"}]
    own = model.source if support.lists_tools and support.writes_calls else stored
    for messages, offered, source in (ASKED, None, model.source), (loop, TOOLS, own):
        (theirs,), _ = render_jinja_template(
            [messages], offered, chat_template=source, add_generation_prompt=True, **model.tokenizer.named_tokens
        )
        assert model.prompt(messages=messages, tools=offered) == theirs
    again = ChatTemplate(stored, model.tokenizer)
    assert (again.source, again.tools.tool_format) == (stored, support.tool_format)


# Mistral 7B's template writes the system message only if a user's message is the last.
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "mistral_7b_v0_3"])
def test_every_instruction_and_a_call_that_was_cut_off_reach_the_prompt(name):
    def says(role, text):
        return {"role": role, "content": text}

    messages = [says("system", "ONE"), says("developer", "TWO"), says("user", "Hi"), says("assistant", "Hello")]
    messages += [says("developer", "THREE"), says("user", "Go"), calling([("save", '{"text":'), ("wipe", "{}")])]
    messages += [says("tool", text) | {"tool_call_id": f"call0000{i}"} for i, text in enumerate(["FOUR", "FIVE"])]
    offered = [{"type": "function", "function": {"name": "save", "return": {"type": "string"}}}]
    prompt = family(name).prompt(messages=messages, tools=offered)
    assert [word for word in ("ONE", "TWO", "THREE", "wipe", "FOUR", "FIVE") if word not in prompt] == []
    with pytest.raises(LtserveError, match="must be a JSON object"):
        family(name).labels(messages[5:])


HARD = {
    "a": {"enum": ["red", "1", 2, None]},
    "b": {"type": "string", "minLength": 2, "maxLength": 4},
    "c": {"type": "string", "format": "date"},
    "d": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
    "e": {"anyOf": [{"type": "string", "maxLength": 1}, {"type": "integer", "minimum": 5, "maximum": 7}]},
    "f": {"type": ["boolean", "null"]},
    "g": {"$ref": "#/properties/b"},
}
POINT = {"type": "object", "properties": {"x": {"const": "it's"}}, "required": ["x"]}


@pytest.mark.parametrize("name", [*ONE_FOR_EACH_SYNTAX, "gptoss", "llama3_1", "deepseekv3_v6"])
def test_a_forced_call_is_valid(name):
    offered = tool("plot", HARD, required=list("abde"), **{"$defs": {"point": POINT}})
    for seed in range(12):
        request = {"tools": [offered], "tool_choice": "required", "parallel_tool_calls": False}
        _, text, ((called, given),) = family(name).babble(seed, thinking_token_budget=2, **request)
        assert (text, called) == ("", "plot")
        jsonschema.validate(given, offered["function"]["parameters"], format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", ONE_FOR_EACH_SYNTAX)
def test_whatever_the_grammar_allows_without_a_schema_becomes_json(name):
    request = {"tools": [tool("any", {}, additionalProperties=True)], "parallel_tool_calls": False}
    replies = [family(name).babble(i, tool_choice="required", thinking_token_budget=0, **request) for i in range(12)]
    assert any(given for _, _, ((_, given),) in replies)


def test_a_strict_function_is_trained_as_its_grammar_has_it():
    model, offered, calls = family("glm4_7"), tool("plot", HARD), [("plot", {"b": "12", "c": "2025-01-31"})]
    offered["function"]["strict"] = True
    offered["function"]["parameters"]["$defs"] = {"point": POINT}
    ((_, labels),) = model.labels([*ASKED, calling(calls)], tools=[offered])
    assert model.say(labels, tools=[offered]) == ("", "", calls)


def test_a_name_that_separate_parameters_cannot_spell_is_refused():
    with pytest.raises(InvalidRequest, match="writes a call's arguments one by one"):
        family("glm4_7").start(tools=[tool("plot", {"a<b": {}})], tool_choice="required")


class Job(pydantic.BaseModel):
    blob: bytes
    id: pydantic.UUID4
    next: "Job | None" = None
    path: Path
    tags: set[int]


JOB = {"blob": "12", "id": "7", "path": "/a b", "tags": [1, 2]}
EITHER = [
    {"properties": {"kind": {"const": kind}, kind: {"type": "integer"}}, "required": ["kind", kind]} for kind in "xy"
]


@pytest.mark.parametrize("name", [*ONE_FOR_EACH_SYNTAX, "qwen3"])
@pytest.mark.parametrize(
    ("parameters", "good", "bad"),
    [
        (Job.model_json_schema(), dict(sorted((JOB | {"next": JOB}).items())), JOB | {"tags": ["a"]}),
        ({"oneOf": EITHER, "minProperties": 2}, {"kind": "y", "y": 1}, {"kind": "z", "y": 1}),
        ({"allOf": [{"$ref": "#/$defs/p"}], "$defs": {"p": POINT}, "not": {"required": ["y"]}}, {"x": "it's"}, {}),
        ({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}}, {"a": 3}, {"a": "b"}),
    ],
    ids=["pydantic", "union", "intersection", "record"],
)
def test_schemas_that_libraries_write_can_be_forced_in_each_syntax(name, parameters, good, bad):
    model, function = family(name), {"name": "run", "description": "Runs.", "parameters": parameters}
    offered = [{"type": "function", "function": function}]
    for given, expected in (good, ("", "", [("run", good)])), (bad, None):
        ((_, labels),) = model.labels([*ASKED, calling([("run", given)])], tools=offered)
        assert model.say(labels, tools=offered, tool_choice="required") == expected


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, " two\n", " two\n"),
        ({"type": "string"}, "", ""),
        ({"type": "number"}, "12", 12),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"oneOf": [STRING, NULL]}, "1.10", "1.10"),
        ({"anyOf": [STRING, NULL], "maxLength": 9}, "1.10", "1.10"),
        ({"anyOf": [STRING, NULL], "maxLength": 9}, "None", None),
        ({"anyOf": [STRING, NULL], "nullable": True}, "1.10", "1.10"),
        ({"allOf": [STRING, {"minLength": 1}]}, "1.10", "1.10"),
        ({"$ref": "#/$defs/text", "minLength": 1}, "1.10", "1.10"),
        ({"anyOf": [{"$ref": "#/$defs/key"}, STRING]}, "1.10", "1.10"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"enum": ["None", "Low"]}, NULL]}, "None", "None"),
        ({"anyOf": [{"enum": ["None", "Low"]}, NULL]}, "null", None),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"a"', '"a"'),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    said = tools.QWEN_XML.write([("f", {"key": text})])
    definitions = {"$defs": {"text": STRING, "key": schema}}
    for offered in tool("f", {"key": schema}), tool("f", {}, allOf=[{"properties": {"key": schema}}]):
        offered["function"]["parameters"] |= definitions
        assert family("qwen3_coder_v2").say(said, tools=[offered]) == ("", "", [("f", {"key": value})])


@pytest.mark.parametrize("value", ["", "a"])
def test_a_parameter_may_end_without_its_newline(value):
    said = tools.QWEN_XML.write([("save", {"key": value})]).replace("\n</parameter>", "</parameter>")
    assert family("qwen3_coder_v2").say(said, tools=TOOLS) == ("", "", [("save", {"key": value})])


def test_definitions_that_each_parameter_repeats_are_limited():
    properties = {f"p{i}": {"type": "array", "items": {"$ref": "#/$defs/x"}, "maxItems": i} for i in range(2000)}
    offered = tool("f", properties, **{"$defs": {"x": {"const": "a" * 100_000}}})
    with pytest.raises(InvalidRequest, match="its grammar has over 1048576 characters"):
        family("glm4_7").start(tools=[offered], tool_choice="required")


@pytest.mark.parametrize("name", ["deepseekv3_v4", "lfm2", "olmo3_think", "phi4_mini"])
def test_an_adapter_that_was_tuned_with_the_hermes_fallback_keeps_it(name):
    prelude = fallback.only_if(fallback.USES_TOOLS, fallback.tools_as_text(tools.HERMES, has_system=True))
    stored = ChatTemplate(source := prelude + real_template(name), family(name).tokenizer)
    assert (stored.source, stored.tools.tool_format) == (source, tools.HERMES)


CITY = {"city": "Lima"}
WRAPPED = {"type": "function", "function": {"name": "go", "parameters": CITY}}


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("llama3_1", '{"name":"go","parameters":{"city":"Lima"}}'),
        ("llama3_1", json.dumps(WRAPPED["function"], indent=4)),
        ("llama3_1", json.dumps(WRAPPED)),
        ("llama3_1", "<|python_tag|>" + json.dumps(WRAPPED, indent=2)),
        ("llama3_1", '{"type": "function", "name": "go", "arguments": {"city": "Lima"}}'),
        ("gptoss", '<|channel|>commentary to=functions.go <|constrain|>json<|message|>{"city":"Lima"}'),
        ("gptoss", ' to=functions.go<|channel|>commentary <|constrain|>json<|message|>{"city":"Lima"}'),
        ("lfm2", "<|tool_call_start|>[go(city='Lima')]<|tool_call_end|>"),
        ("mistral_7b_v0_3", '[TOOL_CALLS][{"name": "go", "arguments": {"city": "Lima"}}]'),
    ],
)
def test_what_models_write_besides_their_templates_form(name, said):
    for choice in "auto", "required":
        request = {"tools": [tool("go", {"city": {"type": "string"}})], "tool_choice": choice}
        assert family(name).say(said, **request) == ("", "", [("go", CITY)])
        assert family(name).say(said.replace("go", "stay"), **request) is None


def test_white_space_in_an_indented_call_is_bounded():
    said = '{"name": "save", "parameters": {' + " " * 100 + "}}"
    assert family("llama3_1").say(said, tools=TOOLS) is None


def test_pythons_escapes_are_read():
    said = r"""<|tool_call_start|>[save(a='\x41\u00e9\d\'"', b={'c': [True, None]})]<|tool_call_end|>"""
    assert family("lfm2").say(said, tools=TOOLS)[2] == [("save", {"a": "Aé\\d'\"", "b": {"c": [True, None]}})]


def test_granites_response_tags_are_not_content():
    assert family("granite_3_3").say("<think>Hm</think><response>A <b></response>") == ("Hm", "A <b>", [])


@pytest.mark.parametrize(
    ("name", "answer", "labels"),
    [
        ("glm4_7", {"content": "Hi"}, "</think>Hi<|user|>"),
        ("glm4_7", calling(CALLS[1:]), "</think><tool_call>save</tool_call><|observation|>"),
        ("lfm2_2_5_v3", calling(CALLS[1:]), "</think><|tool_call_start|>[save()]<|tool_call_end|><|im_end|>"),
        ("qwen2_5_base", {"content": "Hi"}, "Hi<|endoftext|>"),
        ("mistral_7b_v0_3", {"content": "Hi"}, " Hi</s>"),
        ("olmo3_think", {"content": "<think>Hm</think>Hi"}, "Hm\n</think>\n\nHi<|endoftext|>"),
        ("smollm3", {"content": "Hi", "reasoning": "Hm"}, "<think>\nHm\n</think>\n\nHi<|im_end|>"),
        (
            "gptoss",
            {"content": "Hi", "reasoning_content": "Hm"},
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Hi<|return|>",
        ),
    ],
)
def test_the_labels_of_an_answer(name, answer, labels):
    ((_, tokens),) = family(name).labels([*ASKED, {"role": "assistant"} | answer], tools=TOOLS)
    assert family(name).decode(tokens) == labels


@pytest.mark.parametrize(
    ("name", "answer", "message"),
    [
        ("gptoss", calling(CALLS), "one call in a turn"),
        ("llama3_1", calling(CALLS[1:], content="Wait."), "cannot express .* text beside a call"),
        ("qwen3_coder_v2", calling([("save_note", {"text": "a\n</parameter>\nb"})]), "'text' .* contains </parameter>"),
        ("qwen3_coder_v2", calling([("save_note", {"text": None})]), "'text' .* is null but would be served as"),
        ("qwen3_coder_v2", calling([("save", {"version": "1.10"})]), "'version' .* would be served as 1.1;"),
        ("qwen3_coder_v2", calling([("save", {"<|im_end|": "x"})]), "cannot spell the name of the argument '<"),
        ("lfm2", calling([("save", {"first name": "a"})]), "cannot spell the name of the argument 'first name'"),
        ("llama3_1", {"role": "assistant", "content": "Hi", "reasoning": "Hm"}, "leaves out an answer's `reasoning`"),
    ],
)
def test_an_answer_that_could_not_be_generated_is_refused(name, answer, message):
    with pytest.raises(LtserveError, match=message):
        family(name).labels([*ASKED, answer], tools=TOOLS)


PARTS_ONLY = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '[THINK]' ~ part.thinking ~ '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
    "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}{{ tools | tojson }}"
)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4", "lfm2_2_5", "glm4_7", "mistral_medium_3_5", "parts"])
def test_reasoning_that_is_sent_back_reaches_the_template(name):
    def prompt(**fields):
        result = {"role": "tool", "content": "ok", "tool_call_id": "call00000"}
        model = family(name, source=PARTS_ONLY) if name == "parts" else family(name)
        return model.prompt(messages=[*ASKED, calling(CALLS[1:], **fields), result], tools=TOOLS)

    assert "Add them." in prompt(reasoning="Add them.") == prompt(reasoning_content="Add them.", reasoning=None)
    assert prompt(reasoning=None, reasoning_content=None) == prompt()


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("gptoss", "high", {"reasoning_effort": "high"}),
        ("gptoss", "minimal", {"reasoning_effort": "low"}),
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("qwen3_8", "low", {"reasoning_effort": "low"}),
        ("gemma4", "low", {"enable_thinking": True}),
        ("deepseekv3_v6", "medium", {"thinking": True}),
        ("mistral_medium_3_5", "medium", {"reasoning_effort": "high"}),
        ("nemotron_3_super", "low", {"low_effort": True}),
        ("llama3_1", "none", {}),
    ],
)
def test_the_effort_reaches_the_templates_own_switch(name, effort, variables):
    assert family(name).prompt(reasoning_effort=effort) == family(name).prompt(chat_template_kwargs=variables)


@pytest.mark.parametrize("control", [True, False])
@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe", "gemma4"])
@pytest.mark.parametrize("constraint", [{}, {"guided_choice": ["yes"]}])
def test_a_budget_ends_the_reasoning_whatever_is_drafted(name, control, constraint):
    model = family(name, control)
    reasoning, request = model.template.reasoning, {"thinking_token_budget": 5, **constraint}
    opening = [] if reasoning.is_open(model.prompt()) else model.encode(reasoning.opening)
    thought = model.encode("ZZZZ🦩")  # the budget ends inside the last character
    tokens = [*opening, *thought, *model.encode(reasoning.closing)]
    guide, choice = model.start(**request)
    drafted = masks_along(guide, tokens)
    assert len(masks_along(guide, [*opening, *thought, *thought])) == len(opening + thought) + 1
    for i, token in enumerate(tokens):
        assert guide.allowed() == [drafted[i]]
        assert (allowed(guide) == [token]) == (i >= len(opening + thought)) or i < len(opening)
        assert not guide.advance([token])
    answer = model.encode(reasoning.separator + "yes")
    assert len(masks_along(guide, answer)) == len(answer) + 1
    assert model.read(choice, tokens + answer) == ("ZZZZ🦩", "yes", [])


def test_no_effort_takes_gpt_oss_straight_to_its_answer():
    model = family("gptoss")
    guide, _ = model.start(reasoning_effort="none")
    guide.advance(model.encode("<|channel|>analysis<|message|>"))
    forced = []
    while len(options := allowed(guide)) == 1:
        forced += options
        guide.advance(options)
    assert model.decode(forced) == "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "llama3_1", "mistral_7b_v0_3", "gemma4"])
def test_a_continued_message_is_rendered_as_by_transformers_and_goes_on_as_content(name):
    model, messages = family(name), [*ASKED, {"role": "assistant", "content": "My pick is "}]
    (theirs,), _ = render_jinja_template(
        [messages], chat_template=model.source, continue_final_message=True, **model.tokenizer.named_tokens
    )
    assert model.prompt(messages=messages, continue_final_message=True) == theirs
    assert model.say(" a fig", messages=messages, continue_final_message=True) == ("", " a fig", [])


def test_continued_reasoning_keeps_its_next_space():
    def thought(prefill, said):
        messages = [*ASKED, {"role": "assistant", "content": prefill}]
        return family("qwen3", False).say(f"{said}</think>A", messages=messages, continue_final_message=True)

    assert thought("<think>Let me", " think") == (" think", "A", [])
    assert thought("<think>", "\nHm") == ("Hm", "A", [])


def test_a_number_between_tags_keeps_its_digits():
    said = tools.QWEN_XML.write([("f", {"k": "[12345678901234567.89]"})])
    (call,) = ReplyParser(ReplyFormat(tool_format=tools.QWEN_XML)).add(said).calls
    assert call.arguments == '{"k": [12345678901234567.89]}'


@pytest.mark.parametrize("name", ["<|im_end|", "a<|im_start|", "|im_end|", "|im_end|>"])
def test_a_templates_tag_does_not_complete_a_control_token(name):
    def control_tokens(text):
        model = family("qwen3_coder_v2")  # its list of tools writes a schema's unknown keywords as tags
        prompt = model.prompt(messages=[*ASKED, calling([(text, {text: 1})])], tools=[tool("f", {"k": {text: 1}})])
        assert text in model.decode(model.encode(prompt))
        return [token for token in model.encode(prompt) if token in model.tokenizer.control_ids]

    assert control_tokens(name) == control_tokens("plain")


def test_a_hint_that_would_lose_the_tools_or_results_is_ignored():
    source = (
        "{% for m in messages %}{% if m.role == 'tool' %}<|tool|>{{ m.content }}"
        "{% elif m.role in ('system', 'user', 'assistant') %}{{ m.role }}: {{ m.content }}{% endif %}<|im_end|>"
        "{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    check_round_trip(model := family("stand-in", source=source), tools.HERMES)
    assert "RESULT" in model.prompt(messages=[*ASKED, calling(CALLS[1:]), {"role": "tool", "content": "RESULT"}])


def strict(offered):
    return [offered | {"function": offered["function"] | {"strict": True}}]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder_v2"])
def test_a_strict_functions_arguments_are_trained_in_its_schemas_order(name):
    pair = {"type": "object", "properties": {"x": STRING, "y": STRING}}
    properties = {"a": STRING, "b": {"type": "array", "items": {"$ref": "#/$defs/pair"}}}
    model, offered = family(name), strict(tool("f", properties, required=["a"], **{"$defs": {"pair": pair}}))
    calls = [("f", {"b": [{"y": "1", "x": "2"}], "a": "3"})]
    ((_, labels),) = model.labels([*ASKED, calling(calls)], tools=offered)
    assert model.say(labels, tools=offered) == ("", "", calls)
    for given, message in ({"b": []}, "'a' of 'f' is missing"), ({"a": "", "c": 1}, "'c' of 'f' is not in"):
        with pytest.raises(LtserveError, match=message):
            model.labels([*ASKED, calling([("f", given)])], tools=offered)


@pytest.mark.parametrize("control", [True, False])
def test_a_call_ends_the_reasoning_and_its_budget(control):
    model, call = family("qwen3_5_think", control), tools.QWEN_XML.write(CALLS[:1])
    request = {"tools": TOOLS, "thinking_token_budget": 20}
    for ending in "", "\n</think>":
        assert model.say(f"Hm\n{call}{ending}", **request) == ("Hm", "", CALLS[:1])
    assert model.say("Hm\n" + call.replace("save_note", "wipe") + "</think>", tools=TOOLS) is None
    assert control or model.say("A <tool_call> tag</think>No", tools=TOOLS) == ("A <tool_call> tag", "No", [])


@pytest.mark.parametrize(
    ("name", "control"), [("qwen3_coder_v2", False), ("glm4_7", True), ("gemma4", True), ("lfm2", True)]
)
def test_a_forced_call_takes_the_other_keys_that_its_schema_asks_for(name, control):
    model, properties = family(name, control), {"b": {"type": "integer"}, "c": STRING | {"nullable": True}}
    offered = [tool("f", properties, required=["b"], additionalProperties=True, **{"x-foo": 1})]

    def forced(given):
        said = "</think>" * (name == "glm4_7") + FORMATS[name].write([("f", given)])
        return model.say(said, tools=offered, tool_choice="required")

    for given in {"b": 1}, {"a": "x", "b": 1, "bb": [2], "c": None, "z": True}:
        assert forced(given) == ("", "", [("f", given)])
    assert forced({"a": 1}) is forced({"b": "x"}) is None
    twice = FORMATS[name].write([("f", {"b": 1, "bZ": "x"})]).replace("bZ", "b")
    assert model.say("</think>" * (name == "glm4_7") + twice, tools=offered, tool_choice="required") is None


def test_pythons_triple_quotes_are_read():
    said = '<|tool_call_start|>[save(a="""x\n"y"" z""", b=\'\'\'it\'s\'\'\', c="")]<|tool_call_end|>'
    assert family("lfm2").say(said, tools=TOOLS)[2] == [("save", {"a": 'x\n"y"" z', "b": "it's", "c": ""})]


def test_a_python_enum_may_be_in_either_quotes():
    for value in r"'it\'s'", '"it\'s"':
        said = f"<|tool_call_start|>[f(x={value})]<|tool_call_end|>"
        assert family("lfm2").say(said, tools=strict(tool("f", POINT["properties"])))[2] == [("f", {"x": "it's"})]


def test_gemmas_keys_and_enums_may_have_any_punctuation():
    properties = {"page[size]": {"type": "integer"}, "dc:title": {"enum": ["<channel|>"]}, "at": {"type": "object"}}
    model, offered = family("gemma4"), [tool("f", properties)]
    calls = [("f", {"page[size]": 1, "dc:title": "<channel|>", "at": {"09:00": ["a"]}})]
    ((_, labels),) = model.labels([*ASKED, calling(calls)], tools=offered)
    for choice in "auto", "required":
        assert model.say(labels, tools=offered, tool_choice=choice) == ("", "", calls)
    with_control_token = tools.GEMMA.write([("f", {"dc:title": "<channel|>"})])
    assert model.say(with_control_token, tools=offered, tool_choice="required") is None


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_a_newline_may_follow_the_calls(name):
    assert family(name).say(FORMATS[name].write(CALLS[1:]) + "\n", tools=TOOLS) == ("", "", CALLS[1:])


@pytest.mark.parametrize("said", ['{\n "name": "Alice"\n}', '{"name": "save", "age": 3}', '{"name": "A B"}'])
def test_llamas_json_answer_is_not_forced_into_a_call(said):
    assert family("llama3_1").say(said, tools=TOOLS) == ("", said, [])


@pytest.mark.parametrize("offered", [None, TOOLS])
@pytest.mark.parametrize("before", ["", "<|channel|>analysis<|message|>Z<|end|><|start|>assistant"])
def test_gpt_osss_commentary_counts_towards_the_budget(offered, before):
    model = family("gptoss")
    guide, _ = model.start(thinking_token_budget=4, tools=offered)
    assert not guide.advance(model.encode(f"{before}<|channel|>commentary<|message|>" + "Z" * (2 if before else 4)))
    assert model.decode(allowed(guide)) == "<|end|>"
    call = before + '<|channel|>commentary to=functions.save<|message|>{"key": "ZZZZZZ"}'
    assert not offered or model.say(call, thinking_token_budget=4, tools=offered)[2] == [("save", {"key": "ZZZZZZ"})]


def test_without_effort_no_token_both_opens_and_begins_the_reasoning():
    model = family("qwen3", False, "{# </think> #}{{ messages[-1].content }}")
    spanning = [token for token in range(VOCAB_SIZE) if re.match(rb">\s*\S", model.tokenizer.token_bytes(token))]
    guide, _ = model.start(reasoning_effort="none", guided_json={"type": "object"})
    assert not guide.advance(model.encode("<think"))
    assert spanning
    assert set(allowed(guide)).isdisjoint(spanning)
    assert model.encode(">")[0] in allowed(guide)


@pytest.mark.parametrize(
    ("variables", "budget"), [({"enable_thinking": True}, None), ({"enable_thinking": False}, 0), ({"other": True}, 0)]
)
def test_the_templates_own_switch_takes_precedence_over_no_effort(variables, budget):
    model = family("qwen3")
    params = model.params(reasoning_effort="none", chat_template_kwargs=variables)
    assert chats.thinking_budget(model.template, params) == budget


def test_a_template_that_opens_the_reasoning_and_strips_it_from_history_trains():
    """QwQ's does both."""
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1].lstrip() }}<|im_end|>\n"
        "{% endfor %}{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"
    )
    model = family("stand-in", control=False, source=source)
    first = {"role": "assistant", "content": "<think>\nHm\n</think>\n\nHi"}
    messages = [*ASKED, first, ASKED[1], {"role": "assistant", "content": "Bye", "reasoning_content": "So"}]
    prompts, labels = zip(*model.labels(messages), strict=True)
    assert list(map(model.decode, prompts)) == [model.prompt(), model.prompt(messages=messages[:-1])]
    assert list(map(model.decode, labels)) == ["Hm\n</think>\n\nHi<|im_end|>", "So\n</think>\n\nBye<|im_end|>"]


def test_calls_that_become_messages_count_towards_the_limit():
    with pytest.raises(InvalidRequest, match="makes 8193 messages; the limit is 8192"):
        family("llama3_1").prompt(messages=[*ASKED, calling(CALLS[1:] * 8191)])


def test_a_large_schema_that_many_keys_share_is_not_serialised_without_limit():
    def compiled(parameters):
        return arguments_rule(Rules({}), tools.QWEN_XML.syntax, Signature(parameters, True), None)

    keys, large = [f"k{i}" for i in range(200)], {"type": "array", "minItems": 1, "items": {"x-note": "x" * 200_000}}
    assert compiled({"required": keys, "additionalProperties": large})
    properties = {key: {"$ref": "#/$defs/large", "x-key": key} for key in keys}
    with pytest.raises(InvalidRequest, match="schemas expand to over"):
        compiled({"properties": properties, "$defs": {"large": large}})


def test_a_cyclic_union_is_followed_once_and_a_huge_one_not_at_all():
    cycle = {"$ref": "#/$defs/a"}
    assert Signature({"$defs": {"a": {"anyOf": [cycle, STRING]}}}).branches(cycle) == [STRING]
    assert Signature({"$defs": {"a": {"anyOf": [cycle, *[True] * MAX_BRANCHES]}}}).branches(cycle) == [cycle]
