"""Builds the FastAPI app from the route modules, and adds the model, tokenizer and monitoring routes."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ltserve.monitoring.request_log import RequestLog
from ltserve.serving.access import Keys
from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.language import LanguageService
from ltserve.serving.generation.params import DetokenizeParams, TokenizeParams
from ltserve.serving.http import (
    backup,
    batches,
    chats,
    classification,
    dashboard,
    files,
    finetuning,
    generation,
    inference,
    messages,
    names,
    resources,
    responses,
)
from ltserve.serving.http.errors import error_response
from ltserve.serving.http.guard import PROBES, Guard
from ltserve.serving.http.openapi import document, takes
from ltserve.serving.http.origins import OriginPolicy
from ltserve.serving.http.replies import json_response
from ltserve.serving.lifecycle import Lifecycle


def create_app(lifecycle: Lifecycle, keys: Keys, request_log: RequestLog, origins: OriginPolicy) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.add_middleware(Guard, lifecycle=lifecycle, keys=keys, request_log=request_log, origins=origins)
    if origins.origins:  # outermost, since a browser's preflight request has no key
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins.origins, **everything)  # type: ignore[arg-type]
    generating = generation, chats, classification, responses, messages, inference
    for routes in (*generating, batches, files, finetuning, names, backup, dashboard):
        routes.add_routes(app, lifecycle)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(resources.model, lifecycle.catalog.cards()))})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request) -> Response:
        return json_response(resources.model(lifecycle.catalog.card(request.path_params["name"])))

    @app.post("/tokenize", **takes(TokenizeParams))
    async def tokenize(request: Request) -> Response:
        return json_response(await lifecycle.catalog.tokenize(parse(request.state.body, TokenizeParams)))

    @app.post("/detokenize", **takes(DetokenizeParams))
    async def detokenize(request: Request) -> Response:
        params = parse(request.state.body, DetokenizeParams)
        return json_response({"prompt": await lifecycle.catalog.find(params.model, LanguageService).detokenize(params)})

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

    @app.get("/profile", **takes(query=["kernels"]))
    async def profile(request: Request) -> Response:
        kernels = request.query_params.get("kernels") == "true"
        return json_response(await lifecycle.catalog.monitor.snapshot(kernels=kernels))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(document(app, PROBES))

    return app


async def _no_route(request: Request, error: HTTPException) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}"
    return error_response(HTTPException(error.status_code, message, error.headers), request.scope["path"])
