"""The front process (the API server): it runs the engines, HTTP and gRPC on one event loop."""

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import uvloop

from ltserve.engine.runtimes import Runtime
from ltserve.host.tasks import race
from ltserve.monitoring.request_log import RequestLog
from ltserve.serving.access import Keys
from ltserve.serving.batches.runner import BatchRunner
from ltserve.serving.catalog import Catalog
from ltserve.serving.grpc import transport as grpc
from ltserve.serving.hosting import Hosting
from ltserve.serving.http import generation
from ltserve.serving.http import transport as http
from ltserve.serving.http.app import create_app
from ltserve.serving.http.origins import OriginPolicy
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.tls import Certificate
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import ServerOptions

log = logging.getLogger("ltserve")


def serve(
    runtimes: Future[list[Runtime]], sources: Sequence[str], listener: socket.socket, options: ServerOptions
) -> None:
    """Serve on `listener` until a signal has drained the server. Health probes answer before `runtimes` are ready."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the kernels
    uvloop.run(_Server(sources, listener, options).run(runtimes))


class _Server:
    def __init__(self, sources: Sequence[str], listener: socket.socket, options: ServerOptions) -> None:
        if options.ssl_keyfile and not options.ssl_certfile:
            raise LtserveError("--ssl-keyfile needs --ssl-certfile")
        self._certificate = Certificate(options.ssl_certfile, options.ssl_keyfile) if options.ssl_certfile else None
        self._keys = Keys(options.api_key, options.admin_key)
        self._origins = OriginPolicy(options, keyless=not self._keys.required, address=listener.getsockname()[0])
        self._request_log = RequestLog(logged=options.log_requests, otlp_endpoint=options.otlp_traces_endpoint)
        self._hosting = Hosting(sources, options)
        self._listener, self._grpc_port = listener, options.grpc_port
        self._lifecycle, self._drain_seconds = Lifecycle(), options.drain_timeout

    async def run(self, runtimes: Future[list[Runtime]]) -> None:
        signals = asyncio.Semaphore(0)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, signals.release)
        host, port = self._listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        shared = self._lifecycle, self._keys, self._request_log
        # The engines stop before the listeners, so that the requests they abort can still send their errors.
        async with (
            http.listening(create_app(*shared, self._origins), self._listener, self._certificate),
            grpc.listening(*shared, host, self._grpc_port, self._certificate) as grpc_port,
        ):
            url = f"http{'s' if self._certificate else ''}://{host}:{port}"
            await race(self._host(runtimes, url, f"{host}:{grpc_port}"), self._drain_on(signals))

    async def _host(self, runtimes: Future[list[Runtime]], url: str, grpc_address: str) -> None:
        ready: asyncio.Future[Catalog] = asyncio.get_running_loop().create_future()

        async def run_batches() -> None:
            log.info("Serving %s at %s, and gRPC at %s", ", ".join((catalog := await ready).models), url, grpc_address)
            log.info("Dashboard: %s/dashboard", url)
            if workspace := catalog.workspace:
                answer = partial(generation.answer_batch_line, self._lifecycle)
                concurrency = workspace.service.engine.max_sequences
                await BatchRunner(workspace.batches, workspace.files, answer, concurrency).run()
            await asyncio.Event().wait()

        started = await asyncio.wrap_future(runtimes)
        await race(run_batches(), self._hosting.run(started, self._lifecycle.open, ready.set_result))

    async def _drain_on(self, signals: asyncio.Semaphore) -> None:
        await signals.acquire()
        seconds = self._drain_seconds
        log.info("Shutting down: running requests have %g s to finish; a second signal ends them now", seconds)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await race(self._lifecycle.drain(), signals.acquire())
