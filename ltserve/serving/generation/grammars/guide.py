import time
from dataclasses import dataclass

from llguidance import LLMatcher

from ltserve.serving.generation.grammars import limits
from ltserve.spec.request import Proposer


@dataclass
class GuideSettings:
    """The state that the guides of one request's choices share."""

    eos_ids: frozenset[int]
    allows_drafts: bool
    seconds_left: float = limits.BURST_SECONDS  # the event loop time that computing masks may still take


class MatcherGuide:
    """Computes each mask as soon as the previous token is known, so errors show then, and never while scheduling."""

    def __init__(self, start: LLMatcher, mask: bytes, settings: GuideSettings) -> None:
        """`start` is shared, and is only copied."""
        self._start, self._matcher, self._mask, self._settings = start, start.deep_copy(), mask, settings
        self._tokens: list[int] = []

    def allowed(self, propose: Proposer | None = None) -> list[bytes]:
        masks, matcher, settings = [self._mask], self._matcher, self._settings
        deadline = time.thread_time() + limits.TOKEN_SECONDS
        while propose and settings.allows_drafts and not matcher.is_error() and time.thread_time() < deadline:
            if (token := propose(masks[-1])) is None or token in settings.eos_ids:
                break
            matcher.consume_token(token)
            masks.append(matcher.compute_bitmask())
        if len(masks) > 1:
            matcher.rollback(len(masks) - 1)
        if len(masks) > 1 and matcher.is_error():  # errors are final, and a draft token must not fail the request
            self._matcher, settings.allows_drafts = self._start.deep_copy(), False
            self._matcher.consume_tokens(self._tokens)
            return masks[:1]
        return masks

    def advance(self, tokens: list[int]) -> str | None:
        if (settings := self._settings).seconds_left < 0:
            return f"The grammar is too ambiguous: it takes over {limits.TOKEN_SECONDS * 1000:.0f} ms for each token"
        started = time.thread_time()
        self._tokens += tokens
        self._matcher.consume_tokens(tokens)
        self._mask = self._matcher.compute_bitmask()
        earned = len(tokens) * limits.TOKEN_SECONDS - (time.thread_time() - started)
        settings.seconds_left = min(limits.BURST_SECONDS, settings.seconds_left + earned)
        if self._matcher.is_error():
            return f"The grammar cannot go on: {self._matcher.get_error().splitlines()[0]:.300}"
        return None
