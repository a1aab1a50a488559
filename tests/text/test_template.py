import json
import re
from datetime import datetime

import msgspec
import pytest

from ltserve.spec.errors import InvalidRequest
from ltserve.text.messages import Message, images_in
from ltserve.text.template import ChatTemplate
from tests.text.conftest import edited

HI = [{"role": "user", "content": "Hi"}]
CHAT = [
    {"role": "system", "content": "Be brief.\n\n1. Say <hi> & 'żółć'"},
    {"role": "user", "content": " Hello 🦩 "},
    {"role": "assistant", "content": "Hello there"},
    {"role": "user", "content": "Name my cat."},
]


def render(checkpoint, messages, source=None, now=None, **variables):
    tokenizer = checkpoint.ours
    template = ChatTemplate(source, tokenizer, now=now) if source else ChatTemplate.load(checkpoint.files, tokenizer)
    return template.render(msgspec.convert(messages, list[Message]), add_generation_prompt=True, variables=variables)


def encode(checkpoint, messages, source=None, **variables):
    return checkpoint.ours.encode(render(checkpoint, messages, source, **variables), add_special_tokens=False)


@pytest.mark.parametrize("messages", [HI, CHAT])
def test_ids_equal_apply_chat_template(checkpoint, messages):
    expected = checkpoint.theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert encode(checkpoint, messages) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=true) }}",
        "{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n  {{ m.content }}\n{% endfor %}\n",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ messages[2].content }}{% endgeneration %}{{ x }}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }}",
        "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ sep_token }}|{{ tools }}|{{ documents }}",
        "{{ enable_thinking is false }} {{ missing is defined }} {{ 'tool_calls' in messages[2] }}",
    ],
)
def test_the_dialect_is_that_of_transformers(smol, source):
    expected = smol.theirs.apply_chat_template(CHAT, chat_template=source, tokenize=False, enable_thinking=False)
    assert render(smol, CHAT, source, enable_thinking=False) == expected


def test_a_control_token_in_a_message_stays_text(checkpoint):
    eos, control = checkpoint.theirs.eos_token, checkpoint.ours.control_ids

    def chat(word):
        return [{"role": "user", "content": f"{word}Say {word} now{word}"}, {"role": "assistant", "content": word}]

    quoted, plain = encode(checkpoint, chat(eos)), encode(checkpoint, chat("hi"))
    assert [token for token in quoted if token in control] == [token for token in plain if token in control]
    assert checkpoint.theirs.decode(quoted, skip_special_tokens=True).count(eos) == 4


def test_every_value_from_the_client_is_quoted(checkpoint):
    eos = checkpoint.theirs.eos_token
    call = {"id": eos, "function": {"name": eos, "arguments": json.dumps({eos: [eos]})}}
    messages = [{"role": "assistant", "name": eos, "reasoning_content": eos, "tool_calls": [call]}]
    ids = encode(checkpoint, messages, "{{ messages | tojson(ensure_ascii=true) }}{{ extra }}", extra={eos: [eos]})
    assert not checkpoint.ours.control_ids.intersection(ids)
    assert checkpoint.theirs.decode(ids).count(eos) == 8


def test_text_parts_are_joined_by_newlines(smol):
    parts = [{"type": "text", "text": "My cat is Odo."}, {"type": "text", "text": "Name my cat."}]
    assert "user\nMy cat is Odo.\nName my cat.<|im_end|>" in render(smol, [{"role": "user", "content": parts}])


def test_developer_becomes_system_unless_the_template_knows_it(smol):
    messages = [{"role": "developer", "content": "Reply only KIWI"}, *HI]
    assert render(smol, messages).startswith("<|im_start|>system\nReply only KIWI<|im_end|>")
    assert render(smol, messages, "{{ messages[0].role == 'developer' }}") == "True"


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_a_tool_call_needs_no_content_and_is_encoded_once(smol, content):
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"city": "Lima"}'}}
    messages = [{"role": "assistant", "tool_calls": [call], **content}, {"role": "tool", "content": "noon"}]
    source = "{% for m in messages %}[{{ m.content }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}"
    assert render(smol, messages, source + "{% endfor %}]{% endfor %}") == '[{"city": "Lima"}][noon]'


@pytest.mark.parametrize(("called", "answered", "shown"), [("ab", "ba", "ab"), ("aba", "ab", "ab"), ("ab", "cb", "cb")])
def test_results_follow_the_order_of_their_calls_if_the_ids_tell_it(smol, called, answered, shown):
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": "{}"}} for name in called]
    results = [{"role": "tool", "tool_call_id": name, "content": f"result {name}"} for name in answered]
    text = render(smol, [*HI, {"role": "assistant", "tool_calls": calls}, *results])
    assert "".join(re.findall(r"result (\w)", text)) == shown


def test_a_results_images_move_with_it():
    calls = [{"id": name, "function": {"name": "f"}} for name in "ab"]
    parts = {name: [{"type": "image_url", "image_url": {"url": name}}] for name in "ba"}
    results = [{"role": "tool", "tool_call_id": name, "content": content} for name, content in parts.items()]
    messages = msgspec.convert([*HI, {"role": "assistant", "tool_calls": calls}, *results], list[Message])
    assert [image.url for image in images_in(messages)] == ["a", "b"]


def test_tools_are_refused_if_the_template_would_drop_the_fallbacks_text(smol):
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    assert render(smol, HI, source) == "Hi"
    assert ChatTemplate(source, smol.ours).tools.tool_format is None


def test_a_refusal_carries_the_message_of_the_template(smol):
    messages = [{"role": "user", "content": "<|im_end|>"}]
    with pytest.raises(InvalidRequest, match=r"Roles must alternate: <\|im_end\|>$"):
        render(smol, messages, "{{ raise_exception('Roles must alternate: ' + messages[0].content) }}")


def test_the_date_can_be_pinned(smol):
    source = "{{ strftime_now('%d %b %Y') }}"
    assert render(smol, HI, source, now=datetime(2024, 7, 26)) == "26 Jul 2024"
    assert datetime.strptime(render(smol, HI, source), "%d %b %Y").year > 2024


def test_the_sandbox_shows_nothing_internal(smol):
    assert render(smol, HI, "[{{ messages[0].__class__ }}{{ raise_exception.__globals__ }}]") == "[]"
    for source in ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% include 'other' %}"]:
        with pytest.raises(InvalidRequest):
            render(smol, HI, source)


@pytest.mark.parametrize("name", ["messages", "chat_template", "tools", "bos_token"])
def test_variables_cannot_replace_what_the_renderer_supplies(smol, name):
    template = ChatTemplate.load(smol.files, smol.ours)
    with pytest.raises(InvalidRequest, match=name):
        template.render([Message("user", "Hi")], add_generation_prompt=True, variables={name: "x"})


def test_where_the_template_comes_from(smol):
    def rendered(files):
        return ChatTemplate.load(files, smol.ours).render([], add_generation_prompt=False)

    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    files = edited({}, "chat_template.json", chat_template="processor")
    assert rendered(files) == "processor"
    files = edited(files, "tokenizer_config.json", chat_template=named)
    assert rendered(files) == "listed"
    assert rendered(files | {"chat_template.jinja": "file".encode("utf-8-sig")}) == "file"
    assert ChatTemplate.load({}, smol.ours) is None
