"""The routes."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ltserve.serving.http import resources, tuning
from ltserve.serving.http.bodies import parse
from ltserve.serving.http.errors import error_response
from ltserve.serving.http.guard import Guard
from ltserve.serving.http.replies import ChatReply, TextReply, json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.params import ChatParams, CompletionParams, DetokenizeParams, TokenizeParams
from ltserve.spec.options import ServerOptions


def create_app(lifecycle: Lifecycle, options: ServerOptions) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.add_middleware(Guard, lifecycle=lifecycle, options=options)
    tuning.add_routes(app, lifecycle)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        completion = await lifecycle.service.complete(parse(request.state.body, CompletionParams))
        return await TextReply(lifecycle.service, completion).response()

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        completion = await lifecycle.service.chat(parse(request.state.body, ChatParams))
        return await ChatReply(lifecycle.service, completion).response()

    @app.get("/v1/models")
    async def models() -> Response:
        service = lifecycle.service
        cards = [resources.model(service, adapter) for adapter in (None, *service.library.served())]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request) -> Response:
        service, name = lifecycle.service, request.path_params["name"]
        return json_response(resources.model(service, None if name == service.name else service.library.get(name)))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        service, params = lifecycle.service, parse(request.state.body, TokenizeParams)
        ids = await service.tokenize(params)
        pieces = list(map(service.tokenizer.piece, ids)) if params.return_token_strs else None
        return json_response(
            {"count": len(ids), "max_model_len": service.engine.max_model_len, "tokens": ids, "token_strs": pieces}
        )

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        text = await lifecycle.service.detokenize(parse(request.state.body, DetokenizeParams))
        return json_response({"prompt": text})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        lifecycle.check_health()
        return Response()

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        service = lifecycle.service
        return Response(service.engine.metrics.render(service.name), media_type="text/plain; version=0.0.4")

    return app


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
    return error_response(HTTPException(error.status_code, message, error.headers))
