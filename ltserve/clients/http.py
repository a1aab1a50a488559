"""The HTTP client through which every command calls a server. It neither retries nor follows redirects."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import httpx
import msgspec

from ltserve.clients.terminal import escape_controls
from ltserve.spec.errors import LtserveError

IDLE_SECONDS = 300  # for a command that has no --timeout

T = TypeVar("T")


class Page(msgspec.Struct, Generic[T]):
    """A list in OpenAI's format."""

    data: list[T]
    has_more: bool = False


class ModelCard(msgspec.Struct):
    id: str
    kind: str = ""
    reads_images: bool = True  # other servers do not say, and will refuse an image if they cannot read it


class FileObject(msgspec.Struct):
    id: str
    filename: str


def name_path(name: str) -> str:
    """The route of a name. Dots are escaped too, or the name `..` would lead to another route."""
    return "/v1/names/" + quote(name, safe="").replace(".", "%2E")


class ConnectionFailed(LtserveError):
    """The server could not be reached, went silent, or closed the connection before its reply was complete."""


class ErrorReply(LtserveError):
    """The server replied with a status other than 2xx."""

    def __init__(self, path: str, reply: httpx.Response) -> None:
        reason = " ".join(reply.text.split())
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            reason = str(reply.json()["error"]["message"])
        super().__init__(f"HTTP {reply.status_code} from {path}: {escape_controls(reason[:1000])}")
        self.status, self.headers = reply.status_code, reply.headers


class HttpClient:
    """Calls the server at `url`, which may end in /v1, and raises an `LtserveError` for any failure."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        *,
        deadline: float | None = None,  # seconds for a whole request: the command's --timeout
        idle_timeout: float | None = None,  # seconds without progress
        max_connections: int | None = 100,
        max_keepalive: int | None = 20,
        use_proxies: bool = True,
    ) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise LtserveError("the API key has a character that cannot be sent, such as a line break")
        self.url, self._deadline = url, deadline
        try:
            base = httpx.URL(url.rstrip("/").removesuffix("/v1"))
            if base.scheme not in ("http", "https") or not base.host:
                raise LtserveError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000")
            if not 0 <= (base.port or 0) <= 65535:
                raise LtserveError(f"the port of {url} is not between 0 and 65535")
            self._httpx = httpx.AsyncClient(
                base_url=base,
                headers={"authorization": f"Bearer {api_key}"} if api_key else {},
                timeout=idle_timeout,
                limits=httpx.Limits(max_connections=max_connections, max_keepalive_connections=max_keepalive),
                trust_env=use_proxies,
            )
        except (httpx.InvalidURL, UnicodeError) as error:
            raise LtserveError(f"cannot connect to {url!r}: {error}") from None

    async def aclose(self) -> None:
        await self._httpx.aclose()

    @asynccontextmanager
    async def stream(self, method: str, path: str, **arguments: Any) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yields the body of a successful reply, in chunks as they arrive. `arguments` are passed to httpx."""
        try:
            async with asyncio.timeout(self._deadline), self._httpx.stream(method, path, **arguments) as reply:
                if not reply.is_success:
                    await reply.aread()
                    raise ErrorReply(path, reply)
                yield reply.aiter_bytes()
        except TimeoutError:
            if self._deadline is None:  # the caller's own, such as from writing to a network disk
                raise
            raise LtserveError(f"no complete reply from {path} within {self._deadline:g} s; raise --timeout") from None
        except httpx.RequestError as error:
            server = self._httpx.base_url.netloc.decode()
            raise ConnectionFailed(f"the request to {server}{path} failed: {str(error) or repr(error)}") from None
        except (httpx.InvalidURL, UnicodeError) as error:
            raise LtserveError(f"the request to {path} failed: {error}") from None

    async def read(self, method: str, path: str, **arguments: Any) -> bytes:
        async with self.stream(method, path, **arguments) as chunks:
            return b"".join([chunk async for chunk in chunks])

    async def json(self, kind: type[T], method: str, path: str, **arguments: Any) -> T:
        """Returns the reply, decoded as `kind`."""
        try:
            return msgspec.json.decode(await self.read(method, path, **arguments), type=kind)
        except msgspec.ValidationError as error:
            raise LtserveError(f"the reply from {path} has another form than expected: {error}") from None
        except (ValueError, RecursionError) as error:
            raise LtserveError(f"the reply from {path} is not JSON: {error}") from None

    async def models(self) -> list[ModelCard]:
        return (await self.json(Page[ModelCard], "GET", "/v1/models")).data
