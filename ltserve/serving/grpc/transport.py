"""Configures and runs grpcio's asyncio server."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from ltserve.monitoring.request_log import RequestLog
from ltserve.serving.access import Keys
from ltserve.serving.grpc import guard, inference, native, standard
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.limits import MAX_TENSOR_BYTES
from ltserve.serving.tls import Certificate
from ltserve.spec.errors import LtserveError
from ltserve.spec.options import GRPC_PORT

FLUSH_SECONDS = 2
_OPTIONS = {
    "grpc.so_reuseport": 0,  # otherwise two servers would share a port, each getting some of the calls
    "grpc.max_receive_message_length": MAX_TENSOR_BYTES,
    "grpc.keepalive_time_ms": 60_000,  # detects a client that vanished without closing its connection
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,  # keeps clients that ping during a long prefill
}

log = logging.getLogger("ltserve")


@asynccontextmanager
async def listening(
    lifecycle: Lifecycle,
    keys: Keys,
    request_log: RequestLog,
    host: str,
    port: int | None,
    certificate: Certificate | None,
) -> AsyncIterator[int]:
    """Serve gRPC for the duration of the block, and yield the bound port."""
    server = grpc.aio.server(options=list(_OPTIONS.items()))
    services = native.services(lifecycle) | inference.services(lifecycle)
    for name, methods in (services | standard.services(lifecycle, services)).items():
        handlers = guard.handlers(name, methods, lifecycle, keys, request_log)
        # Reflection's v1 is v1alpha under a new name.
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(each, handlers) for each in {name, name.replace("v1alpha", "v1")}]
        )

    def bind(port: int) -> int | None:
        try:
            if not certificate:
                return server.add_insecure_port(f"{host}:{port}")
            pair = certificate.key.read_bytes(), certificate.chain.read_bytes()
            return server.add_secure_port(f"{host}:{port}", grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            return None

    bound = bind(GRPC_PORT if port is None else port)
    if not bound and port is None and (bound := bind(0)):
        log.warning("Port %d is taken, so gRPC listens on %d; see --grpc-port", GRPC_PORT, bound)
    if not bound:
        raise LtserveError(f"cannot listen for gRPC on {host}:{port}; choose another --grpc-port, or 0 for a free one")
    await server.start()
    try:
        yield bound
    finally:
        await server.stop(FLUSH_SECONDS)
