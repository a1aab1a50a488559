"""Stored responses. Each has its whole conversation, so it outlives the deletion of those before it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import msgspec
from msgspec import Struct

from ltserve.serving.responses.output import response_id_of
from ltserve.serving.responses.params import Item
from ltserve.serving.storage.store import DataStore, pad_for_erasure
from ltserve.spec.errors import NotFound

MAX_STORED = 100_000


class StoredResponse(Struct, frozen=True):
    response: dict[str, Any]
    inputs: list[Item]
    sources: set[str]  # ids of the responses and batch files whose text it contains

    @property
    def conversation(self) -> list[Item]:
        """The input and output items, less any truncated tool call, whose arguments no template could render."""
        output = self.response["output"]
        whole = [item for item in output if (item["type"], item["status"]) != ("function_call", "incomplete")]
        return self.inputs + msgspec.convert(whole, list[Item])


@dataclass(eq=False)
class ResponseContext:
    """The inputs of a response that is still being generated."""

    earlier: list[Item]  # the conversation so far
    items: list[Item]  # the request's own, with each reference replaced by the item that it names
    sources: set[str]
    deleted: bool = False  # a source has since been deleted with `cascade`, so this response must not be stored


class ResponseStore:
    """Its synchronous methods must be called on the store's thread."""

    def __init__(self, store: DataStore, days: float) -> None:
        self._store, self._seconds = store, days * 24 * 3600
        self._in_flight: WeakSet[ResponseContext] = WeakSet()  # modified and iterated only on the store's thread

    async def put(self, stored: StoredResponse, context: ResponseContext) -> bool:
        """Store a response unless one of its sources has been deleted, and return whether it was stored."""

        def put() -> bool:
            if not context.deleted:
                self.insert(stored.response["id"], stored, stored.sources)
            return not context.deleted

        return await self._store.run(put)

    async def get(self, response_id: str) -> StoredResponse:
        return await self._store.run(lambda: self._read(response_id, "response_id"))

    async def resolve(self, previous: str | None, items: list[Item], file: str | None) -> ResponseContext:
        """Load the previous response and the referenced items. For a line of a batch, `file` is the input file's id."""
        wanted = {response_id_of(item.id or ""): "input" for item in items if item.type == "item_reference"}
        wanted |= {previous: "previous_response_id"} if previous else {}

        def resolve() -> ResponseContext:
            read = {key: self._read(key, param) for key, param in wanted.items()}
            found = {item.id: item for stored in read.values() for item in stored.conversation}
            if missing := [item.id for item in items if item.type == "item_reference" and item.id not in found]:
                raise NotFound(f"There is no stored item {missing[0]!r:.200}", param="input")
            context = ResponseContext(
                read[previous].conversation if previous else [],
                [found[item.id] if item.type == "item_reference" else item for item in items],
                set(read).union([file] if file else [], *(stored.sources for stored in read.values())),
            )
            self._in_flight.add(context)
            return context

        return await self._store.run(resolve) if wanted or file else ResponseContext([], items, set())

    async def delete(self, response_id: str, *, cascade: bool) -> None:
        """Delete a response, and with `cascade` also the responses that continued it."""

        def delete() -> None:
            if cascade:
                self.delete_derived_from(response_id)
            self.erase(response_id)

        await self.get(response_id)
        await self._store.run(delete)

    @property
    def oldest_kept(self) -> float:
        return time.time() - self._seconds

    def insert(self, key: str, stored: Struct, sources: Iterable[str]) -> None:
        store, json = self._store, pad_for_erasure(msgspec.json.encode(stored))
        store.reserve(len(json), in_database=True)
        values = key, int(time.time()), " ".join(sources), json
        row = store.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", *values).lastrowid
        store.execute("DELETE FROM responses WHERE rowid <= ? - ?", row, MAX_STORED)

    def row(self, key: str) -> bytes | None:
        query = "SELECT json FROM responses WHERE id = ? AND created_at >= ?"
        return next((row for (row,) in self._store.execute(query, key, self.oldest_kept).fetchall()), None)

    def erase(self, key: str) -> None:
        self._store.execute("DELETE FROM responses WHERE id = ?", key)
        self._store.truncate_wal()

    def delete_derived_from(self, source: str) -> None:
        """Delete the responses that contain text from `source`."""
        self._store.execute("DELETE FROM responses WHERE instr(sources, ?)", source)
        for context in self._in_flight:
            context.deleted |= source in context.sources

    def expire(self) -> int:
        """Delete the expired responses and return their number."""
        return self._store.execute("DELETE FROM responses WHERE created_at < ?", self.oldest_kept).rowcount

    def _read(self, response_id: str, param: str) -> StoredResponse:
        if response_id.startswith("resp_") and (row := self.row(response_id)):
            return msgspec.json.decode(row, type=StoredResponse)
        raise NotFound(f"There is no stored response {response_id!r:.200}", param=param, code="response_not_found")
