"""Reads a training file as questions with their expected answers."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from ltserve.data.reader import DataLine, scan
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import Columns, DataSource
from ltserve.text.examples import Chat, Pair, Preference, RawPreference
from ltserve.text.messages import Message, declarations

Json = dict[str, Any]

SPARE_TOKENS = 64  # for the end marker, and for the markers around reasoning or a tool call
MAX_DEFAULT_TOKENS = 4096


@dataclass(frozen=True)
class AssistantTurn:
    text: str
    calls: list[tuple[str, str]]  # each function's name, and its arguments as text

    def __str__(self) -> str:
        return "\n".join([self.text] * bool(self.text) + [f"{name}({arguments})" for name, arguments in self.calls])


@dataclass(frozen=True)
class Case:
    line: int
    source: Json  # the file's line, with a chat's messages cut off after this answer
    request: Json  # the request for the answer: `prompt`, or `messages` and their options
    message: Json  # the expected answer, in the API's format
    expected: AssistantTurn
    rejected: "Case | None" = None  # in preference data, the same question with the worse answer

    @property
    def is_chat(self) -> bool:
        return "messages" in self.request

    @property
    def question(self) -> str:
        content = self.request["messages"][-1]["content"] if self.is_chat else self.request["prompt"]
        return content if isinstance(content, str) else "\n".join(part.get("text", "[image]") for part in content)

    @property
    def has_images(self) -> bool:
        return any(isinstance(message["content"], list) for message in self.request.get("messages", ()))

    @property
    def max_tokens(self) -> int:
        """A limit that fits the correct answer with any tokenizer, since no token is shorter than a byte."""
        written = str(self.expected) + (self.message.get("reasoning_content") or "")
        return min(len(written.encode()) + SPARE_TOKENS * (1 + len(self.expected.calls)), MAX_DEFAULT_TOKENS)


def read(source: DataSource, columns: Columns | None, reads_images: Callable[[], bool]) -> list[Case]:
    cases: list[Case] = []
    scan(source, source.location, lambda line: cases.extend(cases_of(line)), columns=columns, reads_images=reads_images)
    if not cases:
        raise LtserveError(f"{source.location} has no answer to score")
    return cases


def as_text(arguments: str | Json) -> str:
    """A tool call's arguments as JSON text, as the API has them. Files and some servers give an object instead."""
    return (arguments or "{}") if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def cases_of(line: DataLine) -> list[Case]:
    number, fields, parsed = line.number, line.fields, line.parsed
    if isinstance(parsed, Pair | RawPreference):
        if not parsed.prompt:
            raise LtserveError("the prompt is empty; it needs at least one token")
        texts = [parsed.completion] if isinstance(parsed, Pair) else [parsed.chosen, parsed.rejected]
        request = {"prompt": parsed.prompt}
        return [_paired(*(Case(number, fields, request, {"content": text}, AssistantTurn(text, [])) for text in texts))]
    if isinstance(parsed, Preference):
        if parsed.preferred_output[0].role != "assistant":
            raise LtserveError("each output must be one assistant message")
        history, rejected = [*map(_sendable, parsed.input.messages)], None
        with suppress(LtserveError):  # it may be rejected for being malformed, and then no server can score it
            rejected = _chat_case(
                number, fields, parsed.input, [*history, *map(_sendable, parsed.non_preferred_output)]
            )
        chosen = _chat_case(number, fields, parsed.input, [*history, *map(_sendable, parsed.preferred_output)])
        return [_paired(chosen, rejected)]
    if not isinstance(parsed, Chat):
        raise LtserveError("it is plain text, which has no answer to score; lt-tune --validation measures its loss")
    if all(turn.role != "assistant" for turn in parsed.messages):
        raise LtserveError("it has no assistant message, so there is nothing to score")
    messages = [*map(_sendable, parsed.messages)]
    return [
        _chat_case(number, fields | {"messages": line.messages[:end]}, parsed, messages[:end])
        for end, turn in enumerate(parsed.messages, 1)
        if turn.role == "assistant" and turn.weight != 0
    ]


def _paired(chosen: Case, rejected: Case | None = None) -> Case:
    return replace(chosen, rejected=rejected)


def _chat_case(number: int, source: Json, chat: Chat, messages: list[Json]) -> Case:
    *history, answer = messages
    if not history:
        raise LtserveError("its first answer has no message before it, so no server can be asked for it")
    request: Json = {"messages": history}
    if declarations(chat.tools or []):
        request["tools"] = chat.tools
        if chat.parallel_tool_calls is not None:  # OpenAI refuses it without tools
            request["parallel_tool_calls"] = chat.parallel_tool_calls
    if chat.chat_template_kwargs:
        request["chat_template_kwargs"] = chat.chat_template_kwargs
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in answer.get("tool_calls", ())]
    return Case(number, source, request, answer, AssistantTurn(answer["content"], calls))


def _sendable(message: Message) -> Json:
    """Converts a message to the API's format, dropping `weight` and validating it as for a chat template."""
    if message.role == "assistant" and message.content is None and not message.tool_calls:
        raise LtserveError("an assistant message needs `content` or `tool_calls`")
    fields = message.for_template()
    if message.image_urls:
        fields["content"] = msgspec.to_builtins(message.content)
    for call in fields.get("tool_calls", ()):
        call["function"]["arguments"] = as_text(call["function"]["arguments"])
    return fields
