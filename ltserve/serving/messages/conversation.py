"""A conversation in content blocks, and its conversion to chat messages."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from ltserve.serving.messages.signatures import omitted_reasoning
from ltserve.spec.errors import InvalidRequest, format_names
from ltserve.text.messages import MAX_MESSAGES, ContentPart, Function, Message, ToolCall, joined

# Claude Code sends this header as a system block. It varies between requests, so it would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"

# The types of block that each place takes, with the fields that they need.
_BLOCKS: dict[str, dict[str, tuple[str, ...]]] = {
    "system": {"text": ("text",)},
    "user": {"text": ("text",), "image": ("source",), "tool_result": ("tool_use_id",)},
    "assistant": {
        "text": ("text",),
        "thinking": ("thinking",),
        "redacted_thinking": (),  # only Anthropic can decrypt it, so it is left out
        "tool_use": ("id", "name", "input"),
    },
    "tool_result": {"text": ("text",), "image": ("source",), "tool_reference": ("tool_name",)},
}


class Source(Struct, frozen=True):
    type: str = ""  # any source must parse, so that a block that is not supported is refused by its own type
    data: Any = None
    url: Any = None

    def as_part(self) -> ContentPart:
        if not isinstance(given := {"base64": self.data, "url": self.url}.get(self.type), str):
            raise InvalidRequest("An image's `source` must be of type 'base64' with `data`, or 'url' with `url`")
        return ContentPart("image_url", image_url=given if self.type == "url" else f"data:;base64,{given}")


class ResultBlock(Struct, frozen=True):
    type: str
    text: str | None = None
    tool_name: str | None = None
    source: Source | str | None = None


class ContentBlock(Struct, frozen=True):
    """Unknown fields are ignored, since clients send blocks back whole and add their own, such as `cache_control`."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[ResultBlock] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None
    source: Source | str | None = None


class InputMessage(Struct, frozen=True, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant"]
    content: str | list[ContentBlock]
    cache_control: Any = None


def chat_messages(system: str | list[ContentBlock], given: list[InputMessage]) -> list[Message]:
    """Convert a conversation. As in Anthropic's API, consecutive messages with one role are a single turn."""
    instructions = _text(block for block in _blocks(system, "system") if not _is_billing_header(block))
    messages = [Message("system", instructions)] if instructions else []
    calls: list[ToolCall] = []
    for role, turn in groupby(given, lambda message: message.role):
        blocks = [block for message in turn for block in _blocks(message.content, role)]
        results = [block for block in blocks if block.type == "tool_result"]
        messages += _tool_messages(calls, results)
        if role == "assistant":
            messages.append(_assistant_message(blocks))
        elif (content := joined([*map(_part, filter(_is_shown, blocks))])) or not results:
            messages.append(Message(role, content))
        calls = messages[-1].tool_calls or []
    _check_answered(calls, [])
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequest(f"There are {len(messages)} messages and tool results; the limit is {MAX_MESSAGES}")
    return messages


def _blocks(content: str | list[ContentBlock], role: str) -> list[ContentBlock]:
    if isinstance(content, str):
        return [ContentBlock("text", content)]
    _check_blocks(content, role)
    return content


def _check_blocks(blocks: Iterable[ContentBlock | ResultBlock], place: str) -> None:
    allowed = _BLOCKS[place]
    for block in blocks:
        if block.type not in allowed:
            raise InvalidRequest(
                f"A block of type {block.type!r:.60} is not supported in {place} content; "
                f"send only {', '.join(map(repr, allowed))}"
            )
        if missing := [name for name in allowed[block.type] if getattr(block, name) is None]:
            raise InvalidRequest(f"A block of type {block.type!r} needs `{missing[0]}`")


def _is_billing_header(block: ContentBlock) -> bool:
    text = (block.text or "").strip()
    return text.startswith(_BILLING_HEADER) and "\n" not in text


def _text(blocks: Iterable[ContentBlock]) -> str:
    return "\n".join(block.text for block in blocks if block.type == "text" and block.text)


def _is_shown(block: ContentBlock) -> bool:
    return block.type == "image" or (block.type == "text" and bool(block.text))


def _part(block: ContentBlock | ResultBlock) -> ContentPart:
    if block.type == "image":
        return (block.source if isinstance(block.source, Source) else Source()).as_part()
    return ContentPart("text", block.text or getattr(block, "tool_name", None) or "")


def _assistant_message(blocks: list[ContentBlock]) -> Message:
    thoughts = [each.thinking or omitted_reasoning(each.signature or "") for each in blocks if each.type == "thinking"]
    uses = [block for block in blocks if block.type == "tool_use"]
    return Message(
        "assistant",
        _text(blocks),
        reasoning_content="\n".join(filter(None, thoughts)),
        tool_calls=[ToolCall(Function(use.name or "", use.input or {}), use.id) for use in uses],
    )


def _tool_messages(calls: list[ToolCall], results: list[ContentBlock]) -> Iterator[Message]:
    _check_answered(calls, results)
    return (Message("tool", _result_content(result), tool_call_id=result.tool_use_id) for result in results)


def _check_answered(calls: list[ToolCall], results: list[ContentBlock]) -> None:
    called, answered = {call.id or "" for call in calls}, {result.tool_use_id or "" for result in results}
    if unknown := answered - called:
        raise InvalidRequest(f"The turn before a `tool_result` has no `tool_use` with its id, {format_names(unknown)}")
    if unanswered := called - answered:
        raise InvalidRequest(f"The turn after a `tool_use` has no `tool_result` for its id, {format_names(unanswered)}")
    if len(calls) > len(called) or len(results) > len(answered):
        raise InvalidRequest("Each `tool_use` of a turn needs an id of its own, and only one `tool_result`")


def _result_content(result: ContentBlock) -> str | list[ContentPart]:
    content: str | list[ContentPart]
    if isinstance(result.content, list):
        _check_blocks(result.content, "tool_result")
        content = joined([*map(_part, result.content)])
    else:
        content = result.content or ""
    if not result.is_error and result.status != "failed":  # templates have no such flag
        return content
    return f"Error: {content}" if isinstance(content, str) else [ContentPart("text", "Error: "), *content]
