"""Stored responses. Each has its whole conversation, so it outlives the deletion of those before it."""

import time
from typing import Any

import msgspec
from msgspec import Struct

from ltserve.serving.data.store import Store
from ltserve.serving.responses.output import owner_of
from ltserve.serving.responses.params import Item
from ltserve.spec.errors import NotFound

KEPT_SECONDS = 30 * 24 * 3600  # as at OpenAI
MOST_KEPT = 100_000


class Kept(Struct, frozen=True):
    response: dict[str, Any]
    inputs: list[Item]

    @property
    def conversation(self) -> list[Item]:
        """Without a call that was cut off, whose arguments no template could take."""
        whole = [
            item
            for item in self.response["output"]
            if (item["type"], item["status"]) != ("function_call", "incomplete")
        ]
        return self.inputs + msgspec.convert(whole, list[Item])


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

    async def resolve(self, items: list[Item]) -> list[Item]:
        """Each reference becomes the output item that it names."""
        wanted = dict.fromkeys(owner_of(item.id or "") for item in items if item.type == "item_reference")
        found = {item.id: item for key in wanted for item in (await self.get(key, "input")).conversation}
        if lacking := [item.id for item in items if item.type == "item_reference" and item.id not in found]:
            raise NotFound(f"There is no stored item {lacking[0]!r:.200}", param="input")
        return [found[item.id] if item.type == "item_reference" else item for item in items]

    async def delete(self, response_id: str) -> None:
        await self.get(response_id)
        await self._store.run(lambda: self._store.execute("DELETE FROM responses WHERE id = ?", response_id))
