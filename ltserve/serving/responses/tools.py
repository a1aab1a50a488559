"""The tools of the Responses API, and their conversion to a chat's."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ltserve.serving.generation import params as chat
from ltserve.spec.errors import InvalidRequest


class FunctionTool(Struct, frozen=True, forbid_unknown_fields=True, tag="function"):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None  # without "direct", only a hosted tool's program may call it
    # These matter only to hosted tools, which search for functions or call them from a program.
    defer_loading: bool | None = None
    output_schema: dict[str, Any] | None = None


class Namespace(Struct, frozen=True, forbid_unknown_fields=True, tag="namespace"):
    name: str
    tools: Annotated[list[FunctionTool], Meta(max_length=chat.MAX_TOOLS)]
    description: str = ""


class NamedFunction(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, tag="function"):
    name: str
    namespace: str | None = None


class ToolReference(Struct, frozen=True, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedToolChoice(Struct, frozen=True, forbid_unknown_fields=True, tag="allowed_tools"):
    tools: Annotated[list[ToolReference], Meta(max_length=chat.MAX_TOOLS)]
    mode: Literal["auto", "required"] = "auto"


ToolChoice = chat.ToolMode | NamedFunction | AllowedToolChoice

# Hosted tools have any type and any fields, so a tool is decoded as a dict. OpenAPI still lists a function's fields.
_FIELDS = msgspec.json.schema(FunctionTool)["$defs"]["FunctionTool"]["properties"] | {"type": {"type": "string"}}
OfferedTool = Annotated[dict[str, Any], Meta(extra_json_schema={"properties": _FIELDS})]


def qualified(namespace: str | None, name: str) -> str:
    """The name that the model knows a function by."""
    return f"{namespace}.{name}" if namespace else name


class Toolset:
    """A request's functions. Hosted tools are left out, so the model is one that never chooses them."""

    def __init__(self, offered: list[OfferedTool]) -> None:
        self.declared = [_declared(tool, index) for index, tool in enumerate(offered) if not _is_hosted(tool)]
        self._functions: list[tuple[str | None, FunctionTool]] = []
        for tool in self.declared:
            namespace, functions = (tool.name, tool.tools) if isinstance(tool, Namespace) else (None, [tool])
            self._functions += [
                (namespace, each)
                for each in functions
                if each.allowed_callers is None or "direct" in each.allowed_callers
            ]
        if (count := len(self._functions)) > chat.MAX_TOOLS:
            raise InvalidRequest(f"`tools` has {count} functions; the limit is {chat.MAX_TOOLS}", param="tools")

    def as_chat(self) -> chat.Tools:
        tools = []
        for namespace, function in self._functions:
            given = {key: getattr(function, key) for key in ("description", "parameters", "strict")}
            fields = {"name": qualified(namespace, function.name)} | {k: v for k, v in given.items() if v is not None}
            tools.append({"type": "function", "function": fields})
        return tools

    def choice_as_chat(self, choice: ToolChoice) -> chat.ToolMode | chat.NamedTool:
        if isinstance(choice, str):
            return choice
        if isinstance(choice, NamedFunction):
            return chat.NamedTool("function", chat.FunctionName(qualified(choice.namespace, choice.name)))
        names = [name for tool in choice.tools for name in self._names(tool)]
        allowed = [chat.AllowedFunction("function", chat.FunctionName(name)) for name in names]
        return chat.NamedTool("allowed_tools", allowed_tools=chat.AllowedTools(choice.mode, allowed))

    def call_fields(self, called: str | None) -> dict[str, str | None]:
        """The `name` of a call's item, and its `namespace` if it has one."""
        for namespace, function in self._functions:
            if namespace and qualified(namespace, function.name) == called:
                return {"name": function.name, "namespace": namespace}
        return {"name": called}

    def _names(self, tool: ToolReference) -> list[str]:
        if tool.type != "function" and tool.name is None:
            return []
        inside = [qualified(space, each.name) for space, each in self._functions if space == tool.name]
        return inside if tool.type == "namespace" and inside else [qualified(tool.namespace, tool.name or "")]


def _is_hosted(tool: dict[str, Any]) -> bool:
    """A tool that the client defines has a name, and one that is built in has only a type and settings."""
    return isinstance(tool.get("type"), str) and tool["type"] not in ("function", "namespace") and "name" not in tool


def _declared(tool: dict[str, Any], index: int) -> FunctionTool | Namespace:
    try:
        declared: FunctionTool | Namespace = msgspec.convert(tool, FunctionTool | Namespace)
    except msgspec.ValidationError as error:
        message = f"`tools[{index}]` must be a function, a namespace of functions or a hosted tool: {error!s:.300}"
        raise InvalidRequest(message, param="tools") from None
    return declared
