"""Typed messages on a stream."""

import asyncio
from typing import Any

import msgspec

from ltserve.spec.step import FRAME_HEADER


class WorkerLost(Exception):
    """A worker or a host is gone, or says what we cannot read."""


async def read(reader: asyncio.StreamReader, decoder: msgspec.msgpack.Decoder[Any], most: int = 2**32) -> Any:
    try:
        (size,) = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
        if size > most:
            raise WorkerLost
        return decoder.decode(await reader.readexactly(size))
    except (asyncio.IncompleteReadError, OSError, msgspec.DecodeError) as error:
        raise WorkerLost from error
