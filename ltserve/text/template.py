"""The one renderer of chat templates: sandboxed, and in the dialect of transformers' `apply_chat_template`."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn, Self

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import Struct

from ltserve.spec.errors import InvalidRequest, LtserveError
from ltserve.text import tools as calls
from ltserve.text.files import read_json, read_text
from ltserve.text.messages import Message
from ltserve.text.tokenizer import Tokenizer

MAX_NESTING = 64

# The renderer's own variables, and arguments of `apply_chat_template` that a caller may mistake for variables.
_RESERVED = {"messages", "tools", "add_generation_prompt", "chat_template", "continue_final_message"}


class ToolSupport(Struct, frozen=True):
    convention: calls.Convention | None  # None if it writes calls in a way that we cannot read
    lists_tools: bool
    writes_calls: bool
    has_system: bool = True


class ChatTemplate:
    def __init__(
        self, source: str, tokenizer: Tokenizer, *, now: datetime | None = None, for_tools: str | None = None
    ) -> None:
        """`now` pins the time that the template sees. Some checkpoints have a second template `for_tools`."""
        self._tokenizer, self._tool_source = tokenizer, for_tools or source
        self._knows_developer = re.search(r"""["']developer["']""", source) is not None
        self.reasons = calls.END_THINK in source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _tojson
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda format: (now or datetime.now()).strftime(format)
        try:
            self._template = environment.from_string(source)
            self._tool_template = environment.from_string(for_tools) if for_tools else self._template
        except jinja2.TemplateSyntaxError as error:
            raise LtserveError(f"The chat template does not parse, at line {error.lineno}: {error.message}") from None

    @classmethod
    def load(cls, files: Mapping[str, bytes], tokenizer: Tokenizer, *, now: datetime | None = None) -> Self | None:
        """The checkpoint's own template, if it has one."""
        sources = _find_sources(files)
        return cls(sources["default"], tokenizer, now=now, for_tools=sources.get("tool_use")) if sources else None

    @cached_property
    def tools(self) -> ToolSupport:
        """Found by seeing what it does with one call."""
        name, question = "probe_function", {"role": "user", "content": "Hi"}
        function = {"name": name, "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": {"probe_key": 1}}}

        def rendered(*turns: dict[str, Any]) -> str:
            with suppress(InvalidRequest):
                offered = {"messages": list(turns), "tools": [{"type": "function", "function": function}]}
                return self._run(self._tool_template, offered | {"add_generation_prompt": False})
            return ""

        called = rendered(question, {"role": "assistant", "content": "", "tool_calls": [call]})
        asked = rendered(question)
        listed, written = name in asked, called.count(name) > asked.count(name) or "probe_key" in called
        if listed and written:
            return ToolSupport(calls.writer_of(called, name, '{"probe_key": 1}'), listed, written)
        if listed and (named := next((each for each in calls.CONVENTIONS if each.marker in self._tool_source), None)):
            return ToolSupport(named, listed, written)
        return ToolSupport(
            calls.HERMES, False, written, "Be brief" in rendered({"role": "system", "content": "Be brief"}, question)
        )

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool,
        variables: Mapping[str, Any] = {},
        tools: list[Any] | None = None,
    ) -> str:
        """Text for `Tokenizer.encode`, in which only the template's own control tokens are live."""
        if taken := variables.keys() & (_RESERVED | self._tokenizer.named_tokens.keys()):
            raise InvalidRequest(f"`chat_template_kwargs` cannot set `{min(taken)}`", param="chat_template_kwargs")
        turns = [message.for_template() for message in messages]
        for turn in turns:
            if turn["role"] == "developer" and not self._knows_developer:
                turn["role"] = "system"
        context = self._quote({**variables, "messages": turns, "tools": tools})
        template = self._template
        if tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            template = self._tool_template
            context |= self._for_tools(context["messages"], context["tools"])  # after quoting, so our markers are live
        return self._run(template, context | {"add_generation_prompt": add_generation_prompt})

    def _for_tools(self, turns: list[calls.Turn], tools: list[Any] | None) -> dict[str, Any]:
        support = self.tools
        if not support.lists_tools and (tools or not support.writes_calls):
            return {"messages": calls.with_tools_as_text(turns, tools, has_system=support.has_system), "tools": None}
        if not support.writes_calls and support.convention:
            return {"messages": calls.with_calls_as_text(turns, support.convention)}
        if calls.MISTRAL.marker in self._tool_source:
            return {"messages": calls.with_short_ids(turns)}
        return {} if tools or self._tool_template is self._template else {"tools": []}  # it takes a list for granted

    def _run(self, template: jinja2.Template, context: dict[str, Any]) -> str:
        try:
            return template.render({"documents": None, **self._tokenizer.named_tokens, **context})
        except Exception as error:  # a template is a program, and odd messages can make it fail in any way
            reason = self._tokenizer.unquote(str(error))
            raise InvalidRequest(f"The chat template refused these messages: {reason:.500}", param="messages") from None

    def _quote(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise InvalidRequest(f"Values for the chat template may be nested at most {MAX_NESTING} deep")
        match value:
            case str():
                return self._tokenizer.quote(value)
            case list():
                return [self._quote(item, depth + 1) for item in value]
            case dict():
                return {self._quote(key): self._quote(item, depth + 1) for key, item in value.items()}
            case _:
                return value


class _NamedTemplate(Struct):
    name: str
    template: str


class _TemplateFile(Struct):
    chat_template: str | list[_NamedTemplate] | None = None


def _find_sources(files: Mapping[str, bytes]) -> dict[str, str]:
    """By name. If there are any, one is the default."""
    if "chat_template.jinja" in files:
        return {"default": read_text(files, "chat_template.jinja")}
    for name in ("tokenizer_config.json", "chat_template.json"):
        found = read_json(files, name, _TemplateFile).chat_template
        sources = {each.name: each.template for each in found} if isinstance(found, list) else {"default": found or ""}
        if sources.get("default"):
            return sources
    return {}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
