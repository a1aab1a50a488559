"""What every request passes on its way to a route: the key, admission, the body's limits, and a watch on the client."""

import asyncio
import hmac

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ltserve.serving.http.errors import error_response
from ltserve.serving.lifecycle import Lifecycle
from ltserve.serving.race import race

PROBES = frozenset({"/health", "/live", "/metrics"})  # need no key, and answer while the server starts and drains
MAX_BODY_BYTES = 8 << 20
BODY_SECONDS = 60


class Guard:
    """ASGI middleware. Routes find the body in `request.state.body`, and are cancelled if their client leaves."""

    def __init__(self, app: ASGIApp, lifecycle: Lifecycle, api_key: str | None) -> None:
        self._app = app
        self._lifecycle = lifecycle
        self._key = None if api_key is None else api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] in PROBES:
                await self._app(scope, receive, send)
                return
            request = Request(scope, receive)
            self._check_key(request.headers)
            with self._lifecycle.admit():
                request.state.body = await _read_body(request)
                await race(self._app(scope, receive, send), _hang_up(receive))
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error)(scope, receive, send)

    def _check_key(self, headers: Headers) -> None:
        if self._key is None:
            return
        scheme, _, key = headers.get("authorization", "").encode("latin-1").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), self._key):
            raise HTTPException(
                401,
                "The API key is missing or wrong; send it as `Authorization: Bearer KEY`",
                {"www-authenticate": "Bearer"},
            )


async def _read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))
    except TimeoutError:
        raise HTTPException(408, f"The body did not arrive within {BODY_SECONDS} s", {"connection": "close"}) from None
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body has at least {size} bytes; the limit is {MAX_BODY_BYTES}")


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
