"""API key checks, shared by HTTP and gRPC."""

import hmac

from ltserve.spec.errors import Forbidden, LtserveError, Unauthenticated


class Keys:
    def __init__(self, api_key: str | None, admin_key: str | None) -> None:
        for flag, key in ("--api-key", api_key), ("--admin-key", admin_key):
            if key == "":
                raise LtserveError(f"{flag} is empty; give a key, or leave the option out to serve without one")
        if admin_key and admin_key == api_key:
            raise LtserveError("--admin-key is the same as --api-key, so every client could train; choose another")
        self._api_key, self._admin_key = api_key, admin_key
        self.required = bool(api_key or admin_key)

    def check(self, authorization: bytes, *, inference: bool) -> None:
        """Check the bearer token. If an admin key is set, the API key allows only inference calls."""
        scheme, _, given = authorization.partition(b" ")
        api, admin = (
            key is not None and scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), key.encode())
            for key in (self._api_key, self._admin_key)
        )
        if self.required and not (api or admin):
            raise Unauthenticated("The API key is missing or wrong; send it as `Authorization: Bearer KEY`")
        if self._admin_key and not (admin or inference):
            raise Forbidden("This route needs the admin key")
