"""The server's state (starting, serving or draining) and its calls in flight. Every protocol enters through here."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from ltserve.serving.catalog import Catalog, no_model
from ltserve.serving.generation.language import LanguageService
from ltserve.serving.limits import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES
from ltserve.serving.workspace.workspace import Workspace
from ltserve.spec.errors import Unavailable


class Lifecycle:
    def __init__(self) -> None:
        self._catalog: Catalog | None = None
        self._draining = False
        self._in_flight = 0
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            raise Unavailable("The server is starting: its model is not loaded yet")
        return self._catalog

    @property
    def workspace(self) -> Workspace:
        if not self.catalog.workspace:
            raise no_model(LanguageService.kind)
        return self.catalog.workspace

    @property
    def inference_bytes(self) -> int:
        """The limit on the body of an inference request."""
        return MAX_IMAGE_BODY_BYTES if self._catalog and self._catalog.reads_images else MAX_BODY_BYTES

    def open(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def check_health(self, name: str | None = None) -> None:
        """Raise `Unavailable`, with the reason, unless a request for that model, or for any, would be served now."""
        catalog = self._serving_catalog()
        for model in catalog.models.values() if name is None else [catalog.named(name)]:
            if not model.engine.healthy:
                raise Unavailable("A worker is starting, or is making no progress")
        # Damage to a job's old models or checkpoints does not justify taking the replica out of service.
        if name is None and catalog.workspace and catalog.workspace.adapters.damage_reports(include_jobs=False):
            raise Unavailable("An adapter is damaged on this server's disk; /v1/names says which")

    def is_healthy(self, name: str | None = None) -> bool:
        try:
            self.check_health(name)
        except Unavailable:
            return False
        return True

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Count one call as in flight, up to the last byte of its reply. Refuse it while starting or draining."""
        self._serving_catalog()
        self._in_flight += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    async def drain(self) -> None:
        """Refuse new calls, then wait for a running job to be saved and for the calls in flight to finish."""
        self._draining = True
        if self._catalog and self._catalog.workspace:
            await self._catalog.workspace.runner.drain()
        await self._idle.wait()

    def _serving_catalog(self) -> Catalog:
        if self._draining:
            raise Unavailable("The server is shutting down")
        return self.catalog
