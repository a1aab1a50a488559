"""Builds a message and its streaming events from a completion's deltas."""

import secrets
from collections.abc import Iterator
from typing import Any

import msgspec

from ltserve.serving.generation.choice import Delta
from ltserve.serving.generation.completion import Usage
from ltserve.serving.messages.params import MessageParams
from ltserve.serving.messages.signatures import sign

Json = dict[str, Any]

# For each type of block, the type of its deltas and the field that holds their text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessageBuilder:
    """Builds one message. Encode each event as soon as it is yielded, since it shares objects that later change."""

    def __init__(self, params: MessageParams, model: str, max_model_len: int, *, thinks: bool) -> None:
        self.message: Json = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            **dict.fromkeys(("stop_reason", "stop_sequence", "usage")),
        }
        self._max_tokens, self._max_model_len = params.max_tokens, max_model_len
        self._thinks = thinks
        self._omits_thinking = bool(params.thinking and params.thinking.display == "omitted")
        self._blocks: list[Json] = self.message["content"]
        self._pieces: list[str] = []  # of the last block, which stays open until the next starts or the message ends
        self._last = Delta(0, "", [], [])

    def begin(self, usage: Usage) -> Json:
        return {"type": "message_start", "message": self.message | {"usage": _usage(usage)}}

    def add(self, delta: Delta) -> Iterator[Json]:
        self._last = delta
        # With thinking off, a model can still get a few characters in before its reasoning is closed.
        for kind, text in ("thinking", delta.reasoning if self._thinks else ""), ("text", delta.text):
            if text:
                if not self._blocks or self._blocks[-1]["type"] != kind:
                    yield from self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
                yield from self._append(text)
        for call in delta.calls:
            if call.id:
                yield from self._start({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            if call.arguments:
                yield from self._append(call.arguments)

    def end(self, usage: Usage) -> Iterator[Json]:
        yield from self._close(cut_off=self._last.finish_reason == "length")
        stop = {"stop_reason": self._stop_reason(usage), "stop_sequence": self._last.stop_string}
        self.message |= stop | {"usage": _usage(usage)}
        yield {"type": "message_delta", "delta": stop, "usage": self.message["usage"]}
        yield {"type": "message_stop"}

    def _stop_reason(self, usage: Usage) -> str:
        if self._last.finish_reason == "length":
            full = usage.prompt_tokens + usage.completion_tokens >= self._max_model_len
            early = usage.completion_tokens < self._max_tokens
            return "model_context_window_exceeded" if full and early else "max_tokens"
        if self._last.finish_reason == "tool_calls":
            return "tool_use"
        return "stop_sequence" if self._last.stop_string else "end_turn"

    def _start(self, block: Json) -> Iterator[Json]:
        yield from self._close(cut_off=False)
        self._blocks.append(block)
        self._pieces = []
        yield self._block_event("start", content_block=block)

    def _append(self, text: str) -> Iterator[Json]:
        self._pieces.append(text)
        if (kind := self._blocks[-1]["type"]) != "thinking" or not self._omits_thinking:
            delta_type, field = _DELTAS[kind]
            yield self._block_event("delta", delta={"type": delta_type, field: text})

    def _close(self, *, cut_off: bool) -> Iterator[Json]:
        if not self._blocks:
            return
        block, text = self._blocks[-1], "".join(self._pieces)
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            shown, omitted = ("", text) if self._omits_thinking else (text, "")
            block |= {"thinking": shown, "signature": sign(omitted)}
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
        else:
            block["input"] = _input(text, cut_off=cut_off)
        yield self._block_event("stop")

    def _block_event(self, name: str, **fields: Any) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}


def _input(arguments: str, *, cut_off: bool) -> msgspec.Raw | Json:
    """Return a call's arguments as the model wrote them, so that no number is rounded, or none if they are cut off."""
    try:
        return msgspec.json.decode(arguments, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        if cut_off:
            return {}
        raise


def _usage(usage: Usage) -> Json:
    """Unlike OpenAI's count of input tokens, Anthropic's leaves out those that were cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
