"""Records the memory and kernel calls of a running server."""

import asyncio
from collections.abc import Awaitable
from contextlib import aclosing
from typing import Any

import msgspec

from ltserve.clients.http import HttpClient
from ltserve.host.tasks import race
from ltserve.profiling.recording import Recorder
from ltserve.profiling.snapshot import FORMAT, Snapshot
from ltserve.spec.errors import LtserveError

POLL_SECONDS = 0.25
REPLY_SECONDS = 30


def connect(url: str, key: str | None, *, use_proxies: bool = True) -> aclosing[HttpClient]:
    """Its connections are unlimited, or a large workload would both be capped and keep the poll waiting."""
    return aclosing(HttpClient(url, key, idle_timeout=REPLY_SECONDS, max_connections=None, use_proxies=use_proxies))


async def record(server: HttpClient, until: Awaitable[object]) -> Recorder:
    """Polls the server's profile until `until` finishes."""
    recorder = Recorder()

    async def poll() -> None:
        await _snapshot(server)  # starts the workers' kernel logs, and discards what an earlier caller left in them
        while True:
            recorder.add(await _snapshot(server))
            await asyncio.sleep(POLL_SECONDS)

    await race(poll(), until)
    recorder.add(await _snapshot(server))
    return recorder


async def _snapshot(server: HttpClient) -> Snapshot:
    fields = await server.json(dict[str, Any], "GET", "/profile", params={"kernels": True})
    try:
        if (version := fields.get("format")) != FORMAT:
            raise LtserveError(f"the server's profile has format {version!r:.20}, and this ltserve reads {FORMAT}")
        return msgspec.convert(fields, Snapshot)
    except msgspec.ValidationError as error:
        raise LtserveError(f"{server.url} did not answer with a profile: {error}") from None
