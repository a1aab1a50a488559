"""The one renderer of chat templates: sandboxed, and in the dialect of transformers' `apply_chat_template`."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import Any, NoReturn, Self

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec.structs import replace

from ltserve.package.sources import TEMPLATE, TOOL_TEMPLATE
from ltserve.package.templates import find_templates
from ltserve.spec.errors import InvalidRequest, LtserveError
from ltserve.text import fallback
from ltserve.text.effort import EffortControl
from ltserve.text.messages import Message, in_call_order
from ltserve.text.probes import Render, ToolSupport, probe_tools, probe_traits, takes_only_parts
from ltserve.text.reasoning import ReasoningFormat
from ltserve.text.tokenizer import Tokenizer
from ltserve.text.turns import TemplateTraits, Turn, as_parts

MAX_NESTING = 64

# The renderer's own variables, and arguments of `apply_chat_template` that a caller may mistake for variables.
_RESERVED = {"messages", "tools", "add_generation_prompt", "chat_template", "continue_final_message"}


class ChatTemplate:
    """A compiled chat template. `source` is its whole text, with any fallback for tools, as adapters store it."""

    def __init__(
        self, source: str, tokenizer: Tokenizer, *, now: datetime | None = None, for_tools: str | None = None
    ) -> None:
        """`now` pins the time that the template sees. Some checkpoints have a second template `for_tools`."""
        self._tokenizer = tokenizer
        self._environment = _environment(now)
        _check_parses(source)  # so that a syntax error names a line of the user's own text
        self._needs_parts = False
        self._needs_parts = takes_only_parts(self._renderer(source))
        self.tools = probe_tools(self._renderer, for_tools or source)
        if self._needs_parts and self.tools.prelude:  # the prelude writes strings, which this template would drop
            self.tools = replace(self.tools, tool_format=None)
        self.source = _with_tool_support(source, for_tools, self.tools)
        self._template = _compile(self._environment, self.source)

    @cached_property
    def traits(self) -> TemplateTraits:
        return probe_traits(partial(self._probe, self._template), self.source, self.tools, self._tokenizer)

    @cached_property
    def effort(self) -> EffortControl:
        return EffortControl.probe(partial(self._probe, self._template))

    @property
    def reasoning(self) -> ReasoningFormat | None:
        return self.traits.reasoning

    @classmethod
    def load(cls, files: Mapping[str, bytes], tokenizer: Tokenizer, *, now: datetime | None = None) -> Self | None:
        """The checkpoint's own template, if it has one."""
        found = find_templates(files)
        return cls(found[TEMPLATE], tokenizer, now=now, for_tools=found.get(TOOL_TEMPLATE)) if found else None

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool,
        variables: Mapping[str, Any] = {},
        tools: list[Any] | None = None,
    ) -> str:
        """Renders text for `Tokenizer.encode`. Only the template can write control tokens; the inputs are quoted."""
        if taken := variables.keys() & (_RESERVED | self._tokenizer.named_tokens.keys()):
            raise InvalidRequest(f"`chat_template_kwargs` cannot set `{min(taken)}`", param="chat_template_kwargs")
        turns = self.traits.adapt([message.for_template(lenient=True) for message in in_call_order(messages)])
        context = self.quote({**variables, "messages": turns, "tools": tools and self.traits.adapt_tools(tools)})
        return self._run(self._template, context | {"add_generation_prompt": add_generation_prompt})

    def render_unfinished(
        self, messages: Sequence[Message], *, variables: Mapping[str, Any] = {}, tools: list[Any] | None = None
    ) -> str:
        """Renders a chat up to the end of its last message's text, for the model to continue."""
        last, tag = messages[-1], f"{secrets.randbelow(10**24):024}"
        if last.tool_calls or last.image_urls:
            raise InvalidRequest(
                "A message with `tool_calls` or an image cannot be continued", param="continue_final_message"
            )
        tagged = replace(last, content=f"{last.for_template()['content']}{tag} ")
        whole = self.render([*messages[:-1], tagged], add_generation_prompt=False, variables=variables, tools=tools)
        text, found, rest = whole.rpartition(tag)
        if not found:
            raise InvalidRequest("The chat template leaves out the last message", param="continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()  # a template that trims would have trimmed this

    def _renderer(self, source: str) -> Render:
        return partial(self._probe, _compile(self._environment, source))

    def _probe(self, template: jinja2.Template, turns: list[Turn], **variables: Any) -> str:
        try:
            return self._run(template, {"messages": turns, "tools": None, "add_generation_prompt": False} | variables)
        except InvalidRequest:
            return ""

    def _run(self, template: jinja2.Template, context: dict[str, Any]) -> str:
        if self._needs_parts:
            context = context | {"messages": [*map(as_parts, context["messages"])]}
        try:
            return template.render({"documents": None, **self._tokenizer.named_tokens, **context})
        except Exception as error:  # a template is a program, and odd messages can make it fail in any way
            reason = self._tokenizer.unquote(str(error))
            raise InvalidRequest(f"The chat template refused these messages: {reason:.500}", param="messages") from None

    def quote(self, value: Any, depth: int = 0) -> Any:
        """Quotes every string in `value`, so that it cannot spell a control token."""
        if depth > MAX_NESTING:
            raise InvalidRequest(f"Values for the chat template may be nested at most {MAX_NESTING} deep")
        match value:
            case str():
                return self._tokenizer.quote(value)
            case list():
                return [self.quote(item, depth + 1) for item in value]
            case dict():
                name = self._tokenizer.quote_name
                return {
                    name(key): name(item) if key == "name" and isinstance(item, str) else self.quote(item, depth + 1)
                    for key, item in value.items()
                }
            case _:
                return value


def check_templates(templates: Mapping[str, str]) -> None:
    """Raises if any template has a syntax error."""
    for source in templates.values():
        _check_parses(source)


@lru_cache(16)
def _check_parses(source: str) -> None:
    _compile(_environment(None), source)


def _environment(now: datetime | None) -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: (now or datetime.now()).strftime(format)
    return environment


def _compile(environment: jinja2.Environment, source: str) -> jinja2.Template:
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise LtserveError(f"The chat template does not parse, at line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError):
        raise LtserveError("The chat template is nested too deeply") from None


def _with_tool_support(source: str, for_tools: str | None, support: ToolSupport) -> str:
    """One template that handles chats with tools and without."""
    prelude = support.prelude
    if not for_tools:
        return prelude + source
    # A template that is only for tools takes a list of them for granted.
    return fallback.either(fallback.USES_TOOLS, "{%- set tools = tools or [] %}\n" + prelude + for_tools, source)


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
    """Replaces Jinja's filter, which sorts keys and escapes for HTML; models were not trained on that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
