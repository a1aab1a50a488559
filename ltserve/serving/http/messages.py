"""The routes for Anthropic's Messages API."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import chain
from typing import TypeVar

from fastapi import FastAPI, Request, Response

from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.completion import Completion
from ltserve.serving.generation.language import LanguageService
from ltserve.serving.generation.params import ChatParams, TokenizeParams
from ltserve.serving.http.errors import anthropic_error
from ltserve.serving.http.events import Events, EventStream, named_event
from ltserve.serving.http.openapi import takes
from ltserve.serving.http.replies import json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.messages.output import MessageBuilder
from ltserve.serving.messages.params import CHAT_PARAM_NAMES, CountTokensParams, MessageParams
from ltserve.spec.errors import InvalidRequest

T = TypeVar("T")


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    @app.post("/v1/messages", **takes(MessageParams))
    async def create_message(request: Request) -> Response:
        params = parse(request.state.body, MessageParams)
        service = lifecycle.catalog.find(params.model, LanguageService)
        completion = await _as_chat(params, service.chat)
        thinks = completion.prompts[0].thinking_tokens != 0
        output = MessageBuilder(params, params.model or service.name, service.max_model_len, thinks=thinks)
        if params.stream:
            return EventStream(partial(_stream, completion, output))
        (whole,) = await completion.collect()
        deque(chain(output.add(whole), output.end(completion.usage())), maxlen=0)  # only the message is wanted
        return json_response(output.message)

    @app.post("/v1/messages/count_tokens", **takes(CountTokensParams))
    async def count_tokens(request: Request) -> Response:
        params = parse(request.state.body, CountTokensParams)
        service = lifecycle.catalog.find(params.model, LanguageService)
        return json_response({"input_tokens": len(await _as_chat(params, partial(_tokenize, service)))})


async def _as_chat(params: CountTokensParams, call: Callable[[ChatParams], Awaitable[T]]) -> T:
    """Make a call with the equivalent chat request, and word its errors in the terms of this API."""
    try:
        return await call(params.as_chat())
    except RecursionError:
        raise InvalidRequest("The request is nested too deeply") from None
    except InvalidRequest as error:
        error.rename(CHAT_PARAM_NAMES)
        if error.code == "context_length_exceeded":  # clients look for these words, and then compact the conversation
            error.args = (f"The prompt is too long. {error}",)
        raise


async def _tokenize(service: LanguageService, chat: ChatParams) -> list[int]:
    params = TokenizeParams(
        model=chat.model,
        messages=chat.messages,
        continue_final_message=chat.continue_final_message,
        reasoning_effort=chat.reasoning_effort,
        chat_template_kwargs=chat.chat_template_kwargs,
        tools=chat.prompt_tools,
    )
    return await service.tokenize(params)


async def _stream(completion: Completion, output: MessageBuilder, events: Events) -> None:
    with completion.start() as deltas:  # submit before the status line, so that a refusal can set the status
        await events.begin()
        try:
            await events.send(named_event(output.begin(completion.usage())))
            async for delta in deltas:
                await events.send(b"".join(map(named_event, output.add(delta))))
            last = b"".join(map(named_event, output.end(completion.usage())))
        except Exception as error:
            last = named_event(anthropic_error(error)[1])
    await events.end(last)
