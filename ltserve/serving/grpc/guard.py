"""What every call passes on its way to a method: the key, admission and its size; and every failure as a status."""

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
from ltserve.serving.generation.bodies import BODY_SECONDS, MAX_BODY_BYTES
from ltserve.serving.grpc.messages import POOL, message_class
from ltserve.serving.lifecycle import Lifecycle
from ltserve.spec import errors

UNREAD_SECONDS = 120

Context = grpc.aio.ServicerContext[bytes, bytes]
log = logging.getLogger("ltserve")

# The first that fits.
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
_MAX_DETAILS = 2000  # bytes; they travel escaped in a header, and clients refuse over 8 KiB of those


class RpcCall:
    def __init__(self, context: Context, request_class: Any, most: int) -> None:
        self._context, self._request_class, self._most = context, request_class, most

    async def read(self, seconds: int = BODY_SECONDS) -> Any:
        """The next message, or None once the client has sent its last."""
        async with asyncio.timeout(seconds):
            data = await self._context.read()
        if not isinstance(data, bytes):
            return None
        if len(data) > self._most:
            raise errors.TooLarge(f"The message has {len(data)} bytes; the limit is {self._most}")
        try:
            return self._request_class.FromString(data)
        except DecodeError:
            raise errors.InvalidRequest(f"The message is not a valid {self._request_class.DESCRIPTOR.name}") from None

    async def send(self, message: Message) -> None:
        async with asyncio.timeout(UNREAD_SECONDS):
            await self._context.write(message.SerializeToString())


@dataclass(frozen=True)
class RpcMethod:
    """By default it needs the admin key, and is refused while the server starts and drains."""

    run: Callable[[Any, RpcCall], Awaitable[Message | None]]  # gets the first request; returns the last reply, if any
    inference: bool = False  # the API key opens it too
    keyless: bool = False
    probe: bool = False  # it answers at any time, and a drain does not wait for it
    most_bytes: int = MAX_BODY_BYTES


def handlers(
    service: str, methods: dict[str, RpcMethod], lifecycle: Lifecycle, keys: Keys, request_log: RequestLog
) -> dict[str, Any]:
    """All are streams to grpc, which the wire does not show. So no message is taken in before its key is checked."""

    def guarded(name: str, method: RpcMethod, request_class: Any) -> Any:
        async def handle(_: object, context: Context) -> None:
            given, code = {key: str(value) for key, value in context.invocation_metadata() or ()}, StatusCode.CANCELLED
            REQUEST_CONTEXT.set(caller := RequestContext.of(given.get("x-request-id"), _address(context.peer())))
            try:
                context.set_trailing_metadata((("x-request-id", caller.id),))
                if not method.keyless:
                    keys.check(given.get("authorization", "").encode(errors="replace"), inference=method.inference)
                with nullcontext() if method.probe else lifecycle.admit():
                    call = RpcCall(context, request_class, method.most_bytes)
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
                    request_log.record(caller, "grpc", f"{service}/{name}", code.name, given.get("traceparent"))

        return grpc.stream_stream_rpc_method_handler(handle)

    described = POOL.FindServiceByName(service).methods_by_name
    return {
        name: guarded(name, method, message_class(described[name].input_type.full_name))
        for name, method in methods.items()
    }


def _address(peer: str) -> str:
    """From such as `ipv4:127.0.0.1:5000`, as HTTP has it."""
    return unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")


def _status(error: Exception) -> tuple[StatusCode, str]:
    if isinstance(error, TimeoutError):
        return StatusCode.DEADLINE_EXCEEDED, "The client stopped sending or reading"
    if isinstance(error, grpc.aio.InternalError):  # how a write fails when the client has just left
        return StatusCode.CANCELLED, "The client has left"
    if code := next((code for kind, code in _CODES.items() if isinstance(error, kind)), None):
        return code, str(error)
    log.error("The request %s failed unexpectedly", current().id, exc_info=error)
    return StatusCode.INTERNAL, "Internal error; the server's log has the details"
