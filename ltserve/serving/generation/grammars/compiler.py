import asyncio
import contextlib
import re
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec
from llguidance import LLMatcher, LLTokenizer

from ltserve.serving.generation.grammars import limits
from ltserve.serving.generation.grammars.guide import GuideSettings, MatcherGuide
from ltserve.serving.generation.grammars.vocabulary import Vocabulary
from ltserve.spec.errors import InvalidRequest, Overloaded
from ltserve.spec.request import Guide
from ltserve.text import grammars
from ltserve.text.grammars import CallConstraint, GrammarSource, OutputFormat
from ltserve.text.reply_parser import ReplyFormat
from ltserve.text.tokenizer import Tokenizer

T = TypeVar("T")

CACHE_SIZE, MAX_CONCURRENT, MAX_WAITING = 64, 2, 256


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._vocabulary: LLTokenizer | None = None  # built on first use, as most servers never see a grammar
        self._cache: OrderedDict[GrammarSource, tuple[LLMatcher, bytes]] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        self._semaphore, self._waiting = asyncio.Semaphore(MAX_CONCURRENT), 0

    async def guides(
        self, format: OutputFormat | None, calls: CallConstraint | None, reply_format: ReplyFormat, count: int
    ) -> list[Guide]:
        def make_source() -> GrammarSource:
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer, self._vocab_size, self._eos_ids).compiled
            special = reply_format.control_markers(self._tokenizer)
            return grammars.source(format, calls, reply_format, special)

        source = await self._on_thread(make_source)
        if not (compiled := self._cache.get(source)):
            compiled = await self._compile(source)
        self._cache[source] = matcher, mask = compiled
        self._cache.move_to_end(source)
        if len(self._cache) > CACHE_SIZE:
            self._cache.popitem(last=False)
        # llguidance cannot roll back a draft token in a rule with one of these options.
        no_rollback = format and format.kind == "grammar" and re.search(r"\b(max_tokens|stop)\s*=", format.text)
        settings = GuideSettings(self._eos_ids, allows_drafts=not no_rollback)
        return await self._on_thread(lambda: [MatcherGuide(matcher, mask, settings) for _ in range(count)])

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def _compile(self, source: GrammarSource) -> tuple[LLMatcher, bytes]:
        if (size := len(encoded := msgspec.json.encode(source))) > limits.MAX_BYTES:
            raise _invalid_grammar(source, f"it has {size} bytes, and the limit is {limits.MAX_BYTES}")
        if self._waiting >= MAX_WAITING:
            raise Overloaded(f"{self._waiting} grammars are waiting to be compiled; try again later")

        def build() -> tuple[LLMatcher, bytes]:
            assert self._vocabulary
            matcher = LLMatcher(self._vocabulary, text, log_level=0, limits=limits.PARSER)
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                raise _invalid_grammar(source, matcher.get_error())
            return matcher, mask

        self._waiting += 1
        try:
            async with self._semaphore:
                if source not in self._cache:  # another request may have compiled it while this one waited
                    text, error = await _validate_in_subprocess(encoded)
                    if error:
                        raise _invalid_grammar(source, error)
                    self._cache[source] = await self._on_thread(build)
                return self._cache[source]
        finally:
            self._waiting -= 1


async def _validate_in_subprocess(source: bytes) -> tuple[str, str]:
    """Return the grammar and its error, if any. The subprocess is killed if the caller is cancelled."""
    command = sys.executable, "-P", "-m", __package__
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
    try:
        async with asyncio.timeout(limits.VALIDATION_SECONDS):
            output, _ = await process.communicate(source)
    except TimeoutError:
        return "", f"compiling it takes over {limits.VALIDATION_SECONDS} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        return "", "it is too large, or too deeply nested, to compile"
    return msgspec.json.decode(output, type=tuple[str, str])


def _invalid_grammar(source: GrammarSource, error: str) -> InvalidRequest:
    if remote := re.search(r"Resource '(.*?)' is not present", error):
        error = f"its `$ref` names {remote[1]!r:.200}, and remote references are not supported"
    message = f"`{source.param}` cannot be enforced: {error:.500}"
    return InvalidRequest(message, param=source.param, code="invalid_grammar")
