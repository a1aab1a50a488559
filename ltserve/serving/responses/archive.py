"""Stored responses. Each has its whole conversation, so it outlives the deletion of those before it."""

import time
from typing import Any

import msgspec
from msgspec import Struct

from ltserve.serving.data.store import Store
from ltserve.serving.responses.params import Item
from ltserve.spec.errors import NotFound

KEPT_SECONDS = 30 * 24 * 3600  # as at OpenAI
MOST_KEPT = 100_000


class Kept(Struct, frozen=True):
    response: dict[str, Any]
    inputs: list[Item]

    @property
    def conversation(self) -> list[Item]:
        return self.inputs + msgspec.convert(self.response["output"], list[Item])


class Archive:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def put(self, kept: Kept) -> None:
        def put() -> None:
            key, now, store = kept.response["id"], int(time.time()), self._store
            row = store.execute("INSERT INTO responses VALUES (?, ?, ?)", key, now, msgspec.json.encode(kept)).lastrowid
            store.execute("DELETE FROM responses WHERE created_at < ?", now - KEPT_SECONDS)
            store.execute("DELETE FROM responses WHERE rowid <= ? - ?", row, MOST_KEPT)

        await self._store.run(put)

    async def get(self, response_id: str, param: str = "response_id") -> Kept:
        def get() -> Kept:
            query = "SELECT json FROM responses WHERE id = ? AND created_at >= ?"
            for (row,) in self._store.execute(query, response_id, time.time() - KEPT_SECONDS).fetchall():
                return msgspec.json.decode(row, type=Kept)
            raise NotFound(f"There is no stored response {response_id!r:.200}", param=param, code="response_not_found")

        return await self._store.run(get)

    async def delete(self, response_id: str) -> None:
        await self.get(response_id)
        await self._store.run(lambda: self._store.execute("DELETE FROM responses WHERE id = ?", response_id))
