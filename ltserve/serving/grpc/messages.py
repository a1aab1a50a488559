"""The protobuf message classes, and their conversion to the parameters that HTTP takes.

They have their own descriptor pool. Generated modules would use the global one, where a client library in the same
process, such as tritonclient, defines the same names.
"""

import math
from importlib import resources
from typing import Any, TypeVar

import msgspec
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory, struct_pb2, unknown_fields
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from ltserve.images.files import to_data_url
from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.params import Params
from ltserve.spec.errors import InvalidRequest

P = TypeVar("P", bound=Params)

POOL = descriptor_pool.DescriptorPool()
for _module in struct_pb2, health_pb2, reflection_pb2:
    POOL.AddSerializedFile(_module.DESCRIPTOR.serialized_pb)
_compiled = (resources.files("ltserve") / "proto/descriptors.binpb").read_bytes()  # built by `make protos`
for _file in descriptor_pb2.FileDescriptorSet.FromString(_compiled).file:
    POOL.Add(_file)


def message_class(name: str) -> type[Message]:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))


def parse_params(values: dict[str, Any], params_type: type[P]) -> P:
    """Validate `values` by way of JSON, so that one parser applies the same rules to both protocols."""
    return parse(msgspec.json.encode(values), params_type)


def fields(message: Message) -> dict[str, Any]:
    """Return the fields that are set, as plain Python values. An unknown field is an error."""
    if unknown := unknown_fields.UnknownFieldSet(message):
        raise InvalidRequest(
            f"{message.DESCRIPTOR.name} has no field {unknown[0].field_number} of that type; "
            "the client's proto is not this server's"
        )
    return {field.name: _plain(field.name, value) for field, value in message.ListFields()}


def chat_fields(message: Message) -> dict[str, Any]:
    """Like `fields`, with tools and tool calls nested as in the HTTP API."""
    values = fields(message)
    for tool in values.get("tools", ()):
        if "parameters" in tool:
            try:
                tool["parameters"] = msgspec.json.decode(tool["parameters"])
            except (msgspec.DecodeError, RecursionError) as error:
                raise InvalidRequest(f"A tool's `parameters` are not JSON: {error!s:.200}", param="tools") from None
    values["tools"] = [{"type": "function", "function": tool} for tool in values.get("tools", ())]
    if (choice := values.get("tool_choice", "")).startswith("function:"):
        values["tool_choice"] = {"type": "function", "function": {"name": choice.removeprefix("function:")}}
    for turn in values.get("messages", ()):
        if "tool_calls" in turn:
            turn["tool_calls"] = [{"id": call.get("id"), "function": call} for call in turn["tool_calls"]]
        if "parts" in turn and "content" in turn:
            raise InvalidRequest("A message has `content` or `parts`, and not both", param="messages")
        if "parts" in turn:
            turn["content"] = [*map(_content_part, turn.pop("parts"))]
    return values


def _content_part(part: dict[str, Any]) -> dict[str, Any]:
    if "image" not in part and "image_url" not in part:
        return {"type": "text", **part}
    url = to_data_url(part["image"]) if "image" in part else part["image_url"]
    return {"type": "image_url", "image_url": {"url": url, "detail": part.get("detail")}}


def _plain(name: str, value: Any) -> Any:
    if name == "prediction":
        return {"type": "content", "content": value}
    if isinstance(value, float) and not math.isfinite(value):  # JSON would make it a null, which means the default
        raise InvalidRequest(f"`{name}` cannot be {value}", param=name)
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, Message):
        if value.DESCRIPTOR.full_name != struct_pb2.Struct.DESCRIPTOR.full_name:
            return fields(value)
        try:
            return json_format.MessageToDict(value)
        except (ValueError, json_format.Error) as error:
            raise InvalidRequest(f"`{name}` is not valid: {error}", param=name) from None
    if hasattr(value, "items"):
        return {key: _plain(name, each) for key, each in value.items()}
    return [fields(each) for each in value] if isinstance(value[0], Message) else list(value)
