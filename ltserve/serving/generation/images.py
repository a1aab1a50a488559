"""Gets the images of a request's messages: from data: URLs, or from the domains that the server may fetch from."""

import asyncio
from collections.abc import Collection, Sequence

import httpx

from ltserve.images import files
from ltserve.serving.generation.offload import INLINE_BYTES, Offload
from ltserve.serving.limits import MAX_IMAGE_BODY_BYTES
from ltserve.spec.errors import InvalidRequest
from ltserve.spec.images import ImageFile
from ltserve.text.messages import ImageUrl

FETCH_SECONDS = 10  # for all of a request's images
MAX_REDIRECTS = 5


class ImageLoader:
    def __init__(self, offload: Offload, allowed_domains: Collection[str]) -> None:
        self._offload = offload
        self._domains = {name.strip().lower() for given in allowed_domains for name in given.split(",")} - {""}

    async def load(self, images: Sequence[ImageUrl]) -> list[ImageFile]:
        files.check_count(len(images))
        fetched = await self._fetch_all({each.url for each in images if not files.is_data_url(each.url)})

        def read() -> list[ImageFile]:
            contents = (fetched[each.url] if each.url in fetched else files.from_data_url(each.url) for each in images)
            return files.checked([(data, each.detail == "low") for data, each in zip(contents, images, strict=True)])

        size = sum(len(fetched.get(each.url) or each.url) for each in images)
        return await self._offload.run(size + INLINE_BYTES, read)  # never inline: a small file may be a huge image

    async def _fetch_all(self, urls: set[str]) -> dict[str, bytes]:
        if not (allowed := {url: self._checked(url) for url in urls}):
            return {}
        fetched: dict[str, bytes] = {}
        try:
            # Building a client reads the system's certificates. A compressed body could grow past the limit unseen.
            client = await asyncio.to_thread(httpx.AsyncClient, headers={"accept-encoding": "identity"}, timeout=None)
            async with client, asyncio.timeout(FETCH_SECONDS):
                for url, target in allowed.items():
                    fetched[url] = await self._fetch(client, target)
                    if sum(map(len, fetched.values())) > MAX_IMAGE_BODY_BYTES:
                        raise _refusal(f"together they have over {MAX_IMAGE_BODY_BYTES} bytes, which is the limit")
        except TimeoutError:
            raise _refusal(f"they took over {FETCH_SECONDS} s") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise _refusal(f"{type(error).__name__}: {error!s:.200}") from None
        return fetched

    async def _fetch(self, client: httpx.AsyncClient, url: httpx.URL) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            async with client.stream("GET", url) as reply:
                if reply.next_request:
                    url = self._checked(reply.next_request.url)
                    continue
                if reply.status_code != httpx.codes.OK:
                    raise _refusal(f"{url.host} answered with HTTP {reply.status_code}")
                data = bytearray()
                async for piece in reply.aiter_raw():
                    data += piece
                    files.check_bytes(len(data))
                return bytes(data)
        raise _refusal(f"{url.host} redirected over {MAX_REDIRECTS} times")

    def _checked(self, url: str | httpx.URL) -> httpx.URL:
        try:
            scheme, host, port = (parsed := httpx.URL(url)).scheme, parsed.host, parsed.port
        except (httpx.InvalidURL, UnicodeError):
            scheme, host, port = "", "", None
        if scheme not in ("http", "https") or not 0 < (port or 80) < 65536:
            raise _refusal(f"{url!s:.60} is not a valid data:, http: or https: URL")
        if host not in self._domains:
            raise _refusal(f"{host!r:.100} is not among --allowed-media-domains; send the image as a data: URL")
        return parsed


def _refusal(reason: str) -> InvalidRequest:
    return InvalidRequest(f"The images cannot be fetched: {reason}", param="messages", code="invalid_image_url")
