"""The front process from start to exit: the engine and the HTTP server on one event loop."""

import asyncio
import logging
import os
import signal
import socket
from concurrent.futures import Future
from contextlib import suppress

import uvloop

from ltserve.engine.engine import Engine
from ltserve.host.tasks import race
from ltserve.serving.http.app import create_app
from ltserve.serving.http.transport import listening
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.service import Service
from ltserve.serving.tuning.store import Store
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import ServerOptions
from ltserve.text.model import TemplateChoice

DRAIN_SECONDS = 25  # leaves time to exit within the 30 that Kubernetes allows by default

log = logging.getLogger("ltserve")


def serve(engine: Future[Engine], listener: socket.socket, options: ServerOptions) -> None:
    """Answer on `listener` until a signal has drained the server. Probes answer even while `engine` is pending."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the kernels
    uvloop.run(_Server(listener, options).run(engine))


class _Server:
    def __init__(self, listener: socket.socket, options: ServerOptions) -> None:
        # Read now, so that a mistake in them shows before a long compile.
        self._template = TemplateChoice.read(options.chat_template, options.template_date)
        for flag, key in ("--api-key", options.api_key), ("--admin-key", options.admin_key):
            if key == "":
                raise LtserveError(f"{flag} is empty; give a key, or leave the option out to serve without one")
        if options.admin_key and options.admin_key == options.api_key:
            raise LtserveError("--admin-key is the same as --api-key, so every client could train; choose another")
        self._store = Store(options.data_dir)
        self._listener = listener
        self._options = options
        self._lifecycle = Lifecycle()

    async def run(self, engine: Future[Engine]) -> None:
        signals = asyncio.Semaphore(0)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.release)
        # The engine stops first, so that the requests it fails can still tell their clients.
        async with listening(create_app(self._lifecycle, self._options), self._listener):
            await race(self._host(engine), self._drain_on(signals))

    async def _host(self, pending: Future[Engine]) -> None:
        engine = await asyncio.wrap_future(pending)
        await race(engine.run(), self._offer(engine))

    async def _offer(self, engine: Engine) -> None:
        # The tokenizer loads while the worker does.
        service = await asyncio.to_thread(Service, engine, self._store, self._template, self._options)
        await service.library.add_flagged()
        self._lifecycle.open(service)
        await engine.ready()
        host, port = self._listener.getsockname()[:2]
        log.info("Serving %s at http://%s:%d", service.name, f"[{host}]" if ":" in host else host, port)
        await service.runner.run()

    async def _drain_on(self, signals: asyncio.Semaphore) -> None:
        await signals.acquire()
        log.info("Shutting down: running requests have %d s to finish; a second signal ends them now", DRAIN_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                await race(self._lifecycle.drain(), signals.acquire())
