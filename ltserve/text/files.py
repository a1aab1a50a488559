"""Reads a checkpoint's text files, and names the one that is broken."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from ltserve.spec.errors import LtserveError

T = TypeVar("T")


def read_text(files: Mapping[str, bytes], name: str) -> str:
    try:
        return files[name].decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LtserveError(f"{name} is not UTF-8: {error}") from None


def read_json(files: Mapping[str, bytes], name: str, shape: type[T]) -> T:
    """Decodes a JSON file as `shape`. An absent file reads as `{}`."""
    try:
        return msgspec.json.decode(read_text(files, name) if name in files else "{}", type=shape)
    except msgspec.DecodeError as error:
        raise LtserveError(f"{name} is not valid: {error}") from None
