"""The front process from start to exit: the engine and the HTTP server on one event loop."""

import asyncio
import logging
import os
import signal
import socket
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import uvloop

from ltserve.engine.engine import Engine
from ltserve.serving.http.app import create_app
from ltserve.serving.http.transport import listening
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.race import race
from ltserve.serving.service import Service
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import ServerOptions

DRAIN_SECONDS = 25  # leaves time to exit within the 30 that Kubernetes allows by default

log = logging.getLogger("ltserve")


def serve(engine: Future[Engine], listener: socket.socket, options: ServerOptions) -> None:
    """Answer on `listener` until a signal has drained the server. Probes answer even while `engine` is pending."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the kernels
    uvloop.run(_Server(listener, options).run(engine))


class _Server:
    def __init__(self, listener: socket.socket, options: ServerOptions) -> None:
        # Read now, so that a mistake in them shows before a long compile.
        self._chat_template = None if options.chat_template is None else _read_template(options.chat_template)
        self._template_date = None if options.template_date is None else _parse_date(options.template_date)
        if options.api_key == "":
            raise LtserveError("--api-key is empty; give a key, or leave the option out to serve without one")
        self._listener = listener
        self._options = options
        self._lifecycle = Lifecycle()

    async def run(self, engine: Future[Engine]) -> None:
        signals = asyncio.Semaphore(0)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.release)
        # The engine stops first, so that the requests it fails can still tell their clients.
        async with listening(create_app(self._lifecycle, self._options.api_key), self._listener):
            await race(self._host(engine), self._drain_on(signals))

    async def _host(self, pending: Future[Engine]) -> None:
        engine = await asyncio.wrap_future(pending)
        await race(engine.run(), self._offer(engine))

    async def _offer(self, engine: Engine) -> None:
        service = await asyncio.to_thread(  # the tokenizer loads while the worker does
            Service,
            engine,
            name=self._options.served_model_name,
            chat_template=self._chat_template,
            template_date=self._template_date,
        )
        self._lifecycle.open(service)
        await engine.ready()
        host, port = self._listener.getsockname()[:2]
        log.info("Serving %s at http://%s:%d", service.name, f"[{host}]" if ":" in host else host, port)
        await asyncio.Event().wait()  # for as long as the engine runs

    async def _drain_on(self, signals: asyncio.Semaphore) -> None:
        await signals.acquire()
        log.info("Shutting down: running requests have %d s to finish; a second signal ends them now", DRAIN_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                await race(self._lifecycle.drain(), signals.acquire())


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LtserveError(f"--chat-template {path} cannot be read: {error}") from None


def _parse_date(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise LtserveError(f"--template-date {text!r} is not an ISO 8601 date; write it like 2025-01-31") from None
