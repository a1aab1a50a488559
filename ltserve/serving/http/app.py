"""The routes."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

from ltserve.profiling import pages
from ltserve.serving.access import Keys
from ltserve.serving.bodies import parse
from ltserve.serving.embedder import Embedder
from ltserve.serving.http import inference, resources, tuning
from ltserve.serving.http.errors import error_response
from ltserve.serving.http.guard import Guard
from ltserve.serving.http.replies import ChatReply, TextReply, json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.params import ChatParams, CompletionParams, DetokenizeParams, EmbeddingParams, TokenizeParams
from ltserve.serving.service import Service


def create_app(lifecycle: Lifecycle, keys: Keys) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.add_middleware(Guard, lifecycle=lifecycle, keys=keys)
    tuning.add_routes(app, lifecycle)
    inference.add_routes(app, lifecycle)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        params = parse(request.state.body, CompletionParams)
        service = lifecycle.catalog.find(params.model, Service)
        return await TextReply(service, await service.complete(params)).response()

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        params = parse(request.state.body, ChatParams)
        service = lifecycle.catalog.find(params.model, Service)
        return await ChatReply(service, await service.chat(params)).response()

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        params = parse(request.state.body, EmbeddingParams)
        embedder = lifecycle.catalog.find(params.model, Embedder)
        return json_response(resources.embeddings(embedder.name, await embedder.embed(params), params.encoding_format))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(resources.model, lifecycle.catalog.cards()))})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request) -> Response:
        return json_response(resources.model(lifecycle.catalog.card(request.path_params["name"])))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return json_response(await lifecycle.catalog.tokenize(parse(request.state.body, TokenizeParams)))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        params = parse(request.state.body, DetokenizeParams)
        return json_response({"prompt": await lifecycle.catalog.find(params.model, Service).detokenize(params)})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        lifecycle.check_health()
        return Response()

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await lifecycle.catalog.monitor.metrics(), media_type="text/plain; version=0.0.4")

    @app.get("/profile")
    async def profile(request: Request) -> Response:
        kernels = request.query_params.get("kernels") == "true"
        return json_response(await lifecycle.catalog.monitor.snapshot(kernels=kernels))

    @app.get("/dashboard")
    async def dashboard() -> Response:
        return HTMLResponse(pages.dashboard(), headers={"x-frame-options": "DENY"})

    return app


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
    return error_response(HTTPException(error.status_code, message, error.headers), request.scope["path"])
