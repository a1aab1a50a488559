"""Stored responses. Each has its whole conversation, so it outlives the deletion of those before it."""

import time
from typing import Any

import msgspec
from msgspec import Struct

from ltserve.serving.data.store import Store, erasable
from ltserve.serving.responses.output import owner_of
from ltserve.serving.responses.params import Item
from ltserve.spec.errors import NotFound

MOST_KEPT = 100_000


class Kept(Struct, frozen=True):
    response: dict[str, Any]
    inputs: list[Item]
    sources: set[str]  # the responses, and the batches' files, whose text it has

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
    def __init__(self, store: Store, days: float) -> None:
        self._store, self._seconds = store, days * 24 * 3600

    async def put(self, kept: Kept) -> None:
        def put() -> None:
            store, json = self._store, erasable(msgspec.json.encode(kept))
            store.claim(len(json), in_database=True)
            values = kept.response["id"], int(time.time()), " ".join(kept.sources), json
            row = store.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", *values).lastrowid
            store.execute("DELETE FROM responses WHERE rowid <= ? - ?", row, MOST_KEPT)

        await self._store.run(put)

    async def get(self, response_id: str, param: str = "response_id") -> Kept:
        def get() -> Kept:
            query = "SELECT json FROM responses WHERE id = ? AND created_at >= ?"
            for (row,) in self._store.execute(query, response_id, time.time() - self._seconds).fetchall():
                return msgspec.json.decode(row, type=Kept)
            raise NotFound(f"There is no stored response {response_id!r:.200}", param=param, code="response_not_found")

        return await self._store.run(get)

    async def resolve(self, previous: str | None, items: list[Item]) -> tuple[list[Item], list[Item], set[str]]:
        """The conversation so far; `items`, with each reference as the item that it names; and the sources of both."""
        wanted = {owner_of(item.id or ""): "input" for item in items if item.type == "item_reference"}
        wanted |= {previous: "previous_response_id"} if previous else {}
        read = {key: await self.get(key, param) for key, param in wanted.items()}
        found = {item.id: item for kept in read.values() for item in kept.conversation}
        if lacking := [item.id for item in items if item.type == "item_reference" and item.id not in found]:
            raise NotFound(f"There is no stored item {lacking[0]!r:.200}", param="input")
        return (
            read[previous].conversation if previous else [],
            [found[item.id] if item.type == "item_reference" else item for item in items],
            set(read).union(*(kept.sources for kept in read.values())),
        )

    async def delete(self, response_id: str, *, cascade: bool) -> None:
        """`cascade` takes those that continued it too."""

        def delete() -> None:
            if cascade:
                self.drop_made_from(response_id)
            self._store.execute("DELETE FROM responses WHERE id = ?", response_id)
            self._store.scrub()

        await self.get(response_id)
        await self._store.run(delete)

    def drop_made_from(self, source: str) -> None:
        """On the store's thread."""
        self._store.execute("DELETE FROM responses WHERE instr(sources, ?)", source)

    def expire(self) -> int:
        """On the store's thread. Returns how many did."""
        return self._store.execute("DELETE FROM responses WHERE created_at < ?", time.time() - self._seconds).rowcount
