"""The middleware that checks every request's origin, key, admission and body limits before its route runs."""

import asyncio
import re
from contextlib import nullcontext

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ltserve.data.records import MAX_FILE_BYTES
from ltserve.host.tasks import race
from ltserve.monitoring.request_context import REQUEST_CONTEXT, RequestContext
from ltserve.monitoring.request_log import RequestLog
from ltserve.serving.access import Keys
from ltserve.serving.http.errors import error_response, is_anthropic
from ltserve.serving.http.origins import OriginPolicy
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.limits import BODY_SECONDS, MAX_BODY_BYTES, MAX_TENSOR_BYTES
from ltserve.spec.errors import TooLarge

# These need no key, and answer while the server starts and drains. The dashboard shows no data without a key.
PROBES = frozenset({"/health", "/live", "/metrics", "/", "/dashboard"})
# The routes that the API key allows when an admin key is set. A new route needs the admin key until it is listed here.
INFERENCE = re.compile(
    r"POST /(v1/completions|v1/chat/completions|v1/responses|v1/embeddings|tokenize|detokenize|v2/models/.+/infer)"
    r"|POST /((v1/|v2/)?rerank|classify|v1/messages(/count_tokens)?)"
    r"|GET /(v1/models|v2)(/.*)?|GET /openapi\.json|(GET|DELETE) /v1/responses/.+"
    r"|(GET|POST|DELETE) /v1/chat/completions/.+"
)
KEYED_PROBES = re.compile(r"GET /v2/(health/live|health/ready|models/.+/ready)")
MAX_UPLOAD_BYTES = MAX_FILE_BYTES + (64 << 10)  # the file and its form
UPLOAD_SECONDS = 3600
CLIENT_CLOSED = 499  # nginx's status for a client that disconnected before the reply


class Guard:
    """ASGI middleware. Routes find the body in `request.state.body`, and are cancelled if the client disconnects.

    A file upload is not held in memory: its route reads it as it arrives.
    """

    def __init__(
        self, app: ASGIApp, lifecycle: Lifecycle, keys: Keys, request_log: RequestLog, origins: OriginPolicy
    ) -> None:
        self._app, self._lifecycle, self._keys, self._request_log = app, lifecycle, keys, request_log
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call, headers, status = f"{scope['method']} {scope['path']}", Headers(scope=scope), CLIENT_CLOSED
        REQUEST_CONTEXT.set(caller := RequestContext.of(headers.get("x-request-id"), (scope.get("client") or [""])[0]))

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                names = [b"x-request-id", b"request-id"] if is_anthropic(scope["path"]) else [b"x-request-id"]
                message = {**message, "headers": [*message["headers"], *((name, caller.id.encode()) for name in names)]}
            await send(message)

        try:
            await self._serve(call, headers, scope, receive, send_with_id)
        finally:
            is_poll = call == "GET /dashboard/state" and status not in (401, 403)  # each second, from each open page
            if scope["path"] not in PROBES and not KEYED_PROBES.fullmatch(call) and not is_poll:
                route = f"{scope['method']} {scope['route'].path_format}" if "route" in scope else None
                self._request_log.record(caller, "http", route, status, headers.get("traceparent"))

    async def _serve(self, call: str, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._origins.check(headers, scope["path"])
            if scope["path"] in PROBES:
                await self._app(scope, receive, send)
                return
            credentials = (headers.get(name, "").encode("latin-1") for name in ("authorization", "x-api-key"))
            self._keys.check(*credentials, inference=INFERENCE.fullmatch(call) is not None)
            with nullcontext() if KEYED_PROBES.fullmatch(call) else self._lifecycle.admit():
                if call == "POST /v1/files":
                    await self._app(scope, _bounded(receive, headers, MAX_UPLOAD_BYTES, UPLOAD_SECONDS), send)
                    return
                limit = self._lifecycle.inference_bytes if INFERENCE.fullmatch(call) else MAX_BODY_BYTES
                limit = MAX_TENSOR_BYTES if call.startswith("POST /v2/models/") else limit
                request = Request(scope, _bounded(receive, headers, limit, BODY_SECONDS))
                request.state.body = await request.body()
                await race(self._app(scope, receive, send), _wait_for_disconnect(receive))
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error, scope["path"])(scope, receive, send)


def _bounded(receive: Receive, headers: Headers, limit: int, seconds: int) -> Receive:
    size, deadline = 0, asyncio.get_running_loop().time() + seconds

    def check(size: int) -> None:
        if size > limit:
            raise TooLarge(f"The body has at least {size} bytes; the limit is {limit}")

    async def bounded() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, f"The body did not arrive within {seconds} s", {"connection": "close"}) from None
        check(size := size + len(message.get("body", b"")))
        return message

    check(int(headers.get("content-length", 0)))
    return bounded


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
