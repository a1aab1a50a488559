"""Chat messages in OpenAI's form, and the plain form that chat templates are written for."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from ltserve.spec.errors import InvalidRequest

MAX_MESSAGES = 8192  # some templates take quadratic time in their number

Detail = Literal["auto", "low", "high", "original"]  # of an image; all but "low" give the model's usual resolution


class ImageUrl(Struct, frozen=True, omit_defaults=True):
    url: str
    detail: Detail | None = None


class ContentPart(Struct, frozen=True, omit_defaults=True):
    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None

    @property
    def image(self) -> ImageUrl | None:
        if self.type != "image_url":
            return None
        if not self.image_url:
            raise InvalidRequest("A content part of type 'image_url' needs `image_url`", param="messages")
        return ImageUrl(self.image_url) if isinstance(self.image_url, str) else self.image_url


def joined(parts: list[ContentPart]) -> str | list[ContentPart]:
    """A message's content from its parts. Without an image it is one text, as `for_template` would make it."""
    return parts if any(part.image for part in parts) else "\n".join(map(_part_text, parts))


class Function(Struct, frozen=True):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Struct, frozen=True):
    function: Function
    id: str | None = None
    type: Literal["function"] = "function"


class FunctionDeclaration(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]{1,128}$(?!\n)")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    returns: Any = field(default=None, name="return")  # transformers' `get_json_schema` adds it, for the template


class Tool(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["function"]
    function: FunctionDeclaration


def declarations(tools: list[dict[str, Any]]) -> list[FunctionDeclaration]:
    """Validates `tools`. A template still gets the original dicts, since their key order is part of the prompt."""
    try:
        found = [tool.function for tool in msgspec.convert(tools, list[Tool])]
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"`tools` is not valid: {error!s:.300}".replace("`$", "`tools"), param="tools") from None
    if len(names := [each.name for each in found]) > len(set(names)):
        raise InvalidRequest(f"`tools` has two functions named {max(names, key=names.count)!r}", param="tools")
    return found


class Message(Struct, frozen=True):
    """Unknown fields are ignored, since clients send whole replies back as history, with additions of their own."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None  # vLLM's and OpenRouter's name for `reasoning_content`
    # These come with a reply of OpenAI's SDK. They are listed so that training files, which are strict, may have them.
    annotations: list[Any] | None = None
    parsed: Any = None
    # These would change the answer, so they must be empty. `prefix` and `partial` ask to continue the message.
    audio: None = None
    function_call: None = None
    refusal: None = None
    images: Annotated[list[Any], Meta(max_length=0)] | None = None
    prefix: bool | None = None
    partial: bool | None = None

    def __post_init__(self) -> None:
        if self.prefix or self.partial:
            raise ValueError("`prefix` and `partial` are not supported; set `continue_final_message` in the request")

    @property
    def image_urls(self) -> list[ImageUrl]:
        return [image for part in self.content if (image := part.image)] if isinstance(self.content, list) else []

    def for_template(self, *, lenient: bool = False) -> dict[str, Any]:
        """The message as a dict. Templates test whether a key is present, so fields without a value are left out.

        If `lenient`, arguments that are not a JSON object, as in a call that was cut off, become an empty one. The
        content is one text unless it has images.
        """
        fields = {
            "role": self.role,
            "content": self._content(),
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning or None,
            "tool_calls": [_call_for_template(call, lenient) for call in self.tool_calls or ()] or None,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in fields.items() if value is not None}

    def _content(self) -> str | list[dict[str, str]]:
        if isinstance(self.content, list):
            if isinstance(content := joined(self.content), str):
                return content
            if self.role not in ("user", "tool"):
                raise InvalidRequest(f"A {self.role} message cannot have an image", param="messages")
            return [{"type": "image"} if part.image else {"type": "text", "text": _part_text(part)} for part in content]
        if self.content is None and self.role != "assistant":
            raise InvalidRequest(f"A {self.role} message needs `content`", param="messages")
        return self.content or ""


def _part_text(part: ContentPart) -> str:
    if part.type != "text":
        raise InvalidRequest(
            f"Content of type {part.type!r:.60} is not supported; send 'text' or 'image_url'",
            param="messages",
        )
    if part.text is None:
        raise InvalidRequest("A content part of type 'text' needs `text`", param="messages")
    return part.text


def _call_for_template(call: ToolCall, lenient: bool) -> dict[str, Any]:
    arguments = call.function.arguments
    if isinstance(arguments, str):  # templates apply `tojson`, which would encode a string a second time
        try:
            arguments = msgspec.json.decode(arguments or "{}", type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            if not lenient:
                raise InvalidRequest(
                    f"The arguments of the call to {call.function.name!r:.60} must be a JSON object: {error}",
                    param="messages",
                ) from None
            arguments = {}
    plain = {"type": call.type, "function": {"name": call.function.name, "arguments": arguments}}
    return plain if call.id is None else {"id": call.id, **plain}


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """Sorts tool results. Many templates print no ids, so only its place shows which call a result answers."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        run, calls = list(group), (ordered[-1].tool_calls or []) if ordered else []
        places = {call.id: i for i, call in enumerate(calls)}
        if is_result and len(places) == len(calls) and all(each.tool_call_id in places for each in run):
            run.sort(key=lambda result: places[result.tool_call_id])
        ordered += run
    return ordered


def images_in(messages: Sequence[Message]) -> list[ImageUrl]:
    """In the order in which the prompt has them."""
    return [image for message in in_call_order(messages) for image in message.image_urls]
