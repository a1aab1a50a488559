"""Formats completions as OpenAI's API does, whole or as server-sent events."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec
from starlette.responses import Response

from ltserve.serving.generation.choice import Delta, ScoredToken
from ltserve.serving.generation.completion import INLINE_SCORED_TOKENS, Completion
from ltserve.serving.generation.language import LanguageService
from ltserve.serving.http.errors import describe
from ltserve.serving.http.events import Events, EventStream, event
from ltserve.text.reply_parser import CallDelta

Json = dict[str, Any]

_encode = msgspec.json.Encoder().encode  # writes the shortest decimal that reads back as the same float


def json_response(body: Json | msgspec.Struct) -> Response:
    return Response(_encode(body), media_type="application/json")


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: LanguageService, completion: Completion) -> None:
        self._tokenizer = service.tokenizer
        self._completion = completion
        self._params = completion.params
        self._header = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.chunk_object if self._params.stream else self.whole_object,
            "created": int(time.time()),
            "model": self._params.model or service.name,
            "system_fingerprint": service.fingerprint(completion.adapter),
        }

    async def response(self) -> Response:
        if self._params.stream:
            return EventStream(self._stream)
        choices = await self._completion.collect()
        if sum(len(choice.scored) for choice in choices) > INLINE_SCORED_TOKENS:
            return await asyncio.to_thread(self._whole, choices)
        return self._whole(choices)

    async def _stream(self, events: Events) -> None:
        with self._completion.start() as deltas:  # submit before the status line, so that a refusal can set the status
            await events.begin()
            try:
                begun: set[int] = set()
                async for delta in deltas:
                    await events.send(event(self._body([delta], first=delta.index not in begun)))
                    begun.add(delta.index)
                wants_usage = self._params.stream_options.include_usage
                last = event({**self._header, "choices": [], "usage": self._usage()}) if wants_usage else b""
            except Exception as error:
                last = event(describe(error)[1])
        await events.end(last + b"data: [DONE]\n\n")

    def _whole(self, choices: list[Delta]) -> Response:
        return json_response(self._body(choices, first=True) | {"usage": self._usage()})

    def _body(self, deltas: list[Delta], *, first: bool) -> Json:
        """Build a reply or a chunk. `first` says that these are the first deltas of their choices."""
        return {**self._header, "choices": [self._choice(delta, first=first) for delta in deltas]}

    def _choice(self, delta: Delta, *, first: bool) -> Json:
        choice = {
            "index": delta.index,
            **self._content(delta, first=first),
            "logprobs": self._logprobs(delta.scored) if self._completion.scored else None,
            "finish_reason": delta.finish_reason,
        }
        if self._params.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    @abstractmethod
    def _content(self, delta: Delta, *, first: bool) -> Json: ...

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

    def _content(self, delta: Delta, *, first: bool) -> Json:
        if first and self._params.return_token_ids:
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

    def _body(self, deltas: list[Delta], *, first: bool) -> Json:
        body = super()._body(deltas, first=first)
        if first and self._params.return_token_ids:
            body["prompt_token_ids"] = self._completion.prompt_ids(0)
        return body

    def _content(self, delta: Delta, *, first: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = None if (delta.calls or delta.reasoning) and not delta.text else delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [self._call(call) for call in delta.calls]
        return {"delta" if self._params.stream else "message": message}

    def _call(self, call: CallDelta) -> Json:
        place = {"index": call.index} if self._params.stream else {}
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
