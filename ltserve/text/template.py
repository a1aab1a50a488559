"""The one renderer of chat templates: sandboxed, and in the dialect of transformers' `apply_chat_template`."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, Self

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import Struct

from ltserve.spec.errors import InvalidRequest, LtserveError
from ltserve.text.files import read_json, read_text
from ltserve.text.messages import Message
from ltserve.text.tokenizer import Tokenizer

MAX_NESTING = 64

# The renderer's own variables, and arguments of `apply_chat_template` that a caller may mistake for variables.
_RESERVED = {"messages", "tools", "add_generation_prompt", "chat_template", "continue_final_message"}


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, *, now: datetime | None = None) -> None:
        """`now` pins the time that the template sees."""
        self._tokenizer = tokenizer
        self._knows_developer = re.search(r"""["']developer["']""", source) is not None
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _tojson
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda format: (now or datetime.now()).strftime(format)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise LtserveError(f"The chat template does not parse, at line {error.lineno}: {error.message}") from None

    @classmethod
    def load(cls, files: Mapping[str, bytes], tokenizer: Tokenizer, *, now: datetime | None = None) -> Self | None:
        """The checkpoint's own template, if it has one."""
        source = _find_source(files)
        return None if source is None else cls(source, tokenizer, now=now)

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
        context = {
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
            **self._tokenizer.named_tokens,
            **self._quote({**variables, "messages": turns, "tools": tools}),
        }
        try:
            return self._template.render(context)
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


def _find_source(files: Mapping[str, bytes]) -> str | None:
    if "chat_template.jinja" in files:
        return read_text(files, "chat_template.jinja")
    for name in ("tokenizer_config.json", "chat_template.json"):
        found = read_json(files, name, _TemplateFile).chat_template
        if isinstance(found, list):
            found = next((entry.template for entry in found if entry.name == "default"), None)
        if found:
            return found
    return None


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
