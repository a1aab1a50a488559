"""Stored chat completions. They share the table of responses, and so their limits, expiry and erasure."""

import json
from contextlib import closing
from typing import Any

import msgspec
from msgspec import Struct

from ltserve.serving.responses.store import ResponseStore
from ltserve.serving.storage.store import DataStore, pad_for_erasure
from ltserve.spec.errors import NotFound

Json = dict[str, Any]

PAGE_BYTES = 4 << 20  # a page ends once it has so many, since a chat may hold images
_FIELDS = "CAST(responses.json AS TEXT), '$.completion"


class StoredChat(Struct, frozen=True):
    completion: Json  # with its `metadata`, and the request's tools and template options
    messages: list[Json]


class ChatStore:
    def __init__(self, store: DataStore, responses: ResponseStore) -> None:
        self._store, self._responses = store, responses

    async def put(self, chat: StoredChat, file: str | None) -> None:
        """For a line of a batch, `file` is the input file's id."""
        await self._store.run(lambda: self._responses.insert(chat.completion["id"], chat, [file] if file else []))

    async def get(self, chat_id: str) -> StoredChat:
        return await self._store.run(lambda: self._read(chat_id))

    async def relabel(self, chat_id: str, metadata: dict[str, str]) -> StoredChat:
        def relabel() -> StoredChat:
            (chat := self._read(chat_id)).completion["metadata"] = metadata
            row = pad_for_erasure(msgspec.json.encode(chat))
            self._store.reserve(len(json.dumps(metadata)), in_database=True)
            self._store.execute("UPDATE responses SET json = ? WHERE id = ?", row, chat_id)
            self._store.truncate_wal()
            return chat

        return await self._store.run(relabel)

    async def delete(self, chat_id: str) -> None:
        await self.get(chat_id)
        await self._store.run(lambda: self._responses.erase(chat_id))

    async def page(
        self, model: str | None, metadata: dict[str, str], after: str | None, limit: int, *, oldest_first: bool
    ) -> tuple[list[StoredChat], bool]:
        """Up to `limit` completions of that model that have all of that metadata, and whether there are more."""
        query = f"""
            SELECT json FROM responses
            WHERE id GLOB 'chatcmpl-*' AND created_at >= ?1 AND (?2 IS NULL OR id {">" if oldest_first else "<"} ?2)
                AND (?3 IS NULL OR json_extract({_FIELDS}.model') = ?3)
                AND NOT EXISTS (
                    SELECT key, value FROM json_each(?4) EXCEPT SELECT key, value FROM json_each({_FIELDS}.metadata')
                )
            ORDER BY id {"ASC" if oldest_first else "DESC"}
        """

        def page() -> tuple[list[StoredChat], bool]:
            chats, size = list[StoredChat](), 0
            with closing(
                self._store.execute(query, self._responses.oldest_kept, after, model, json.dumps(metadata))
            ) as rows:
                for (row,) in rows:
                    if len(chats) == limit or size > PAGE_BYTES:
                        return chats, True
                    chats.append(msgspec.json.decode(row, type=StoredChat))
                    size += len(row)
            return chats, False

        return await self._store.run(page)

    def _read(self, chat_id: str) -> StoredChat:
        if chat_id.startswith("chatcmpl-") and (row := self._responses.row(chat_id)):
            return msgspec.json.decode(row, type=StoredChat)
        raise NotFound(f"There is no stored chat completion {chat_id!r:.200}", param="completion_id")
