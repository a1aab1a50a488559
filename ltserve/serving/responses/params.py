"""What a client may ask, and the chat that it comes to."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from ltserve.serving.generation import params as chat
from ltserve.spec.errors import InvalidRequest
from ltserve.text.messages import Function, Message, ToolCall

MAX_ITEMS = 8192


class ItemPart(Struct, frozen=True):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class Item(Struct, frozen=True, omit_defaults=True):
    """Clients send outputs back whole, so other fields are passed over."""

    type: Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ItemPart] | None = None


class FunctionTool(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["function"]
    name: str


class TextFormat(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class Text(Struct, frozen=True, forbid_unknown_fields=True):
    format: TextFormat | None = TextFormat("text")
    verbosity: Literal["medium"] | None = None


class Reasoning(Struct, frozen=True, forbid_unknown_fields=True):
    """Its effort cannot be set. A summary is allowed for, and never made."""

    effort: None = None
    summary: Literal["auto"] | None = None


class ResponseParams(chat.SamplingParams, frozen=True, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=MAX_ITEMS)]
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    tools: Annotated[list[FunctionTool], Meta(max_length=chat.MAX_TOOLS)] = []
    tool_choice: chat.ToolMode | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    store: bool = True
    metadata: chat.Metadata = {}

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def as_chat(self, items: list[Item]) -> chat.ChatParams:
        format, choice = self.text.format or TextFormat("text"), self.tool_choice
        if not 0 < len(items) <= MAX_ITEMS:
            raise InvalidRequest(f"A conversation has 1 to {MAX_ITEMS} items, and this has {len(items)}", param="input")
        if (format.type == "json_schema") != (format.schema is not None):
            raise InvalidRequest("`text.format.schema` goes with the type 'json_schema', and no other", param="text")
        fields = "name", "description", "parameters", "strict"
        return chat.ChatParams(
            **{name: getattr(self, name) for name in chat.SamplingParams.__struct_fields__},
            messages=([Message("system", self.instructions)] if self.instructions else []) + _messages(items),
            max_tokens=self.max_output_tokens,
            response_format=chat.ResponseFormat(
                format.type, None if format.schema is None else chat.NamedSchema(format.schema)
            ),
            tools=[
                {
                    "type": "function",
                    "function": {key: value for key in fields if (value := getattr(tool, key)) is not None},
                }
                for tool in self.tools
            ],
            tool_choice=choice
            if isinstance(choice, str)
            else chat.NamedTool("function", chat.FunctionName(choice.name)),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
        )


CHAT_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}

_NEEDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


def _messages(items: list[Item]) -> list[Message]:
    """An assistant's reasoning, text and calls are items of their own, and one message."""
    messages: list[Message] = []
    called: set[str | None] = set()
    for item in items:
        if lacking := [name for name in _NEEDS[item.type] if getattr(item, name) is None]:
            raise InvalidRequest(f"An item of type {item.type!r} needs `{lacking[0]}`", param="input")
        last = messages[-1] if messages and messages[-1].role == "assistant" else None
        if item.type == "function_call_output":
            if item.call_id not in called:
                raise InvalidRequest(f"No function call has the `call_id` {item.call_id!r:.200}", param="input")
            messages.append(Message("tool", _text(item.output), tool_call_id=item.call_id))
        elif item.type == "reasoning":
            messages += [Message("assistant", reasoning_content=text)] if (text := _text(item.content)) else []
        elif item.type == "function_call":
            called.add(item.call_id)
            call, turn = (
                ToolCall(Function(item.name or "", item.arguments or ""), item.call_id),
                messages.pop() if last else Message("assistant"),
            )
            messages.append(replace(turn, tool_calls=[*(turn.tool_calls or ()), call]))
        elif item.role == "assistant" and last and last.content is None:
            messages[-1] = replace(last, content=_text(item.content))
        elif item.role:
            messages.append(Message(item.role, _text(item.content)))
    return messages


def _text(content: str | list[ItemPart] | None) -> str:
    return "\n".join(part.text for part in content) if isinstance(content, list) else content or ""
