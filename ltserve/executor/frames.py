"""Reads length-prefixed msgpack messages from a stream."""

import asyncio
from typing import Any

import msgspec

from ltserve.spec.step import FRAME_HEADER


class WorkerCrashed(Exception):
    """A worker or a host has disconnected, or has sent something that cannot be decoded."""


async def read(reader: asyncio.StreamReader, decoder: msgspec.msgpack.Decoder[Any], max_bytes: int = 2**32) -> Any:
    try:
        (size,) = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
        if size > max_bytes:
            raise WorkerCrashed
        return decoder.decode(await reader.readexactly(size))
    except (asyncio.IncompleteReadError, OSError, msgspec.DecodeError) as error:
        raise WorkerCrashed from error
