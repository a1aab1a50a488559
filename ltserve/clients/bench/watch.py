"""Recording a live server."""

import asyncio
from collections.abc import Awaitable
from typing import Any

import httpx
import msgspec

from ltserve.host.tasks import race
from ltserve.profiling import snapshot
from ltserve.profiling.recording import Recorder
from ltserve.profiling.snapshot import Snapshot
from ltserve.spec.errors import LtserveError

POLL_SECONDS = 0.25
REPLY_SECONDS = 30


class ProfileClient(httpx.AsyncClient):
    def __init__(self, url: str, key: str | None, *, proxies: bool = True) -> None:
        super().__init__(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=REPLY_SECONDS,
            trust_env=proxies,
        )

    async def ask(self, method: str, path: str, **arguments: Any) -> Any:
        try:
            reply = await self.request(method, path, **arguments)
            if not reply.is_success:
                raise LtserveError(f"{reply.url} answered {reply.status_code}: {reply.text:.500}")
            return reply.json()
        except (httpx.HTTPError, ValueError) as error:
            raise LtserveError(f"cannot read {path} at {self.base_url}: {str(error) or repr(error)}") from None

    async def snapshot(self, *, kernels: bool) -> Snapshot:
        fields = await self.ask("GET", "/profile", params={"kernels": kernels})
        try:
            if (version := msgspec.convert(fields, dict[str, Any]).get("format")) != snapshot.FORMAT:
                raise LtserveError(f"the server's profile has format {version!r:.20}, and ours is {snapshot.FORMAT}")
            return msgspec.convert(fields, Snapshot)
        except msgspec.ValidationError as error:
            raise LtserveError(f"{self.base_url} did not answer with a profile: {error}") from None


async def record(server: ProfileClient, meanwhile: Awaitable[object]) -> Recorder:
    recorder = Recorder()

    async def poll() -> None:
        await server.snapshot(kernels=True)  # starts the workers' logs, and drops what an earlier caller left there
        while True:
            recorder.add(await server.snapshot(kernels=True))
            await asyncio.sleep(POLL_SECONDS)

    await race(poll(), meanwhile)
    recorder.add(await server.snapshot(kernels=True))
    return recorder
