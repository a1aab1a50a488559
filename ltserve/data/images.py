"""Gives a record's images to its messages as OpenAI's `image_url` parts, however the dataset holds them."""

import re
from pathlib import Path
from typing import Any

from ltserve.data.chats import decoded
from ltserve.data.nulls import Json
from ltserve.images import files
from ltserve.spec.errors import LtserveError

COLUMNS = "images", "image"
_MARKER = "<image>"  # where LLaVA's and LLaMA-Factory's data put an image in a text
_IMAGE_NAME = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|heic|avif)(\?.*)?$", re.IGNORECASE)


def listed(value: Any) -> list[Any]:
    """The images in a column. There are none if it holds something else, such as a caption."""
    if isinstance(value, str) and value.lstrip().startswith(("['", '["')):
        value = decoded(value, "images")
    items = [item for item in (value if isinstance(value, list) else [value]) if item]
    return items if any(map(_is_image, items)) else []


def with_images(messages: list[Json], column: list[Any], folder: Path | None) -> list[Json]:
    """Fills the messages' placeholders from the `column`. Without any, its images open the first user message."""
    if column:
        messages = [*map(_with_marked_parts, messages)]
        user = next((i for i, turn in enumerate(messages) if turn.get("role") == "user"), None)
        if user is not None and not any(map(_is_placeholder, (part for turn in messages for part in _parts(turn)))):
            text = messages[user].get("content")
            parts = _parts(messages[user]) or [{"type": "text", "text": text}] * bool(text)
            messages[user] = messages[user] | {"content": [{"type": "image"}] * len(column) + parts}
    if (count := sum(_is_placeholder(part) for turn in messages for part in _parts(turn))) != len(column):
        raise LtserveError(
            f"its messages have places for {count} images, and `images` has {len(column)} that this model can read"
        )
    remaining = iter(column)

    def filled(part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") not in ("image", "image_url"):
            return part
        source = next(remaining) if _is_placeholder(part) else _source(part)
        detail = {"detail": source["detail"]} if isinstance(source, dict) and source.get("detail") else {}
        return {"type": "image_url", "image_url": {"url": _data_url(source, folder), **detail}}

    return [turn | {"content": [*map(filled, _parts(turn))]} if _parts(turn) else turn for turn in messages]


def _is_image(item: Any) -> bool:
    if isinstance(item, dict):
        return any(_is_image(item.get(key)) for key in ("bytes", "path", "url"))
    return isinstance(item, bytes) or (
        isinstance(item, str) and bool(files.is_data_url(item) or _IMAGE_NAME.search(item.strip()[-300:]))
    )


def _parts(turn: Json) -> list[Any]:
    return content if isinstance(content := turn.get("content"), list) else []


def _source(part: Json) -> Any:
    return next((part[key] for key in ("image_url", "image", "url", "path") if part.get(key)), None)


def _is_placeholder(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image" and _source(part) is None


def _with_marked_parts(turn: Json) -> Json:
    if turn.get("role") != "user" or not isinstance(text := turn.get("content"), str) or _MARKER not in text:
        return turn
    pieces = filter(None, re.split(f"({_MARKER})", text))
    return turn | {
        "content": [{"type": "image"} if each == _MARKER else {"type": "text", "text": each} for each in pieces]
    }


def _data_url(source: Any, folder: Path | None) -> str:
    """`folder` is where relative paths start. It is None for an upload or a hub's data, which may name no file."""
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("url") or source.get("path")
    if isinstance(source, bytes):
        return files.to_data_url(source)
    if not isinstance(source, str):
        raise LtserveError("an image must be a data: URL, a file's path, or the bytes that a dataset stores")
    if files.is_data_url(source):
        return source
    if folder is None or re.match(r"https?://", source, re.IGNORECASE):
        raise LtserveError(f"the image {source!r:.100} is not in the data itself; put it there as a data: URL")
    return files.to_data_url(files.read(folder / source.strip()))
