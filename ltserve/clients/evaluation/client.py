"""Asking one model of an OpenAI-style server."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import httpx
import msgspec
from msgspec import Meta, Struct

from ltserve.clients.evaluation.cases import AssistantTurn, Case, Json, as_text
from ltserve.spec.errors import LtserveError
from ltserve.text.messages import ToolCall

T = TypeVar("T")

PAUSES = (0.5, 1.0, 2.0, 4.0)  # before each retry, in seconds, unless the server names its own
MAX_PAUSE = 30
BUSY = (429, 503)
UNSUPPORTED = (400, 404, 405, 422, 501)


class Unsupported(LtserveError):
    """The server does not take such a request, or does not answer it as the API has it."""


@dataclass(frozen=True)
class ModelReply:
    message: Json  # as it came
    answer: AssistantTurn
    cut: bool


class _Message(Struct):
    content: str | None = None
    tool_calls: list[ToolCall] | None = None


class _ReplyChoice(Struct):
    text: str | None = None
    message: Json | None = None
    finish_reason: str | None = None


class _ReplyBody(Struct):
    choices: Annotated[list[_ReplyChoice], Meta(min_length=1)]


def connect(url: str, api_key: str | None) -> httpx.AsyncClient:
    if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
        raise LtserveError("the API key has a character that cannot be sent, such as a line break")
    try:
        base = httpx.URL(url.rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL as error:
        raise LtserveError(f"{url!r} is not a URL: {error}") from None
    if base.scheme not in ("http", "https") or not base.host or not 0 <= (base.port or 0) <= 65535:
        raise LtserveError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000")
    return httpx.AsyncClient(
        base_url=base,
        headers={"authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=None,  # `EvalClient` gives each request one deadline for all its stages
        limits=httpx.Limits(max_connections=None),
    )


class EvalClient:
    def __init__(self, http: httpx.AsyncClient, model: str, timeout: float) -> None:
        self._http, self.model, self._timeout = http, model, timeout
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
        return ModelReply(message, AssistantTurn(parsed.content or "", calls), cut=choice.finish_reason == "length")

    async def post(self, path: str, body: Json, shape: type[T]) -> T:
        response = await self._send(path, {"model": self.model} | body)
        if not response.is_success:
            fault = Unsupported if response.status_code in UNSUPPORTED else LtserveError
            raise fault(f"{path} gave HTTP {response.status_code}: {_complaint(response):.300}")
        try:
            fields = msgspec.json.decode(response.content, type=Json)
        except (ValueError, RecursionError) as error:
            raise Unsupported(f"the reply from {path} is malformed: {error}") from None
        if isinstance(fingerprint := fields.get("system_fingerprint"), str):
            self.fingerprints[fingerprint] += 1
        return _convert(path, fields, shape)

    async def _send(self, path: str, body: Json) -> httpx.Response:
        pauses = iter(PAUSES)
        while True:
            pause = next(pauses, None)
            try:
                async with asyncio.timeout(self._timeout):
                    response = await self._http.post(path, json=body)
            except TimeoutError:
                raise LtserveError(f"{path} gave no reply within {self._timeout:g} s; raise --timeout") from None
            except httpx.RequestError as error:
                if pause is None:
                    server = self._http.base_url.netloc.decode()
                    raise LtserveError(f"cannot reach {server}: {str(error) or repr(error)}") from None
            else:
                if response.status_code not in BUSY or pause is None:
                    return response
                if (named := response.headers.get("retry-after", "")).isdecimal():
                    pause = min(float(named), MAX_PAUSE)
            await asyncio.sleep(pause)


def _convert(path: str, fields: Any, shape: type[T]) -> T:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise Unsupported(f"the reply from {path} is malformed: {error!s:.300}") from None


def _complaint(response: httpx.Response) -> str:
    try:
        return str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return " ".join(response.text.split())
