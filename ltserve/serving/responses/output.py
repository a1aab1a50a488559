"""Builds a response object and its streaming events from a completion's deltas."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from ltserve.serving.generation.choice import Delta
from ltserve.serving.generation.completion import Usage
from ltserve.serving.responses.params import Item, ItemPart, ResponseParams
from ltserve.serving.responses.tools import Toolset

Json = dict[str, Any]

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}
_ECHOED = (
    *("instructions", "previous_response_id", "max_output_tokens", "temperature", "top_p", "text"),
    *("tool_choice", "max_tool_calls", "parallel_tool_calls", "store", "metadata"),
)


def new_id(kind: str, response_id: str) -> str:
    return f"{_PREFIXES[kind]}_{secrets.token_hex(8)}_{response_id.removeprefix('resp_')}"


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.rpartition('_')[2]}"


def _part(kind: str, text: str) -> Json:
    return {"type": kind, "text": text} | ({"annotations": [], "logprobs": []} if kind == "output_text" else {})


def _input_part(kind: str, part: ItemPart | str) -> Json:
    if isinstance(part, ItemPart) and part.type == "input_image":
        return {"type": part.type, "image_url": part.image_url, "detail": part.detail or "auto"}
    return _part(kind, part if isinstance(part, str) else part.text or "")


def input_item_json(item: Item) -> Json:
    """Format an item for the `input_items` list."""
    fields: Json = msgspec.to_builtins(item) | {"type": item.type, "status": "completed"}
    if item.type == "message":
        kind = "output_text" if item.role == "assistant" else "input_text"
        parts: list[ItemPart] | list[str] = item.content if isinstance(item.content, list) else [item.content or ""]
        fields["content"] = [_input_part(kind, part) for part in parts]
    return fields | ({"summary": []} if item.type == "reasoning" else {})


class ResponseBuilder:
    """Builds one response. Encode each event as soon as it is yielded, since it shares objects that later change."""

    def __init__(self, params: ResponseParams, tools: Toolset, model: str, fingerprint: str) -> None:
        self.response: Json = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "system_fingerprint": fingerprint,
            "output": [],
            "tools": tools.declared,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: getattr(params, name) for name in _ECHOED},
        }
        self._items: list[Json] = self.response["output"]
        self._tools = tools
        self._open: Json | None = None
        self._pieces: list[str] = []
        self._events, self._truncated = 0, False

    def begin(self) -> Iterator[Json]:
        return (self._event(name, response=self.response) for name in ("created", "in_progress"))

    def add(self, delta: Delta) -> Iterator[Json]:
        for kind, text in ("reasoning", delta.reasoning), ("message", delta.text):
            if text:
                if not self._open or self._open["type"] != kind:
                    yield from self._start(kind)
                yield self._append(text)
        for call in delta.calls:
            if call.id:
                named = self._tools.call_fields(call.name)
                yield from self._start("function_call", call_id=call.id, **named, arguments="")
            if call.arguments:
                yield self._append(call.arguments)
        if delta.finish_reason:
            self._truncated = delta.finish_reason == "length"
            if not self._items:
                yield from self._start("message")
            yield from self._close("incomplete" if self._truncated else "completed")

    def end(self, usage: Usage) -> None:
        self.response |= {
            "status": "incomplete" if self._truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._truncated else None,
            "completed_at": None if self._truncated else int(time.time()),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def fail(self, message: str) -> None:
        self.response |= {"status": "failed", "error": {"code": "server_error", "message": message}}

    def last_event(self) -> Json:
        return self._event(self.response["status"], response=self.response)

    def _start(self, kind: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        if kind != "function_call":
            fields = {"role": "assistant", "content": []} if kind == "message" else {"summary": [], "content": []}
        self._open = {"id": new_id(kind, self.response["id"]), "type": kind, "status": "in_progress", **fields}
        self._pieces = []
        self._items.append(self._open)
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._open)
        if kind != "function_call":
            yield self._item_event("content_part.added", part=_part(self._event_prefix, ""))

    def _append(self, text: str) -> Json:
        self._pieces.append(text)
        return self._item_event(f"{self._event_prefix}.delta", delta=text)

    def _close(self, status: str) -> Iterator[Json]:
        if not (item := self._open):
            return
        item["status"], text = status, "".join(self._pieces)
        if item["type"] == "function_call":
            item["arguments"] = text
            yield self._item_event(f"{self._event_prefix}.done", arguments=text, name=item["name"])
        else:
            item["content"] = [_part(self._event_prefix, text)]
            yield self._item_event(f"{self._event_prefix}.done", text=text)
            yield self._item_event("content_part.done", part=item["content"][0])
        self._open = None
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    @property
    def _event_prefix(self) -> str:
        """The prefix of the event names for the open item's text."""
        names = {"message": "output_text", "reasoning": "reasoning_text", "function_call": "function_call_arguments"}
        return names[self._items[-1]["type"]]

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        fields |= {} if name.startswith("function") else {"content_index": 0}
        fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return self._event(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        self._events += 1
        return {"type": f"response.{name}", "sequence_number": self._events - 1, **fields}
