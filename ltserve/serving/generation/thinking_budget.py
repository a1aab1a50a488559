"""Ends a reply's reasoning when its budget of tokens is spent, by allowing only the tokens that close it.

Each mask depends only on the tokens before it, so speculation changes nothing.
"""

import codecs
from functools import lru_cache
from typing import Literal, NamedTuple

from ltserve.spec.request import Guide, Proposer, allows
from ltserve.text.reply_parser import ReplyFormat
from ltserve.text.tokenizer import Tokenizer

_GRACE_TOKENS = 3  # to finish a character that the budget would cut
_HEADER_BYTES = 512  # more than a message's header has, even with a function's name


class _Progress(NamedTuple):
    phase: Literal["start", "header", "reasoning", "answer"]
    tail: bytes = b""  # the latest bytes, which may be part of a marker
    spent: int = 0
    forced: int = 0  # how many of the closing tokens have been written


class ThinkingBudget:
    """The rule that one request's choices share."""

    def __init__(self, tokens: int, tokenizer: Tokenizer, vocab_size: int, reply_format: ReplyFormat) -> None:
        self._tokens, self._tokenizer, reasoning = tokens, tokenizer, reply_format.reasoning
        self._marker_ids = reply_format.control_markers(tokenizer)
        self._markers = {token: b"\xff%d\xff" % token for token in self._marker_ids.values()}
        self._closing, self._call = self._spelled(reasoning.closing), self._spelled(reply_format.call_in_reasoning)
        marker, name, end = reasoning.channel or (reasoning.opening, "", "")
        self._opening, self._header_end = self._spelled(marker), self._spelled(end)
        # With channels, every message is reasoning unless its header names the answer's channel or a function.
        self._answer_headers = [self._spelled(marker + name)]
        if tool_format := reply_format.tool_format:
            self._answer_headers.append(self._spelled(tool_format.marker.lstrip()))
        self._overshooting: dict[bytes, int] = {}
        if not (tokens or reply_format.thinking) and len(tokenizer.encode(marker, add_special_tokens=False)) > 1:
            self._overshooting = _overshooting(tokenizer, vocab_size, self._opening)
        # With channels, the model could simply reason again. A grammar for calls already forbids that.
        onward = reasoning.separator + reasoning.header if reasoning.channel and not reply_format.tool_format else ""
        self._ending = tokenizer.encode(reasoning.closing + onward, add_special_tokens=False)
        self.start = _Progress("reasoning" if reply_format.thinking else "start")
        self._size = (vocab_size + 31) // 32 * 4
        self.everything = ((1 << vocab_size) - 1).to_bytes(self._size, "little")

    def mask(self, progress: _Progress, allowed: bytes) -> bytes:
        if progress.phase == "start" and (banned := self._overshooting.get(progress.tail)):
            return (int.from_bytes(allowed, "little") & ~banned).to_bytes(self._size, "little")
        token = self._due(progress)
        return allowed if token is None or not allows(allowed, token) else (1 << token).to_bytes(self._size, "little")

    def after(self, progress: _Progress, token: int) -> _Progress:
        forced = progress.forced + 1 if token == self._due(progress) else 0
        if progress.phase == "answer":
            return progress._replace(forced=forced)
        text, spent = progress.tail + self._bytes(token), progress.spent + (progress.phase == "reasoning")
        if progress.phase == "start":
            text = text.lstrip()
            if not text.startswith(self._opening):
                return _Progress("start", text) if self._opening.startswith(text) else _Progress("answer")
        if self._header_end and progress.phase != "reasoning":
            header, found, text = text.partition(self._header_end)
            if not found:
                return _Progress("header", header[-_HEADER_BYTES:], spent, forced)
            if any(each in header for each in self._answer_headers):
                return _Progress("answer", forced=forced)
        if self._closing in text:
            return _Progress("header" if self._header_end else "answer", b"", spent, forced)
        if self._call and self._call in text:
            return _Progress("answer")
        return _Progress("reasoning", text[-max(len(self._closing), len(self._call)) :], spent, forced)

    def _due(self, progress: _Progress) -> int | None:
        """The token that must come next, if any."""
        if progress.forced:
            return self._ending[progress.forced] if progress.forced < len(self._ending) else None
        if progress.phase != "reasoning" or progress.spent < self._tokens:
            return None
        unfinished = codecs.utf_8_decode(progress.tail, "ignore", False)[1] < len(progress.tail)
        return None if unfinished and progress.spent < self._tokens + _GRACE_TOKENS else self._ending[0]

    def _bytes(self, token: int) -> bytes:
        if token in self._tokenizer.control_ids:
            return self._markers.get(token, b"")  # the parser never sees the others
        return self._tokenizer.token_bytes(token)

    def _spelled(self, text: str) -> bytes:
        data = text.encode()
        for marker, token in self._marker_ids.items():
            data = data.replace(marker.encode(), self._markers[token])
        return data


@lru_cache(8)
def _overshooting(tokenizer: Tokenizer, vocab_size: int, opening: bytes) -> dict[bytes, int]:
    """For each start of `opening`, a mask of the tokens that finish it and begin the reasoning too, as `>,` does."""
    rests = {opening[:i]: opening[i:] for i in range(len(opening))}
    masks = dict.fromkeys(rests, 0)
    for token in range(vocab_size):
        if token not in tokenizer.control_ids and opening[-1] in (data := tokenizer.token_bytes(token)):
            for start, rest in rests.items():
                text = data if start else data.lstrip()
                if text.startswith(rest) and text[len(rest) :].strip():
                    masks[start] |= 1 << token
    return masks


class BudgetGuide:
    """Applies a budget to one choice, within its `grammar` if it has one."""

    def __init__(self, budget: ThinkingBudget, grammar: Guide | None) -> None:
        self._budget, self._grammar, self._progress = budget, grammar, budget.start

    def allowed(self, propose: Proposer | None = None) -> list[bytes]:
        budget, progress = self._budget, [self._progress]  # and after each draft token

        def within_budget(mask: bytes) -> int | None:
            token = propose(budget.mask(progress[-1], mask)) if propose else None
            if token is not None:
                progress.append(budget.after(progress[-1], token))
            return token

        masks = self._grammar.allowed(within_budget) if self._grammar else [budget.everything]
        while not self._grammar and within_budget(budget.everything) is not None:
            masks.append(budget.everything)
        return list(map(budget.mask, progress, masks))

    def advance(self, tokens: list[int]) -> str | None:
        for token in tokens:
            self._progress = self._budget.after(self._progress, token)
        return self._grammar.advance(tokens) if self._grammar else None
