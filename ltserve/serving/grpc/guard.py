"""Wraps every gRPC method: checks the key, admission and message size, and turns errors into status codes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from ltserve.monitoring.request_context import REQUEST_CONTEXT, RequestContext, current
from ltserve.monitoring.request_log import RequestLog
from ltserve.serving.access import Keys
from ltserve.serving.grpc.messages import POOL, message_class
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.limits import BODY_SECONDS, MAX_BODY_BYTES
from ltserve.spec import errors

SEND_SECONDS = 120

Context = grpc.aio.ServicerContext[bytes, bytes]
log = logging.getLogger("ltserve")

# The first matching class wins, so subclasses come first.
_CODES: dict[type[Exception], StatusCode] = {
    errors.NotFound: StatusCode.NOT_FOUND,
    errors.InvalidRequest: StatusCode.INVALID_ARGUMENT,
    errors.Unauthenticated: StatusCode.UNAUTHENTICATED,
    errors.Forbidden: StatusCode.PERMISSION_DENIED,
    errors.TooLarge: StatusCode.RESOURCE_EXHAUSTED,
    errors.Overloaded: StatusCode.RESOURCE_EXHAUSTED,
    errors.StorageFailed: StatusCode.RESOURCE_EXHAUSTED,
    errors.TimedOut: StatusCode.DEADLINE_EXCEEDED,
    errors.Unavailable: StatusCode.UNAVAILABLE,
    errors.LtserveError: StatusCode.INTERNAL,
}
_MAX_DETAILS = 2000  # bytes; details are sent escaped in a header, and clients refuse over 8 KiB of headers


class RpcCall:
    def __init__(self, context: Context, request_class: Any, max_bytes: int) -> None:
        self._context, self._request_class, self._max_bytes = context, request_class, max_bytes

    async def read(self, seconds: int = BODY_SECONDS) -> Any:
        """Return the next message, or None once the client has sent its last."""
        async with asyncio.timeout(seconds):
            data = await self._context.read()
        if not isinstance(data, bytes):
            return None
        if len(data) > self._max_bytes:
            raise errors.TooLarge(f"The message has {len(data)} bytes; the limit is {self._max_bytes}")
        try:
            return self._request_class.FromString(data)
        except DecodeError:
            raise errors.InvalidRequest(f"The message is not a valid {self._request_class.DESCRIPTOR.name}") from None

    async def send(self, message: Message) -> None:
        async with asyncio.timeout(SEND_SECONDS):
            await self._context.write(message.SerializeToString())


@dataclass(frozen=True)
class RpcMethod:
    """A handler and its access rules. By default it needs the admin key and is refused while starting or draining."""

    run: Callable[[Any, RpcCall], Awaitable[Message | None]]  # gets the first request; returns the last reply, if any
    inference: bool = False  # the API key is enough
    keyless: bool = False
    probe: bool = False  # it answers at any time, and a drain does not wait for it
    max_bytes: int = MAX_BODY_BYTES


def handlers(
    service: str, methods: dict[str, RpcMethod], lifecycle: Lifecycle, keys: Keys, request_log: RequestLog
) -> dict[str, Any]:
    """Register every method as a stream, which is the same on the wire, so the key is checked before any read."""

    def guarded(name: str, method: RpcMethod, request_class: Any) -> Any:
        async def handle(_: object, context: Context) -> None:
            headers = {key: str(value) for key, value in context.invocation_metadata() or ()}
            code = StatusCode.CANCELLED
            REQUEST_CONTEXT.set(caller := RequestContext.of(headers.get("x-request-id"), _address(context.peer())))
            try:
                context.set_trailing_metadata((("x-request-id", caller.id),))
                if not method.keyless:
                    keys.check(headers.get("authorization", "").encode(errors="replace"), inference=method.inference)
                with nullcontext() if method.probe else lifecycle.admit():
                    call = RpcCall(
                        context, request_class, max(method.max_bytes, method.inference * lifecycle.inference_bytes)
                    )
                    if (request := await call.read()) is None:
                        raise errors.InvalidRequest("The call has no message")
                    if (reply := await method.run(request, call)) is not None:
                        await call.send(reply)
                code = StatusCode.OK
            except Exception as error:
                if not context.done() and not context.cancelled():
                    code, details = _status(error)
                    context.set_code(code)
                    context.set_details(details.encode(errors="replace")[:_MAX_DETAILS].decode(errors="ignore"))
                    caller.error = code.name
            finally:
                if not method.probe:
                    request_log.record(caller, "grpc", f"{service}/{name}", code.name, headers.get("traceparent"))

        return grpc.stream_stream_rpc_method_handler(handle)

    described = POOL.FindServiceByName(service).methods_by_name
    return {
        name: guarded(name, method, message_class(described[name].input_type.full_name))
        for name, method in methods.items()
    }


def _address(peer: str) -> str:
    """Extract the bare address, as HTTP logs it, from a peer such as `ipv4:127.0.0.1:5000`."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


def _status(error: Exception) -> tuple[StatusCode, str]:
    if isinstance(error, TimeoutError):
        return StatusCode.DEADLINE_EXCEEDED, "The client stopped sending or reading"
    if isinstance(error, grpc.aio.InternalError):  # a write raises this if the client has just disconnected
        return StatusCode.CANCELLED, "The client has left"
    if code := next((code for kind, code in _CODES.items() if isinstance(error, kind)), None):
        return code, str(error)
    log.error("The request %s failed unexpectedly", current().id, exc_info=error)
    return StatusCode.INTERNAL, "Internal error; the server's log has the details"
