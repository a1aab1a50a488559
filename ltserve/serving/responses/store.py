"""Stored responses. Each has its whole conversation, so it outlives the deletion of those before it."""

import time
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import msgspec
from msgspec import Struct

from ltserve.serving.responses.output import owner_of
from ltserve.serving.responses.params import Item
from ltserve.serving.storage.store import DataStore, erasable
from ltserve.spec.errors import NotFound

MOST_KEPT = 100_000


class StoredResponse(Struct, frozen=True):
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


@dataclass(eq=False)
class ResponseContext:
    """What a response in the making was given."""

    earlier: list[Item]  # the conversation so far
    items: list[Item]  # the request's own, with each reference replaced by the item that it names
    sources: set[str]
    deleted: bool = False  # one of its sources has since been deleted, with all that was made from it


class ResponseStore:
    def __init__(self, store: DataStore, days: float) -> None:
        self._store, self._seconds = store, days * 24 * 3600
        self._in_flight: WeakSet[ResponseContext] = WeakSet()  # only the store's thread adds to it or goes through it

    async def put(self, kept: StoredResponse, context: ResponseContext) -> bool:
        """Returns whether it was stored."""

        def put() -> bool:
            if context.deleted:
                return False
            store, json = self._store, erasable(msgspec.json.encode(kept))
            store.claim(len(json), in_database=True)
            values = kept.response["id"], int(time.time()), " ".join(kept.sources), json
            row = store.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", *values).lastrowid
            store.execute("DELETE FROM responses WHERE rowid <= ? - ?", row, MOST_KEPT)
            return True

        return await self._store.run(put)

    async def get(self, response_id: str) -> StoredResponse:
        return await self._store.run(lambda: self._read(response_id, "response_id"))

    async def resolve(self, previous: str | None, items: list[Item], file: str | None) -> ResponseContext:
        """`file` is the batch's, if the request is one of its lines."""
        wanted = {owner_of(item.id or ""): "input" for item in items if item.type == "item_reference"}
        wanted |= {previous: "previous_response_id"} if previous else {}

        def resolve() -> ResponseContext:
            read = {key: self._read(key, param) for key, param in wanted.items()}
            found = {item.id: item for kept in read.values() for item in kept.conversation}
            if lacking := [item.id for item in items if item.type == "item_reference" and item.id not in found]:
                raise NotFound(f"There is no stored item {lacking[0]!r:.200}", param="input")
            context = ResponseContext(
                read[previous].conversation if previous else [],
                [found[item.id] if item.type == "item_reference" else item for item in items],
                set(read).union([file] if file else [], *(kept.sources for kept in read.values())),
            )
            self._in_flight.add(context)
            return context

        return await self._store.run(resolve) if wanted or file else ResponseContext([], items, set())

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
        for context in self._in_flight:
            context.deleted |= source in context.sources

    def expire(self) -> int:
        """On the store's thread. Returns how many did."""
        return self._store.execute("DELETE FROM responses WHERE created_at < ?", time.time() - self._seconds).rowcount

    def _read(self, response_id: str, param: str) -> StoredResponse:
        query = "SELECT json FROM responses WHERE id = ? AND created_at >= ?"
        for (row,) in self._store.execute(query, response_id, time.time() - self._seconds).fetchall():
            return msgspec.json.decode(row, type=StoredResponse)
        raise NotFound(f"There is no stored response {response_id!r:.200}", param=param, code="response_not_found")
