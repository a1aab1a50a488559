"""The routes for batches."""

from typing import Literal

from fastapi import FastAPI, Request, Response

from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.params import Metadata, Params
from ltserve.serving.http import listings, resources
from ltserve.serving.http.openapi import takes
from ltserve.serving.http.replies import json_response
from ltserve.serving.lifecycle import Lifecycle


class NewBatch(Params, frozen=True, kw_only=True):
    model: None = None  # each line names its own
    input_file_id: str
    endpoint: Literal["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/embeddings"]
    completion_window: Literal["24h"]
    metadata: Metadata | None = None


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    @app.post("/v1/batches", **takes(NewBatch))
    async def create_batch(request: Request) -> Response:
        params = parse(request.state.body, NewBatch)
        batch = await lifecycle.workspace.batches.create(params.input_file_id, params.endpoint, params.metadata)
        return json_response(resources.batch(batch))

    @app.get("/v1/batches", **takes(query=("after", "limit")))
    async def list_batches(request: Request) -> Response:
        return listings.page(request, lifecycle.workspace.batches.all()[::-1], resources.batch, 20)

    @app.get("/v1/batches/{id}")
    async def get_batch(request: Request) -> Response:
        return json_response(resources.batch(lifecycle.workspace.batches.get(request.path_params["id"])))

    @app.post("/v1/batches/{id}/cancel")
    async def cancel_batch(request: Request) -> Response:
        return json_response(resources.batch(await lifecycle.workspace.batches.cancel(request.path_params["id"])))
