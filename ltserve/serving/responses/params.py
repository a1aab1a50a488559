"""The parameters of the Responses API, and their conversion to a chat request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from ltserve.serving.generation import params as chat
from ltserve.serving.generation.bodies import unsupported
from ltserve.serving.responses.tools import OfferedTool, ToolChoice, Toolset, qualified
from ltserve.spec.errors import InvalidRequest
from ltserve.text.effort import Effort
from ltserve.text.messages import ContentPart, Detail, Function, ImageUrl, Message, ToolCall, joined

MAX_ITEMS = 8192


class ItemPart(Struct, frozen=True, omit_defaults=True):
    type: Literal["input_text", "input_image", "output_text", "reasoning_text"]
    text: str | None = None
    image_url: str | None = None
    detail: Detail | None = None

    def __post_init__(self) -> None:
        if getattr(self, needed := "image_url" if self.type == "input_image" else "text") is None:
            raise ValueError(f"A part of type {self.type!r} needs `{needed}`")

    def as_chat(self) -> ContentPart:
        if self.type == "input_image":
            return ContentPart("image_url", image_url=ImageUrl(self.image_url or "", self.detail))
        return ContentPart("text", self.text)


class Item(Struct, frozen=True, omit_defaults=True):
    """An item of a conversation. Unknown fields are ignored, since clients send output items back whole."""

    type: Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ItemPart] | None = None
    namespace: str | None = None


class TextFormat(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class Text(Struct, frozen=True, forbid_unknown_fields=True):
    format: TextFormat | None = TextFormat("text")
    verbosity: chat.Verbosity | None = None


class Reasoning(Struct, frozen=True, forbid_unknown_fields=True):
    """Reasoning options. A summary may be asked for, but the reasoning is returned whole instead."""

    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None
    context: Literal["auto"] | None = None  # the template decides which earlier reasoning the model sees


class ResponseParams(chat.SamplingParams, frozen=True, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=MAX_ITEMS)]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    thinking_token_budget: chat.ThinkingTokens | None = None
    tools: Annotated[list[OfferedTool], Meta(max_length=chat.MAX_TOOLS)] = []
    tool_choice: ToolChoice = "auto"
    max_tool_calls: chat.CallCount | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    include: Annotated[list[str], Meta(max_length=64)] = []  # all but log-probabilities concern items that never occur
    store: bool = True
    metadata: chat.Metadata = {}

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def as_chat(self, items: list[Item], tools: Toolset) -> chat.ChatParams:
        format = self.text.format or TextFormat("text")
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", " with log-probabilities; use a chat's `logprobs`")
        if not 0 < len(items) <= MAX_ITEMS:
            raise InvalidRequest(f"A conversation has 1 to {MAX_ITEMS} items, and this has {len(items)}", param="input")
        if (format.type == "json_schema") != (format.schema is not None):
            raise InvalidRequest("Give `text.format.schema` if, and only if, the type is 'json_schema'", param="text")
        schema = None if format.schema is None else chat.NamedSchema(format.schema)
        return chat.ChatParams(
            **{name: getattr(self, name) for name in chat.SamplingParams.__struct_fields__},
            messages=([Message("system", self.instructions)] if self.instructions else []) + _messages(items),
            max_tokens=self.max_output_tokens,
            response_format=chat.ResponseFormat(format.type, schema),
            reasoning_effort=self.reasoning.effort,
            thinking_token_budget=self.thinking_token_budget,
            verbosity=self.text.verbosity,
            tools=tools.as_chat(),
            tool_choice=tools.choice_as_chat(self.tool_choice),
            max_tool_calls=self.max_tool_calls,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
        )


CHAT_PARAM_NAMES = {"messages": "input", "response_format": "text"}

_REQUIRED_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


def _messages(items: list[Item]) -> list[Message]:
    """Convert items to chat messages, merging an assistant's reasoning, text and calls into one message."""
    messages: list[Message] = []
    called: set[str | None] = set()
    for item in items:
        if missing := [name for name in _REQUIRED_FIELDS[item.type] if getattr(item, name) is None]:
            raise InvalidRequest(f"An item of type {item.type!r} needs `{missing[0]}`", param="input")
        last = messages[-1] if messages and messages[-1].role == "assistant" else None
        if item.type == "function_call_output":
            if item.call_id not in called:
                raise InvalidRequest(f"No function call has the `call_id` {item.call_id!r:.200}", param="input")
            messages.append(Message("tool", _content(item.output), tool_call_id=item.call_id))
        elif item.type == "reasoning":
            if not isinstance(text := _content(item.content), str):
                raise InvalidRequest("A reasoning item cannot have an image", param="input")
            messages += [Message("assistant", reasoning_content=text)] if text else []
        elif item.type == "function_call":
            called.add(item.call_id)
            call = ToolCall(Function(qualified(item.namespace, item.name or ""), item.arguments or ""), item.call_id)
            turn = messages.pop() if last else Message("assistant")
            messages.append(replace(turn, tool_calls=[*(turn.tool_calls or ()), call]))
        elif item.role == "assistant" and last and last.content is None:
            messages[-1] = replace(last, content=_content(item.content))
        elif item.role:
            messages.append(Message(item.role, _content(item.content)))
    return messages


def _content(content: str | list[ItemPart] | None) -> str | list[ContentPart]:
    return joined([part.as_chat() for part in content]) if isinstance(content, list) else content or ""
