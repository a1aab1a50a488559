"""Blocks requests from other sites' web pages to a server that has no API key.

Any page can make its visitor's browser send requests to a server on loopback. By pointing its own domain at that
address (DNS rebinding), it can read the replies too. The `Origin` and `Host` headers reveal both attacks.
"""

import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers

from ltserve.spec.errors import Forbidden, LtserveError
from ltserve.spec.options import ServerOptions

ANY = "*"
_HOST = re.compile(r"(?:\[(?P<address>[\da-f:.]+)]|(?P<name>[\w.-]+?)\.?)(?::\d{0,5})?", re.ASCII)
_LOCAL_NAMES = {"localhost", "host.docker.internal"}  # nobody can register these


class OriginPolicy:
    def __init__(self, options: ServerOptions, *, keyless: bool = True, address: str = "127.0.0.1") -> None:
        """`address` is the one that the server listens on."""
        self.origins = [_parse_origin(each) for each in _split(options.allowed_origins)]
        hosts = {_parse_host(each) for each in _split(options.allowed_hosts)}
        self._hosts = hosts | _LOCAL_NAMES | {options.host.lower()}
        self._keyless = keyless
        # Off loopback, clients may use any host name, so it is checked only if --allowed-hosts is given.
        self._checks_host = bool(hosts) or (keyless and ipaddress.ip_address(address).is_loopback)

    def check(self, headers: Headers, path: str) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        known = not host or self._allows_host(host)
        # A browser always sends the first header. Over plain HTTP it never sends the second, as Node's `fetch` does.
        browser = "accept-language" in headers and "sec-fetch-mode" not in headers
        if not known and (self._checks_host or (self._keyless and browser)):
            raise Forbidden(f"The Host {host!r:.200} is not a name of this server; see --allowed-hosts")
        if not self._keyless or ANY in self.origins:
            return
        if origin is not None:
            same_origin = known and origin.lower() in (f"http://{host}", f"https://{host}")
            if not same_origin and origin.lower() not in self.origins:
                raise Forbidden(f"A page from {origin!r:.200} may not call this server; see --allowed-origins")
        # Images, scripts and links send no Origin. A link to the dashboard is harmless.
        elif headers.get("sec-fetch-site") in ("cross-site", "same-site") and path != "/dashboard":
            raise Forbidden("A page from another site may not call this server; see --allowed-origins")

    def _allows_host(self, host: str) -> bool:
        """Return whether `host` is allowed. An IP address always is, since only a name can be rebound."""
        if not (found := _HOST.fullmatch(host)):
            return ANY in self._hosts
        name = found["name"]
        if found["address"] or re.fullmatch(r"[\d.]+", name) or name.endswith(".localhost"):
            return True
        return not self._hosts.isdisjoint((name, ANY))


def _split(values: Sequence[str]) -> list[str]:
    return [each.lower() for value in values for each in value.replace(",", " ").split()]


def _parse_origin(text: str) -> str:
    """Normalize an origin to the form that a browser sends, with no path and no default port."""
    if text != ANY and not re.fullmatch(r"[a-z][a-z\d+.-]*://[^/?#@*]+/?", text):
        raise LtserveError(f"--allowed-origins has {text!r}; give an origin such as http://localhost:3000, or *")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.removesuffix("/"))


def _parse_host(text: str) -> str:
    if text == ANY:
        return text
    if not (found := _HOST.fullmatch(text)):
        raise LtserveError(f"--allowed-hosts has {text!r}; give a host name such as llm.example.com, or *")
    return found["name"] or found["address"]
