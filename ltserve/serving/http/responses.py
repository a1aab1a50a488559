"""The routes for responses."""

from collections import deque

from fastapi import FastAPI, Request, Response
from msgspec.structs import replace

from ltserve.monitoring import request_context
from ltserve.serving.generation.language import LanguageService
from ltserve.serving.http import listings
from ltserve.serving.http.errors import describe
from ltserve.serving.http.events import Events, EventStream, named_event
from ltserve.serving.http.openapi import takes
from ltserve.serving.http.replies import json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.responses.output import ResponseBuilder, input_item_json, new_id
from ltserve.serving.responses.params import CHAT_PARAM_NAMES, ResponseParams
from ltserve.serving.responses.store import StoredResponse
from ltserve.serving.responses.tools import Toolset
from ltserve.spec.errors import InvalidRequest


async def create(lifecycle: Lifecycle, params: ResponseParams) -> Response:
    responses, service = lifecycle.workspace.responses, lifecycle.catalog.find(params.model, LanguageService)
    context = await responses.resolve(params.previous_response_id, params.items, request_context.current().file)
    tools = Toolset(params.tools)
    try:
        completion = await service.chat(params.as_chat(context.earlier + context.items, tools))
    except InvalidRequest as error:
        error.rename(CHAT_PARAM_NAMES)
        raise
    output = ResponseBuilder(params, tools, params.model or service.name, service.fingerprint(completion.adapter))

    async def end() -> None:
        """Finish and store the response. This precedes the last event, after which the client may fetch it."""
        output.end(completion.usage())
        if params.store:
            inputs = [replace(each, id=new_id(each.type, output.response["id"])) for each in context.items]
            stored = StoredResponse(output.response, context.earlier + inputs, context.sources)
            output.response["store"] = await responses.put(stored, context)

    async def stream(events: Events) -> None:
        with completion.start() as deltas:
            await events.begin()
            try:
                await events.send(b"".join(map(named_event, output.begin())))
                async for delta in deltas:
                    await events.send(b"".join(map(named_event, output.add(delta))))
                await end()
            except Exception as error:
                output.fail(describe(error)[1]["error"]["message"])
        await events.end(named_event(output.last_event()))

    if params.stream:
        return EventStream(stream)
    deque(output.add(*await completion.collect()), maxlen=0)  # builds the response, and discards its events
    await end()
    return json_response(output.response)


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    """Add the routes for stored responses. `create` is routed in `generation`, so that batches can call it too."""

    @app.get("/v1/responses/{id}")
    async def get_response(request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise InvalidRequest("A stored response cannot be streamed again", param="stream")
        return json_response((await lifecycle.workspace.responses.get(request.path_params["id"])).response)

    @app.delete("/v1/responses/{id}", **takes(query=["cascade"]))
    async def delete_response(request: Request) -> Response:
        response_id = request.path_params["id"]
        await lifecycle.workspace.responses.delete(response_id, cascade=listings.flag(request, "cascade"))
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @app.get("/v1/responses/{id}/input_items", **takes(query=("after", "limit", "order")))
    async def list_input_items(request: Request) -> Response:
        stored = await lifecycle.workspace.responses.get(request.path_params["id"])
        return listings.page(request, listings.ordered(request, stored.inputs), input_item_json, 20)
