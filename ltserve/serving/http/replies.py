"""Formats completions as OpenAI's API does, whole or as server-sent events."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Literal

import msgspec
from starlette.responses import Response

from ltserve.serving.generation.choice import Delta, ScoredToken
from ltserve.serving.generation.completion import INLINE_SCORED_TOKENS, Completion
from ltserve.serving.generation.language import LanguageService
from ltserve.serving.http.errors import describe
from ltserve.serving.http.events import Events, EventStream, event
from ltserve.text.reply_parser import CallDelta

Json = dict[str, Any]
Part = Literal["whole", "first", "next"]  # a whole reply, or the first or a later chunk of a choice
Keeper = Callable[[Json], Awaitable[None]]

_encode = msgspec.json.Encoder().encode  # writes the shortest decimal that reads back as the same float


def json_response(body: Json | msgspec.Struct) -> Response:
    return Response(_encode(body), media_type="application/json")


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: LanguageService, completion: Completion, keep: Keeper | None = None) -> None:
        """`keep` is given the whole reply before the client has its end, even if it is streamed."""
        self._tokenizer, self._keep = service.tokenizer, keep
        self._completion = completion
        self._params = completion.params
        order = f"{time.time_ns():016x}" if keep else ""  # so that a listing can go on after one that has been deleted
        self._header = {
            "id": f"{self.id_prefix}-{order}{secrets.token_hex(16)}",
            "object": self.chunk_object if self._params.stream else self.whole_object,
            "created": int(time.time()),
            "model": self._params.model or service.name,
            "system_fingerprint": service.fingerprint(completion.adapter),
        }

    async def response(self) -> Response:
        if self._params.stream:
            return EventStream(self._stream)
        return await self._finish(await self._completion.collect())

    async def _finish(self, choices: list[Delta]) -> Response:
        is_large = sum(len(choice.scored) for choice in choices) > INLINE_SCORED_TOKENS
        body, response = await asyncio.to_thread(self._whole, choices) if is_large else self._whole(choices)
        if self._keep:
            await self._keep(body)
        return response

    async def _stream(self, events: Events) -> None:
        with self._completion.start() as deltas:  # submit before the status line, so that a refusal can set the status
            await events.begin()
            try:
                choices: dict[int, Delta] = {}
                async for delta in deltas:
                    await events.send(event(self._body([delta], "next" if delta.index in choices else "first")))
                    choice = choices.setdefault(delta.index, Delta(delta.index, "", [], []))
                    if self._keep:
                        choice.extend(delta)
                if self._keep:
                    await self._finish([choices[index] for index in sorted(choices)])
                wants_usage = self._params.stream_options.include_usage
                last = event({**self._header, "choices": [], "usage": self._usage()}) if wants_usage else b""
            except Exception as error:
                last = event(describe(error)[1])
        await events.end(last + b"data: [DONE]\n\n")

    def _whole(self, choices: list[Delta]) -> tuple[Json, Response]:
        body = self._body(choices, "whole") | {"object": self.whole_object, "usage": self._usage()}
        return body, json_response(body)

    def _body(self, deltas: list[Delta], part: Part) -> Json:
        return {**self._header, "choices": [self._choice(delta, part) for delta in deltas]}

    def _choice(self, delta: Delta, part: Part) -> Json:
        choice = {
            "index": delta.index,
            **self._content(delta, part),
            "logprobs": self._logprobs(delta.scored) if self._completion.scored else None,
            "finish_reason": delta.finish_reason,
        }
        if self._params.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    @abstractmethod
    def _content(self, delta: Delta, part: Part) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: list[ScoredToken]) -> Json: ...

    def _usage(self) -> Json:
        usage = self._completion.usage()
        details = {"reasoning_tokens": usage.reasoning_tokens} if usage.reasoning_tokens else {}
        if self._params.prediction:
            details["accepted_prediction_tokens"] = usage.accepted_prediction_tokens
            details["rejected_prediction_tokens"] = usage.rejected_prediction_tokens
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            **({"completion_tokens_details": details} if details else {}),
        }

    def _label(self, token: int) -> str:
        """Return a token's text. A token with no valid text gets a distinct label, since labels are used as keys."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class TextReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, delta: Delta, part: Part) -> Json:
        if part != "next" and self._params.return_token_ids:
            return {"text": delta.text, "prompt_token_ids": self._completion.prompt_ids(delta.index)}
        return {"text": delta.text}

    def _logprobs(self, tokens: list[ScoredToken]) -> Json:
        return {
            "tokens": [self._label(token.id) for token in tokens],
            "token_logprobs": [token.score.logprob if token.score else None for token in tokens],
            "top_logprobs": [self._top_logprobs(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }

    def _top_logprobs(self, token: ScoredToken) -> dict[str, float] | None:
        if token.score is None:
            return None
        top: dict[str, float] = {}
        for other, logprob in [*token.score.top, (token.id, token.score.logprob)]:
            top.setdefault(self._label(other), logprob)  # if two tokens share a label, keep the likelier
        return top


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _body(self, deltas: list[Delta], part: Part) -> Json:
        body = super()._body(deltas, part)
        if part != "next" and self._params.return_token_ids:
            body["prompt_token_ids"] = self._completion.prompt_ids(0)
        return body

    def _content(self, delta: Delta, part: Part) -> Json:
        message: Json = {"role": "assistant"} if part != "next" else {}
        message["content"] = None if (delta.calls or delta.reasoning) and not delta.text else delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [self._call(call, part) for call in delta.calls]
        return {"message" if part == "whole" else "delta": message}

    def _call(self, call: CallDelta, part: Part) -> Json:
        place = {} if part == "whole" else {"index": call.index}
        if call.id is None:
            return place | {"function": {"arguments": call.arguments}}
        return place | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _logprobs(self, tokens: list[ScoredToken]) -> Json:
        content = [
            self._entry(token.id, score.logprob) | {"top_logprobs": [self._entry(*other) for other in score.top]}
            for token in tokens
            if (score := token.score)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._label(token), "logprob": logprob, "bytes": list(self._tokenizer.token_bytes(token))}
