"""The routes for chat completions, and for those that are stored."""

from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from msgspec import Struct

from ltserve.monitoring import request_context
from ltserve.serving.generation import params as common
from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.language import LanguageService
from ltserve.serving.generation.params import Metadata, Params
from ltserve.serving.http import listings
from ltserve.serving.http.openapi import takes
from ltserve.serving.http.replies import ChatReply, Json, json_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.responses.chats import StoredChat
from ltserve.spec.errors import InvalidRequest

CHATS = "/v1/chat/completions"
_KEPT = "parallel_tool_calls", "continue_final_message"


class ChatParams(common.ChatParams, frozen=True, kw_only=True):  # OpenAPI shows this name
    store: bool = False
    metadata: Any = None  # proxies put anything here, so it is checked only if it is stored

    def checked_metadata(self) -> dict[str, str]:
        try:
            metadata: dict[str, str] = msgspec.convert(self.metadata or {}, Metadata)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"`metadata` cannot be stored: {error!s:.300}", param="metadata") from None
        return metadata


class NewMetadata(Params, frozen=True, kw_only=True):
    model: None = None
    metadata: Metadata | None = None


class _StoredMessage(Struct, frozen=True):
    id: str
    fields: Json


async def create(lifecycle: Lifecycle, params: ChatParams) -> Response:
    service = lifecycle.catalog.find(params.model, LanguageService)
    if not params.store:
        return await ChatReply(service, await service.chat(params)).response()
    kept = {name: getattr(params, name) for name in _KEPT} | {"metadata": params.checked_metadata()}
    completion = await service.chat(params)
    # An export must train on the prompt that the model saw.
    kept |= {"tools": params.prompt_tools or None, "chat_template_kwargs": completion.prompts[0].variables}

    async def keep(reply: Json) -> None:
        messages = [_given(message) for message in msgspec.to_builtins(params.messages)]
        await lifecycle.workspace.chats.put(StoredChat(reply | kept, messages), request_context.current().file)

    return await ChatReply(service, completion, keep).response()


def _given(message: Json) -> Json:
    return {name: value for name, value in message.items() if value is not None or name == "content"}


def add_routes(app: FastAPI, lifecycle: Lifecycle) -> None:
    """Add the routes for stored completions. `create` is routed in `generation`, so that batches can call it too."""

    @app.get(CHATS, **takes(query=("after", "limit", "order", "model", "messages")))
    async def list_chats(request: Request) -> Response:
        query, limit = request.query_params, listings.limit_of(request, 20)
        with_messages, oldest_first = listings.flag(request, "messages"), listings.is_ascending(request, "asc")
        wanted = query.get("model") or None, listings.metadata_of(request), query.get("after") or None
        found, has_more = await lifecycle.workspace.chats.page(*wanted, limit, oldest_first=oldest_first)
        items = [chat.completion | ({"messages": chat.messages} if with_messages else {}) for chat in found]
        return listings.listing(items, limit, has_more=has_more)

    @app.get(CHATS + "/{id}")
    async def get_chat(request: Request) -> Response:
        return json_response((await lifecycle.workspace.chats.get(request.path_params["id"])).completion)

    @app.post(CHATS + "/{id}", **takes(NewMetadata))
    async def update_chat(request: Request) -> Response:
        metadata = parse(request.state.body, NewMetadata).metadata or {}
        return json_response((await lifecycle.workspace.chats.relabel(request.path_params["id"], metadata)).completion)

    @app.delete(CHATS + "/{id}")
    async def delete_chat(request: Request) -> Response:
        await lifecycle.workspace.chats.delete(chat_id := request.path_params["id"])
        return json_response({"id": chat_id, "object": "chat.completion.deleted", "deleted": True})

    @app.get(CHATS + "/{id}/messages", **takes(query=("after", "limit", "order")))
    async def list_chat_messages(request: Request) -> Response:
        chat = await lifecycle.workspace.chats.get(chat_id := request.path_params["id"])
        messages = [_StoredMessage(f"{chat_id}-{i}", fields) for i, fields in enumerate(chat.messages)]
        return listings.page(request, listings.ordered(request, messages, "asc"), _message, 20)


def _message(message: _StoredMessage) -> Json:
    """As in OpenAI's API, `content` is only ever text, and parts have a field of their own."""
    parts = content if isinstance(content := message.fields["content"], list) else None
    return message.fields | {"id": message.id, "content": None if parts else content, "content_parts": parts}
