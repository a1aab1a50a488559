import asyncio
import contextlib
import re
import sys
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
from ltserve.text.tools import control_marks

T = TypeVar("T")

KEPT, AT_ONCE, MOST_WAITING = 64, 2, 256


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._vocabulary: LLTokenizer | None = None  # at the first use, as most servers have none
        self._kept: OrderedDict[GrammarSource, tuple[LLMatcher, bytes]] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        self._trials, self._waiting = asyncio.Semaphore(AT_ONCE), 0

    async def guides(
        self, format: OutputFormat | None, calls: CallConstraint | None, reply_format: ReplyFormat, count: int
    ) -> list[Guide]:
        def write() -> GrammarSource:
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer, self._vocab_size, self._eos_ids).compiled
            return grammars.source(format, calls, reply_format, control_marks(self._tokenizer))

        source = await self._aside(write)
        if not (compiled := self._kept.get(source)):
            compiled = await self._compile(source)
        self._kept[source] = matcher, mask = compiled
        self._kept.move_to_end(source)
        if len(self._kept) > KEPT:
            self._kept.popitem(last=False)
        # llguidance cannot take back a guess in a rule with one of these options.
        guessing = not (format and format.kind == "grammar" and re.search(r"\b(max_tokens|stop)\s*=", format.text))
        terms = GuideSettings(self._eos_ids, guessing)
        return await self._aside(lambda: [MatcherGuide(matcher.deep_copy(), mask, terms) for _ in range(count)])

    async def _aside(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def _compile(self, source: GrammarSource) -> tuple[LLMatcher, bytes]:
        if (size := len(encoded := msgspec.json.encode(source))) > limits.MAX_BYTES:
            raise _refusal(source, f"it has {size} bytes, and the limit is {limits.MAX_BYTES}")
        if self._waiting >= MOST_WAITING:
            raise Overloaded(f"{self._waiting} grammars are waiting to be compiled; try again later")

        def build() -> tuple[LLMatcher, bytes]:
            assert self._vocabulary
            matcher = LLMatcher(self._vocabulary, text, log_level=0, limits=limits.PARSER)
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                raise _refusal(source, matcher.get_error())
            return matcher, mask

        self._waiting += 1
        try:
            async with self._trials:
                if source not in self._kept:  # or else one that waited with us has done it
                    text, fault = await _trial(encoded)
                    if fault:
                        raise _refusal(source, fault)
                    self._kept[source] = await self._aside(build)
                return self._kept[source]
        finally:
            self._waiting -= 1


async def _trial(source: bytes) -> tuple[str, str]:
    """The grammar, or what is wrong with it. It ends if its caller is cancelled."""
    pipe, nowhere = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    command = sys.executable, "-P", "-m", __package__
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=nowhere)
    try:
        async with asyncio.timeout(limits.TRIAL_SECONDS):
            said, _ = await process.communicate(source)
    except TimeoutError:
        return "", f"compiling it takes over {limits.TRIAL_SECONDS} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        return "", "it is too large, or too deeply nested, to compile"
    return msgspec.json.decode(said, type=tuple[str, str])


def _refusal(source: GrammarSource, fault: str) -> InvalidRequest:
    if remote := re.search(r"Resource '(.*?)' is not present", fault):
        fault = f"its `$ref` names {remote[1]!r:.200}, and remote references are not supported"
    elif keys := re.search(r"Unimplemented keys: \[(.*?)]", fault):
        fault = f"these keywords are not supported: {keys[1]}"
    return InvalidRequest(
        f"`{source.param}` cannot be enforced: {fault:.500}", param=source.param, code="invalid_grammar"
    )
