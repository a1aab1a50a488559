"""Query parameters and pagination for the list routes."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import msgspec
from fastapi import Request, Response
from msgspec import Meta

from ltserve.serving.http.replies import Json, json_response
from ltserve.spec.errors import InvalidRequest

MAX_PAGE = 10_000


def flag(request: Request, name: str) -> bool:
    if (given := request.query_params.get(name, "false")) not in ("true", "false"):
        raise InvalidRequest(f"`{name}` is {given!r:.40}; use 'true' or 'false'", param=name)
    return given == "true"


def metadata_of(request: Request) -> dict[str, str]:
    return {key[9:-1]: value for key, value in request.query_params.items() if key.startswith("metadata[")}


def is_ascending(request: Request, default: str) -> bool:
    if (order := request.query_params.get("order", default)) not in ("asc", "desc"):
        raise InvalidRequest(f"`order` is {order!r:.40}; use 'asc' or 'desc'", param="order")
    return order == "asc"


def ordered(request: Request, oldest_first: Sequence[Any], default: str = "desc") -> Sequence[Any]:
    return oldest_first if is_ascending(request, default) else oldest_first[::-1]


def page(request: Request, rows: Sequence[Any], describe: Callable[[Any], Json], default: int) -> Response:
    first, limit = 0, limit_of(request, default)
    if after := request.query_params.get("after"):
        first = next((i for i, row in enumerate(rows, 1) if row.id == after), 0)
        if not first:
            raise InvalidRequest(f"`after` is {after!r:.200}, which this list does not have", param="after")
    return listing(list(map(describe, rows[first : first + limit + 1])), limit)


def listing(items: list[Json], limit: int, *, has_more: bool = False) -> Response:
    """Return one page. An item beyond `limit` also sets `has_more`."""
    data = items[:limit]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {"first_id": None, "last_id": None}
    return json_response({"object": "list", "data": data, "has_more": has_more or len(items) > limit, **ends})


def limit_of(request: Request, default: int) -> int:
    given = request.query_params.get("limit", default)
    try:
        limit: int = msgspec.convert(given, Annotated[int, Meta(ge=1, le=MAX_PAGE)], strict=False)
    except msgspec.ValidationError:
        raise InvalidRequest(f"`limit` is {given!r:.40}; use an integer from 1 to {MAX_PAGE}", param="limit") from None
    return limit
