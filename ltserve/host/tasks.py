"""Helpers for asyncio tasks."""

import asyncio
from collections.abc import Awaitable


async def race(*runners: Awaitable[object]) -> None:
    """Wait for the first to end, cancel the others and let them clean up, then raise what any of them raised."""
    tasks = [asyncio.ensure_future(runner) for runner in runners]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result
