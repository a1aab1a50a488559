"""The stream of outputs that `Engine.submit` returns."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Self

from ltserve.engine.sequence import Sequence
from ltserve.monitoring.metrics import Timeline
from ltserve.spec.errors import LtserveError, TimedOut
from ltserve.spec.request import Output


class Generation:
    """The outputs of requests submitted together. Closing it aborts those that have not finished."""

    def __init__(self, sequences: list[Sequence], end: Callable[[Sequence, str], None], seconds: float | None) -> None:
        self._open = {sequence.index: sequence for sequence in sequences}
        self.timelines = [Timeline() for _ in sequences]
        self._end = end
        self._events: deque[Output | LtserveError] = deque()
        self._arrived = asyncio.Event()
        self._deadline = asyncio.get_running_loop().call_later(seconds, self._expire, seconds) if seconds else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        while self._open:
            if not self._events:
                self._arrived.clear()
                await self._arrived.wait()  # the supervisor's deadlines bound this
            elif isinstance(event := self._events.popleft(), LtserveError):
                self.close()
                raise event
            elif event.index in self._open:
                if event.finish_reason:
                    del self._open[event.index]
                return event
        raise StopAsyncIteration

    @property
    def has_more(self) -> bool:
        """Whether the next output is here already."""
        return any(isinstance(event, Output) and event.index in self._open for event in self._events)

    def stop(self, index: int) -> None:
        """Ends one request, whose text has reached a stop string."""
        if sequence := self._open.pop(index, None):
            self._end(sequence, "stop")

    def close(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        while self._open:
            self._end(self._open.popitem()[1], "abort")
        self._arrived.set()

    def put(self, event: Output | LtserveError) -> None:
        self._events.append(event)
        self._arrived.set()

    def _expire(self, seconds: float) -> None:
        """Times out the unfinished requests. Finished ones are read as usual, as their outputs precede the error."""
        self.put(TimedOut(seconds))
        for sequence in self._open.values():
            self._end(sequence, "error")
