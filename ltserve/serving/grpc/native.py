"""The services of `ltserve.v1`."""

import asyncio
from functools import partial
from typing import Any, cast

import msgspec
from google.protobuf.message import Message

from ltserve.serving.generation.choice import Delta, ScoredToken
from ltserve.serving.generation.completion import INLINE_SCORED_TOKENS, Completion
from ltserve.serving.generation.embedder import Embedder
from ltserve.serving.generation.language import LanguageService
from ltserve.serving.generation.params import (
    ChatParams,
    CompletionParams,
    DetokenizeParams,
    EmbeddingParams,
    LoadParams,
    TokenizeParams,
    UnloadParams,
)
from ltserve.serving.grpc.guard import RpcCall, RpcMethod
from ltserve.serving.grpc.messages import chat_fields, fields, message_class, params
from ltserve.serving.lifecycle import Lifecycle
from ltserve.spec.errors import InvalidRequest

# A message costs grpcio several times what an event costs HTTP, on the kernels' cores. So streams share one message in
# this time, and each carries the tokens that came meanwhile.
MESSAGE_SECONDS, MAX_HELD_SECONDS = 0.003, 0.05


def _new(name: str, **values: Any) -> Message:
    message: Message = message_class(f"ltserve.v1.{name}")(**values)
    return message


def services(lifecycle: Lifecycle) -> dict[str, dict[str, RpcMethod]]:
    streams: set[object] = set()

    async def complete(request: Any, call: RpcCall, *, stream: bool) -> Message:
        values = fields(request)
        if "prompt_token_ids" in values:
            if "prompt" in values:
                raise InvalidRequest("Give one of `prompt` and `prompt_token_ids`")
            values["prompt"] = values.pop("prompt_token_ids")
        asked = params(values, CompletionParams)
        service = lifecycle.catalog.find(asked.model, LanguageService)
        return await _Reply(service, await service.complete(asked)).answer(call, streams if stream else None)

    async def chat(request: Any, call: RpcCall, *, stream: bool) -> Message:
        asked = params(chat_fields(request), ChatParams)
        service = lifecycle.catalog.find(asked.model, LanguageService)
        return await _Reply(service, await service.chat(asked)).answer(call, streams if stream else None)

    async def embed(request: Any, _: RpcCall) -> Message:
        asked = params(fields(request), EmbeddingParams)
        result = await (embedder := lifecycle.catalog.find(asked.model, Embedder)).embed(asked)
        data = [{"embedding": vector.tolist()} for vector in result.vectors]
        return _new("EmbedResponse", model=embedder.name, data=data, usage={"prompt_tokens": result.prompt_tokens})

    async def tokenize(request: Any, _: RpcCall) -> Message:
        return _new(
            "TokenizeResponse", **await lifecycle.catalog.tokenize(params(chat_fields(request), TokenizeParams))
        )

    async def detokenize(request: Any, _: RpcCall) -> Message:
        asked = params({"tokens": []} | fields(request), DetokenizeParams)
        return _new(
            "DetokenizeResponse", prompt=await lifecycle.catalog.find(asked.model, LanguageService).detokenize(asked)
        )

    async def list_models(_: Any, __: RpcCall) -> Message:
        return _new("ListModelsResponse", data=lifecycle.catalog.cards())

    async def get_model(request: Any, _: RpcCall) -> Message:
        return _new("Model", **lifecycle.catalog.card(request.model))

    async def load(request: Any, _: RpcCall) -> Message:
        asked = params(fields(request), LoadParams)
        model = await lifecycle.workspace.names.load(
            asked.lora_name, asked.lora_path, any_base=asked.allow_base_mismatch
        )
        return _new("Model", **lifecycle.catalog.adapter_card(model))

    async def unload(request: Any, _: RpcCall) -> Message:
        await lifecycle.workspace.library.unload(params(fields(request), UnloadParams).lora_name)
        return _new("UnloadAdapterResponse")

    inference = partial(RpcMethod, inference=True)
    return {
        "ltserve.v1.Inference": {
            "Complete": inference(partial(complete, stream=False)),
            "CompleteStream": inference(partial(complete, stream=True)),
            "Chat": inference(partial(chat, stream=False)),
            "ChatStream": inference(partial(chat, stream=True)),
            "Embed": inference(embed),
            "Tokenize": inference(tokenize),
            "Detokenize": inference(detokenize),
            "ListModels": inference(list_models),
            "GetModel": inference(get_model),
        },
        "ltserve.v1.Adapters": {"LoadAdapter": RpcMethod(load), "UnloadAdapter": RpcMethod(unload)},
    }


_Response = message_class("ltserve.v1.CompletionResponse")


class _Reply:
    def __init__(self, service: LanguageService, completion: Completion) -> None:
        self._tokenizer, self._completion = service.tokenizer, completion
        self._head: dict[str, Any] = {
            "model": completion.params.model or service.name,
            "system_fingerprint": service.fingerprint(completion.adapter),
            "prompt_token_ids": completion.prompt_ids(0) if completion.params.return_token_ids else None,
        }

    async def answer(self, call: RpcCall, streams: set[object] | None) -> Message:
        """Returns the last message. A stream joins `streams`, those that are running."""
        if streams is None:
            choices = await self._completion.collect()
            large = sum(len(choice.scored) for choice in choices) > INLINE_SCORED_TOKENS
            return await asyncio.to_thread(self._last, choices) if large else self._last(choices)
        left = self._completion.params.n
        streams.add(self)
        try:
            with self._completion.start_joined() as joined:
                async for deltas in joined:
                    if not (left := left - sum(bool(delta.finish_reason) for delta in deltas)):
                        break
                    await call.send(self._message(deltas))
                    await asyncio.sleep(min(max(len(streams), 3) * MESSAGE_SECONDS, MAX_HELD_SECONDS))
        finally:
            streams.remove(self)
        return self._last(deltas)

    def _last(self, deltas: list[Delta]) -> Message:
        return self._message(deltas, usage=msgspec.structs.asdict(self._completion.usage()))

    def _message(self, deltas: list[Delta], **more: Any) -> Message:
        message, self._head = _Response(**self._head, **more), {}
        for delta in deltas:
            message.choices.add(
                index=delta.index,
                text=delta.text,
                token_ids=delta.token_ids,
                logprobs=[self._scored(token) for token in delta.scored],
                finish_reason=delta.finish_reason,
                reasoning_content=delta.reasoning,
                tool_calls=map(msgspec.structs.asdict, delta.calls),
            )
        return cast(Message, message)

    def _scored(self, token: ScoredToken) -> dict[str, Any]:
        if not token.score:
            return self._entry(token.id, None)
        top = [self._entry(*other) for other in token.score.top]
        return self._entry(token.id, token.score.logprob) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        return {"token_id": token, "token": self._tokenizer.token_bytes(token), "logprob": logprob}
