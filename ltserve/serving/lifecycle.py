"""Whether the service takes work, and how much it has in hand. Every protocol enters through here."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from ltserve.serving.service import Service
from ltserve.spec.errors import Unavailable


class Lifecycle:
    def __init__(self) -> None:
        self._service: Service | None = None
        self._draining = False
        self._calls = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def service(self) -> Service:
        if self._service is None:
            raise Unavailable("The server is starting: its model is not loaded yet")
        return self._service

    def open(self, service: Service) -> None:
        self._service = service

    def check_health(self) -> None:
        """Raise `Unavailable`, with the reason, unless a request would be served now."""
        if not self._open_service().engine.healthy:
            raise Unavailable("A worker is starting, or is making no progress")

    @contextmanager
    def admit(self) -> Iterator[Service]:
        """Spans one call, up to the last byte of its reply."""
        service = self._open_service()
        self._calls += 1
        self._idle.clear()
        try:
            yield service
        finally:
            self._calls -= 1
            if not self._calls:
                self._idle.set()

    async def drain(self) -> None:
        """Refuse new calls, and wait for those admitted, and for a running job to be saved."""
        self._draining = True
        if self._service:
            await self._service.runner.drain()
        await self._idle.wait()

    def _open_service(self) -> Service:
        if self._draining:
            raise Unavailable("The server is shutting down")
        return self.service
