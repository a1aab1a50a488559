"""Reads and validates a batch's input file."""

import codecs
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from ltserve.serving.limits import MAX_BODY_BYTES
from ltserve.serving.storage.records import LineError

MAX_LINES = 50_000  # as in OpenAI's API
SHOWN_ERRORS = 100


class BatchLine(Struct, frozen=True, forbid_unknown_fields=True):
    custom_id: Annotated[str, Meta(min_length=1, max_length=512)]
    method: Literal["POST"]
    url: str
    body: Raw


def read(path: Path) -> Iterator[tuple[int, BatchLine | LineError]]:
    """Yields each non-blank line with its number, counted from 1."""
    with path.open("rb") as file:
        for number, text in enumerate(iter(partial(file.readline, MAX_BODY_BYTES + 1), b""), 1):
            if len(text) > MAX_BODY_BYTES:
                yield number, LineError("line_too_long", f"A line may have at most {MAX_BODY_BYTES} bytes", number)
                return
            if text := text.removeprefix(codecs.BOM_UTF8).strip():
                yield number, _parse(text, number)


def _parse(text: bytes, number: int) -> BatchLine | LineError:
    try:
        return msgspec.json.decode(text, type=BatchLine)
    except (ValueError, RecursionError) as error:
        return LineError("invalid_json_line", f"{error!s:.300}", number)


def check(path: Path, endpoint: str) -> tuple[int, list[LineError]]:
    """Counts the requests, and lists the errors that fail the whole batch. Bodies are checked only as they run."""
    seen: dict[str, int] = {}
    errors = []
    for number, line in read(path):
        if isinstance(line, LineError):
            errors.append(line)
        elif line.url != endpoint:
            errors.append(LineError("mismatched_endpoint", f"`url` is {line.url!r:.100}, not {endpoint!r}", number))
        elif (first := seen.setdefault(line.custom_id, number)) != number:
            errors.append(LineError("duplicate_custom_id", f"Line {first} has the same `custom_id`", number))
        if len(seen) > MAX_LINES:
            return 0, [LineError("too_many_lines", f"A batch may have at most {MAX_LINES} requests", number)]
        if len(errors) == SHOWN_ERRORS:
            break
    return len(seen), errors if errors or seen else [LineError("empty_file", "The file has no requests")]
