"""Exports a server's stored chat completions as a training file."""

import json
from collections.abc import AsyncIterator
from typing import Any, BinaryIO

import msgspec

from ltserve.clients.http import HttpClient, Page
from ltserve.text.examples import MAX_MESSAGES
from ltserve.text.messages import Message

Json = dict[str, Any]


async def export(http: HttpClient, file: BinaryIO, model: str | None, metadata: dict[str, str]) -> tuple[int, int]:
    """Writes a line for each, oldest first. Returns how many it wrote, and how many cannot be trained on."""
    written = skipped = 0
    async for chat in _chats(http, model, metadata):
        if _is_trainable(chat):
            file.write(json.dumps(_line(chat, chat["choices"][0]["message"]), ensure_ascii=False).encode() + b"\n")
            written += 1
        else:
            skipped += 1
    return written, skipped


async def _chats(http: HttpClient, model: str | None, metadata: dict[str, str]) -> AsyncIterator[Json]:
    query = {f"metadata[{key}]": value for key, value in metadata.items()}
    query |= {"model": model or "", "messages": "true", "limit": "100"}
    while True:
        page = await http.json(Page[Json], "GET", "/v1/chat/completions", params=query)
        for chat in page.data:
            yield chat
        if not (page.has_more and page.data):
            return
        query["after"] = page.data[-1]["id"]


def _is_trainable(chat: Json) -> bool:
    choice, messages = chat["choices"][0], chat["messages"]
    is_whole = choice["finish_reason"] != "length" and not chat["continue_final_message"]
    is_empty = not (choice["message"]["content"] or "").strip() and "tool_calls" not in choice["message"]
    urls = (image.url for message in msgspec.convert(messages, list[Message]) for image in message.image_urls)
    return is_whole and not is_empty and len(messages) < MAX_MESSAGES and all(url.startswith("data:") for url in urls)


def _line(chat: Json, reply: Json) -> Json:
    """Only the reply is trained on, or a long conversation's first answers would count once for each later turn."""
    history = [each | {"weight": 0} if each["role"] == "assistant" else each for each in chat["messages"]]
    options = ["tools", "parallel_tool_calls"] * bool(chat["tools"])
    options += ["chat_template_kwargs"] * bool(chat["chat_template_kwargs"])
    return {"messages": [*history, reply]} | {name: chat[name] for name in options}
