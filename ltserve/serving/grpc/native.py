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
from ltserve.serving.grpc.messages import chat_fields, fields, message_class, parse_params
from ltserve.serving.lifecycle import Lifecycle
from ltserve.spec.errors import InvalidRequest

# A gRPC message costs several times the CPU of a server-sent event, on cores that the kernels need. So all streams
# together send one message per MESSAGE_SECONDS, and each message carries all the tokens since the previous one.
MESSAGE_SECONDS, MAX_DELAY_SECONDS = 0.003, 0.05


def _response(name: str, **values: Any) -> Message:
    return message_class(f"ltserve.v1.{name}")(**values)


def services(lifecycle: Lifecycle) -> dict[str, dict[str, RpcMethod]]:
    streams: set[object] = set()

    async def complete(request: Any, call: RpcCall, *, stream: bool) -> Message:
        values = fields(request)
        if "prompt_token_ids" in values:
            if "prompt" in values:
                raise InvalidRequest("Give one of `prompt` and `prompt_token_ids`")
            values["prompt"] = values.pop("prompt_token_ids")
        params = parse_params(values, CompletionParams)
        service = lifecycle.catalog.find(params.model, LanguageService)
        return await _Reply(service, await service.complete(params)).answer(call, streams if stream else None)

    async def chat(request: Any, call: RpcCall, *, stream: bool) -> Message:
        params = parse_params(chat_fields(request), ChatParams)
        service = lifecycle.catalog.find(params.model, LanguageService)
        return await _Reply(service, await service.chat(params)).answer(call, streams if stream else None)

    async def embed(request: Any, _: RpcCall) -> Message:
        params = parse_params(fields(request), EmbeddingParams)
        result = await (embedder := lifecycle.catalog.find(params.model, Embedder)).embed(params)
        data = [{"embedding": vector.tolist()} for vector in result.vectors]
        return _response("EmbedResponse", model=embedder.name, data=data, usage={"prompt_tokens": result.prompt_tokens})

    async def tokenize(request: Any, _: RpcCall) -> Message:
        result = await lifecycle.catalog.tokenize(parse_params(chat_fields(request), TokenizeParams))
        return _response("TokenizeResponse", **result)

    async def detokenize(request: Any, _: RpcCall) -> Message:
        params = parse_params({"tokens": []} | fields(request), DetokenizeParams)
        service = lifecycle.catalog.find(params.model, LanguageService)
        return _response("DetokenizeResponse", prompt=await service.detokenize(params))

    async def list_models(_: Any, __: RpcCall) -> Message:
        return _response("ListModelsResponse", data=lifecycle.catalog.cards())

    async def get_model(request: Any, _: RpcCall) -> Message:
        return _response("Model", **lifecycle.catalog.card(request.model))

    async def load(request: Any, _: RpcCall) -> Message:
        params, names = parse_params(fields(request), LoadParams), lifecycle.workspace.names
        model = await names.load(params.lora_name, params.lora_path, any_base=params.allow_base_mismatch)
        return _response("Model", **lifecycle.catalog.adapter_card(model))

    async def unload(request: Any, _: RpcCall) -> Message:
        await lifecycle.workspace.adapters.unload(parse_params(fields(request), UnloadParams).lora_name)
        return _response("UnloadAdapterResponse")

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


_Response: Any = message_class("ltserve.v1.CompletionResponse")


class _Reply:
    def __init__(self, service: LanguageService, completion: Completion) -> None:
        self._tokenizer, self._completion = service.tokenizer, completion
        self._header: dict[str, Any] = {
            "model": completion.params.model or service.name,
            "system_fingerprint": service.fingerprint(completion.adapter),
            "prompt_token_ids": completion.prompt_ids(0) if completion.params.return_token_ids else None,
        }

    async def answer(self, call: RpcCall, streams: set[object] | None) -> Message:
        """Run the completion and return its last message. `streams` is the running streams, or None if unary."""
        if streams is None:
            choices = await self._completion.collect()
            large = sum(len(choice.scored) for choice in choices) > INLINE_SCORED_TOKENS
            return await asyncio.to_thread(self._last, choices) if large else self._last(choices)
        unfinished = self._completion.params.n
        streams.add(self)
        try:
            with self._completion.start_merged() as merged:
                async for deltas in merged:
                    if not (unfinished := unfinished - sum(bool(delta.finish_reason) for delta in deltas)):
                        break
                    await call.send(self._message(deltas))
                    await asyncio.sleep(min(max(len(streams), 3) * MESSAGE_SECONDS, MAX_DELAY_SECONDS))
        finally:
            streams.remove(self)
        return self._last(deltas)

    def _last(self, deltas: list[Delta]) -> Message:
        return self._message(deltas, usage=msgspec.structs.asdict(self._completion.usage()))

    def _message(self, deltas: list[Delta], **more: Any) -> Message:
        message, self._header = _Response(**self._header, **more), {}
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
