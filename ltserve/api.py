"""The offline Python API. As in the server, the model runs in a worker process, and concurrent calls are batched."""

import asyncio
import io
import json
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ltserve.compile import builds
from ltserve.engine import runtimes
from ltserve.host.tasks import race
from ltserve.images import files
from ltserve.package.reader import Package
from ltserve.serving.catalog import Catalog
from ltserve.serving.generation.bodies import parse
from ltserve.serving.generation.completion import Completion
from ltserve.serving.generation.embedder import Embedder
from ltserve.serving.generation.encoder import MAX_INPUTS
from ltserve.serving.generation.language import LanguageService
from ltserve.serving.generation.params import ChatParams, CompletionParams, EmbeddingParams, Params
from ltserve.serving.hosting import Hosting
from ltserve.spec.errors import InvalidRequest, LtserveError, Unavailable
from ltserve.spec.options import BuildSpec, EngineOptions, ServerOptions

T = TypeVar("T")
P = TypeVar("P", bound=Params)
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_CLOSE_SECONDS = 60


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    finish_reason: str
    prompt_tokens: int
    reasoning: str
    tool_calls: list[dict[str, Any]]  # in the format of an OpenAI chat message


def load(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quant: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    max_model_len: int | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    speculate: str = "auto",
    draft_model: str | os.PathLike[str] | None = None,
    text_only: bool = False,
) -> "Model":
    """Load a model from a hub id, a checkpoint folder, a `model.py` or a `.pt2`. The options are as in `lt-serve`."""
    try:
        source = {
            "model": os.fspath(model),
            "revision": revision,
            "quant": quant,
            "device": device,
            "text_only": text_only,
        }
        spec = msgspec.convert(source, BuildSpec)
        speculation = {"speculate": speculate, "draft_model": draft_model and os.fspath(draft_model)}
        options = msgspec.convert({"threads": threads, "max_model_len": max_model_len, **speculation}, EngineOptions)
    except (msgspec.ValidationError, TypeError) as error:
        raise LtserveError(f"an option is not valid: {error}") from None
    if (threads is not None and not 1 <= threads <= 1024) or (max_model_len is not None and max_model_len < 2):
        raise LtserveError("threads must be 1 to 1024, and max_model_len 2 or more")
    folders = {name: Path(path) for name, path in (adapters or {}).items()}
    hosting = Hosting([spec.model], ServerOptions(adapters=folders), temporary=True)
    if not isinstance(package := builds.get_or_build(spec), Package):
        raise LtserveError(f"{spec.model} is a tensor model; load its package with torch._inductor.aoti_load_package")
    if package.manifest.kind == "classification":
        raise LtserveError(f"{spec.model} is a classification model; serve it with lt-serve")
    if max_model_len and package.manifest.kind != "language":
        raise LtserveError(f"max_model_len is for a language model, and {spec.model} is an embedding model")
    draft = builds.draft_package(options.used_draft_model, spec, [package])
    return Model(_Loop(hosting, runtimes.start([package], options, draft)))


class Model:
    """A running model, as returned by `load`. It is safe to share between threads.

    A prompt is a text or token ids to continue, or a list of chat messages. Other arguments are as in the HTTP API.
    """

    def __init__(self, loop: "_Loop") -> None:
        self._loop = loop
        self._close = weakref.finalize(self, loop.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the worker process. Calls that are still running fail."""
        self._close()

    def generate(self, prompt: Prompt, *, adapter: str | None = None, **options: Any) -> Answer:
        async def answer() -> Answer:
            (choice,) = await (completion := await self._completion(prompt, adapter, options)).collect()
            calls = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in choice.calls
            ]
            reason, prompt_tokens = str(choice.finish_reason), completion.usage().prompt_tokens
            return Answer(choice.text, choice.token_ids, reason, prompt_tokens, choice.reasoning, calls)

        return self._loop.call(answer)

    def stream(self, prompt: Prompt, *, adapter: str | None = None, **options: Any) -> Iterator[str]:
        """Yield the text as it is generated. Closing the iterator ends the generation."""
        if options.get("tools"):
            raise InvalidRequest("A stream has only text; use `generate` with `tools`")
        completion = self._loop.call(lambda: self._completion(prompt, adapter, options))

        async def pieces() -> AsyncGenerator[str, None]:
            with completion.start() as deltas:
                async for delta in deltas:
                    if delta.text:
                        yield delta.text

        return self._loop.iterate(pieces(), self)

    def embed(self, texts: str | Sequence[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """Embed a text as a vector, or a list as a matrix. A text over the limit is an error unless `truncate`."""
        embedder = self._loop.catalog.find(None, Embedder)
        inputs = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
        if wrong := [type(text).__name__ for text in inputs if not isinstance(text, str)]:
            raise InvalidRequest(f"`texts` must be a str or a list of str, but contains a value of type {wrong[0]}")
        vectors = np.empty((len(inputs), embedder.dimensions), np.float32)
        for first in range(0, len(inputs), MAX_INPUTS):
            rows = slice(first, first + MAX_INPUTS)
            body = {"input": inputs[rows], "truncate_prompt_tokens": -1 if truncate else None}
            vectors[rows] = self._loop.call(partial(embedder.embed, _params(body, EmbeddingParams))).vectors
        return vectors[0] if isinstance(texts, str) else vectors

    async def _completion(self, prompt: Prompt, adapter: str | None, options: dict[str, Any]) -> Completion:
        if unsupported := options.keys() & {"n", "logprobs", "top_logprobs", "model", "prompt", "messages", "stream"}:
            raise InvalidRequest(f"`{min(unsupported)}` is not supported by the Python API; leave it out")
        service, options = self._loop.catalog.find(adapter, LanguageService), options | {"model": adapter}
        if not isinstance(prompt, list | tuple) or not any(isinstance(each, Mapping) for each in prompt):
            return await service.complete(_params(options | {"prompt": prompt}, CompletionParams))
        messages = await asyncio.to_thread(list, map(_with_data_urls, prompt))
        return await service.chat(_params(options | {"messages": messages}, ChatParams))


def _with_data_urls(message: Any) -> Any:
    has_parts = isinstance(message, Mapping) and isinstance(message.get("content"), list)
    return {**message, "content": [*map(_as_image_url, message["content"])]} if has_parts else message


def _as_image_url(part: Any) -> Any:
    """Converts an image part in transformers' shape. A string is never a path, since it may come from a stranger."""
    if not isinstance(part, Mapping) or part.get("type") != "image":
        return part
    image = next((part[key] for key in ("image", "path", "url") if key in part), None)
    if isinstance(image, Image.Image):
        ImageOps.exif_transpose(image).convert("RGBA").save(buffer := io.BytesIO(), "PNG", compress_level=1)
        image = buffer.getvalue()
    elif isinstance(image, Path):
        image = files.read(image)
    return {"type": "image_url", "image_url": {"url": files.to_data_url(image) if isinstance(image, bytes) else image}}


def _params(values: dict[str, Any], params_type: type[P]) -> P:
    try:
        return parse(json.dumps(values, allow_nan=False).encode(), params_type)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"An argument is not valid: {error}") from None


class _Loop:
    """The engine's event loop, on a thread of its own."""

    def __init__(self, hosting: Hosting, started: list[runtimes.Runtime]) -> None:
        self._opened: Future[Catalog] = Future()
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._lock, self._close_reason = threading.Lock(), "the model is closed"
        self._open, self._pid = True, os.getpid()
        self._thread = threading.Thread(target=self._run, args=(hosting, started), daemon=True)
        self._thread.start()
        try:
            self.catalog = self._opened.result()  # the supervisor's deadlines bound this, and each call
        except BaseException:
            self.close()
            raise

    def call(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if os.getpid() != self._pid:  # a forked child does not have the loop's thread
            raise LtserveError("this model was loaded by another process; load one in this process")
        with self._lock:
            if not self._open:
                raise Unavailable(self._close_reason)
            result = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            return result.result()
        except CancelledError:
            raise Unavailable(self._close_reason) from None
        finally:
            result.cancel()  # after a Ctrl-C

    def iterate(self, pieces: AsyncGenerator[str, None], owner: Model) -> Iterator[str]:
        """Iterate from another thread, keeping `owner` from being garbage collected. The loop closes `pieces`."""

        async def step() -> str | None:
            return await anext(pieces, None)

        while (piece := self.call(step)) is not None:
            yield piece

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._open:
                self._loop.call_soon_threadsafe(self._stop.set)
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def _run(self, hosting: Hosting, started: list[runtimes.Runtime]) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(race(hosting.run(started, lambda _: None, self._opened.set_result), self._stop.wait()))
            except Exception as error:
                self._close_reason = str(error)
                if not self._opened.done():
                    self._opened.set_exception(error)
            with self._lock:
                self._open = False
            runner.run(asyncio.sleep(0))  # turns last-moment calls into tasks, which the runner then cancels
