"""Configures and runs uvicorn, with no timer while idle, and with time and size limits on every connection."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from ltserve.host import limits
from ltserve.serving.http.errors import error_response
from ltserve.serving.tls import Certificate

IDLE_SECONDS = 75  # longer than clients and load balancers keep a connection, so that they are the ones to close it
SEND_SECONDS = 120
FLUSH_SECONDS = 2
MAX_HEAD_BYTES = 64 << 10


@asynccontextmanager
async def listening(app: ASGIApp, listener: socket.socket, certificate: Certificate | None) -> AsyncIterator[None]:
    """Serve `app` within the block. `Server.serve` is not used: it takes the signals and wakes ten times a second."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit this. The kernel drops a client that stops reading, so no write needs a timer.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SEND_SECONDS * 1000)
    # Half of the file descriptors are left for gRPC, files and restarted workers.
    _Connection.max_connections = limits.claim_descriptors() // 2
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        proxy_headers=False,
        log_config=None,
        log_level="error",
        access_log=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=FLUSH_SECONDS,
        ssl_certfile=certificate.chain if certificate else None,
        ssl_keyfile=certificate.key if certificate else None,
    )
    config.load()
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    await server.startup([listener])
    try:
        yield
    finally:
        await server.shutdown()


class _Connection(HttpToolsProtocol):
    """Adds limits that uvicorn lacks: on connections, and on the time and size of a request's line and headers."""

    max_connections: int
    _head_bytes: int | None = None  # None unless a request's line and headers are arriving
    _head_deadline: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()
        if len(self.connections) > self.max_connections:
            self.connections.discard(self)
            self._refuse(429, f"The server has its limit of {self.max_connections} connections", {"retry-after": "1"})

    def connection_lost(self, exc: Exception | None) -> None:
        self._head_deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request line and headers are over {MAX_HEAD_BYTES} bytes")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._head_deadline.cancel()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._expect_head()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, msg, {})

    def _refuse(self, status: int, message: str, extra: dict[str, str]) -> None:
        response = error_response(HTTPException(status, message, {"connection": "close", **extra}))
        headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        self.transport.write(STATUS_LINE[status] + headers + b"\r\n" + response.body)
        self.transport.close()

    def _expect_head(self) -> None:
        self._head_deadline = self.loop.call_later(IDLE_SECONDS, self.transport.close)
