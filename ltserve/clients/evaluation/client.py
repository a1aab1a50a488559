"""Queries one model on an OpenAI-style server."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from ltserve.clients.evaluation.cases import AssistantTurn, Case, Json, as_text
from ltserve.clients.http import ConnectionFailed, ErrorReply, HttpClient
from ltserve.spec.errors import LtserveError
from ltserve.text.messages import ToolCall

T = TypeVar("T")

RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0)  # seconds before each retry, unless the server sends Retry-After
MAX_RETRY_DELAY = 30
BUSY = (429, 503)
UNSUPPORTED = (400, 404, 405, 422, 501)


class Unsupported(LtserveError):
    """The server does not accept this kind of request, or its reply does not follow the API."""


@dataclass(frozen=True)
class ModelReply:
    message: Json  # as the server sent it
    answer: AssistantTurn
    truncated: bool


class _Message(Struct):
    content: str | None = None
    tool_calls: list[ToolCall] | None = None


class _ReplyChoice(Struct):
    text: str | None = None
    message: Json | None = None
    finish_reason: str | None = None


class _ReplyBody(Struct):
    choices: Annotated[list[_ReplyChoice], Meta(min_length=1)]


class EvalClient:
    def __init__(self, http: HttpClient, model: str) -> None:
        self._http, self.model = http, model
        self.fingerprints: Counter[str] = Counter()

    async def ask(self, case: Case, max_tokens: int | None) -> ModelReply:
        path = "/v1/chat/completions" if case.is_chat else "/v1/completions"
        body = case.request | {"temperature": 0, "max_tokens": max_tokens or case.max_tokens}
        choice = (await self.post(path, body, _ReplyBody)).choices[0]
        message = choice.message if case.is_chat else {"role": "assistant", "content": choice.text}
        if message is None or (not case.is_chat and choice.text is None):
            raise Unsupported(f"the reply from {path} is malformed: its choice has no answer")
        if choice.finish_reason in ("error", "abort"):
            raise LtserveError(f"the server gave up on its reply, with the finish reason {choice.finish_reason!r}")
        parsed = _convert(path, message, _Message)
        calls = [(call.function.name, as_text(call.function.arguments)) for call in parsed.tool_calls or ()]
        return ModelReply(message, AssistantTurn(parsed.content or "", calls), choice.finish_reason == "length")

    async def post(self, path: str, body: Json, shape: type[T]) -> T:
        try:
            fields = msgspec.json.decode(await self._send(path, {"model": self.model} | body), type=Json)
        except (ValueError, RecursionError) as error:
            raise Unsupported(f"the reply from {path} is malformed: {error}") from None
        if isinstance(fingerprint := fields.get("system_fingerprint"), str):
            self.fingerprints[fingerprint] += 1
        return _convert(path, fields, shape)

    async def _send(self, path: str, body: Json) -> bytes:
        """Posts `body`, and retries while the server is busy or the connection fails."""
        delays = iter(RETRY_DELAYS)
        while True:
            delay = next(delays, None)
            try:
                return await self._http.read("POST", path, json=body)
            except ConnectionFailed:
                if delay is None:
                    raise
            except ErrorReply as error:
                if error.status in UNSUPPORTED:
                    raise Unsupported(str(error)) from None
                if error.status not in BUSY or delay is None:
                    raise
                if (retry_after := error.headers.get("retry-after", "")).isdecimal():
                    delay = min(float(retry_after), MAX_RETRY_DELAY)
            await asyncio.sleep(delay)


def _convert(path: str, fields: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise Unsupported(f"the reply from {path} is malformed: {error!s:.300}") from None
