"""Sends a workload, and times each streamed reply."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ltserve.clients.bench.workload import BenchRequest
from ltserve.clients.http import HttpClient
from ltserve.spec.errors import LtserveError


@dataclass(frozen=True)
class BenchTarget:
    url: str
    model: str | None
    api_key: str | None
    chat: bool
    ignore_eos: bool
    timeout: float  # for one whole request


@dataclass
class Timing:
    """One request's timing. Seconds count from when it was due, so that a late client cannot hide a slow server."""

    due: float
    arrivals: list[float] = field(default_factory=list)  # when each chunk with text arrived
    total: float = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None


class _StreamUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _StreamChoice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        return bool(self.text or any(value for key, value in (self.delta or {}).items() if key != "role"))


class _Chunk(msgspec.Struct):
    choices: list[_StreamChoice] = []
    usage: _StreamUsage | None = None
    error: Any = None


class BenchClient:
    def __init__(self, target: BenchTarget) -> None:
        self._target, self.model = target, target.model
        # Each request gets a new connection, because some servers close theirs after a stream without saying so.
        self.http = HttpClient(
            target.url, target.api_key, deadline=target.timeout, max_connections=None, max_keepalive=0
        )

    async def warm_up(self) -> None:
        """Chooses the model and sends a trial request, raising if the server cannot answer at all."""
        try:
            self.model = self.model or next((card.id for card in await self.http.models()), None)
        except LtserveError as error:
            raise LtserveError(f"cannot list the models at {self._target.url}: {error}") from None
        if not self.model:
            raise LtserveError(f"{self._target.url} lists no model; give --model")
        if error_text := (await self._send(BenchRequest(8, 2), time.perf_counter(), 0)).error:
            raise LtserveError(f"a trial request to {self._target.url} failed: {error_text}")

    async def closed_loop(
        self, calls: Sequence[BenchRequest], concurrency: int, done: Callable[[], None]
    ) -> list[Timing]:
        """Each of `concurrency` users sends its next request when its last has ended."""
        began, queue, timings = time.perf_counter(), iter(calls), []

        async def user() -> None:
            for call in queue:
                timings.append(await self._send(call, began, time.perf_counter() - began))
                done()

        await asyncio.gather(*(user() for _ in range(concurrency)))
        return timings

    async def replay(self, calls: Sequence[BenchRequest], done: Callable[[], None]) -> list[Timing]:
        """Sends each request at its scheduled time, however many are still in flight."""
        began, tasks = time.perf_counter(), []
        for call in calls:
            await asyncio.sleep(began + call.at - time.perf_counter())
            tasks.append(asyncio.create_task(self._send(call, began, call.at)))
            tasks[-1].add_done_callback(lambda _: done())
        return await asyncio.gather(*tasks)

    async def _send(self, call: BenchRequest, began: float, due: float) -> Timing:
        timing = Timing(due)
        try:
            await self._stream(call, began + due, timing)
        except (msgspec.DecodeError, LtserveError) as error:
            timing.error = str(error)[:300]
        timing.total = time.perf_counter() - began - due
        return timing

    async def _stream(self, call: BenchRequest, start: float, timing: Timing) -> None:
        target, prompt = self._target, call.prompt()
        body: dict[str, Any] = {"model": self.model, "max_tokens": call.output_tokens, "temperature": 0}
        body |= {"messages": [{"role": "user", "content": prompt}]} if target.chat else {"prompt": prompt}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"ignore_eos": True} if target.ignore_eos else {}
        path = "/v1/chat/completions" if target.chat else "/v1/completions"
        usage, finished = None, None
        async with self.http.stream("POST", path, json=body) as chunks:
            async for line in _lines(chunks):
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                chunk, now = msgspec.json.decode(data, type=_Chunk), time.perf_counter() - start
                if chunk.error:
                    raise LtserveError(f"the stream ended in an error: {chunk.error}")
                if any(choice.has_text for choice in chunk.choices):
                    timing.arrivals.append(now)
                finished = now if any(choice.finish_reason for choice in chunk.choices) else finished
                usage = chunk.usage or usage
        if finished is None or usage is None:
            raise LtserveError("the stream ended without a finish reason or without usage, so its tokens are unknown")
        timing.arrivals = timing.arrivals or [finished]  # all its tokens may have had no text
        timing.prompt_tokens, timing.output_tokens = usage.prompt_tokens, usage.completion_tokens


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Splits at newlines only. httpx's `aiter_lines` also splits at characters such as U+2028, which models write."""
    rest = b""
    async for data in chunks:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            yield line
    yield rest
