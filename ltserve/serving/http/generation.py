"""The routes for completions, chats, responses and embeddings. The lines of a batch use the same handlers."""

from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.embedder import Embedder
from ltserve.serving.generation.language import LanguageService
from ltserve.serving.generation.params import CompletionParams, EmbeddingParams, Params
from ltserve.serving.http import chats, resources, responses
from ltserve.serving.http.errors import error_response
from ltserve.serving.http.openapi import takes
from ltserve.serving.http.replies import TextReply, json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.responses.params import ResponseParams
from ltserve.spec.errors import InvalidRequest


async def _complete(lifecycle: Lifecycle, params: CompletionParams) -> Response:
    service = lifecycle.catalog.find(params.model, LanguageService)
    return await TextReply(service, await service.complete(params)).response()


async def _embed(lifecycle: Lifecycle, params: EmbeddingParams) -> Response:
    embedder = lifecycle.catalog.find(params.model, Embedder)
    return json_response(resources.embeddings(embedder.name, await embedder.embed(params), params.encoding_format))


ROUTES: dict[str, tuple[type[Params], Callable[[Lifecycle, Any], Awaitable[Response]]]] = {
    "/v1/completions": (CompletionParams, _complete),
    "/v1/chat/completions": (chats.ChatParams, chats.create),
    "/v1/responses": (ResponseParams, responses.create),
    "/v1/embeddings": (EmbeddingParams, _embed),
}


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    async def route(request: Request) -> Response:
        params_type, handler = ROUTES[request.scope["route"].path]
        return await handler(lifecycle, parse(request.state.body, params_type))

    for path, (params_type, _) in ROUTES.items():
        app.post(path, **takes(params_type))(route)


async def answer_batch_line(lifecycle: Lifecycle, path: str, body: bytes) -> tuple[int, bytes]:
    params_type, handler = ROUTES[path]
    try:
        if getattr(params := parse(body, params_type), "stream", False):
            raise InvalidRequest("A batch cannot stream; leave out `stream`", param="stream")
        response = await handler(lifecycle, params)
    except Exception as error:
        response = error_response(error)
    return response.status_code, bytes(response.body)
