import time
from dataclasses import dataclass

from llguidance import LLMatcher

from ltserve.serving.generation.grammars import limits


@dataclass
class GuideSettings:
    """The state that the guides of one request's choices share."""

    eos_ids: frozenset[int]
    allows_drafts: bool
    seconds_left: float = limits.BURST_SECONDS  # the event loop time that computing masks may still take


class MatcherGuide:
    """Computes each mask as soon as the previous token is known, so errors show then, and never while scheduling."""

    def __init__(self, matcher: LLMatcher, mask: bytes, settings: GuideSettings) -> None:
        self._matcher, self._mask, self._settings = matcher, mask, settings

    def allowed(self, draft: list[int]) -> list[bytes]:
        masks, matcher, deadline = [self._mask], self._matcher, time.thread_time() + limits.TOKEN_SECONDS
        for token in draft if self._settings.allows_drafts else ():
            fits = token not in self._settings.eos_ids and masks[-1][token // 8] >> token % 8 & 1
            if not fits or time.thread_time() > deadline or not matcher.consume_token(token):
                break
            masks.append(matcher.compute_bitmask())
        if len(masks) > 1:
            matcher.rollback(len(masks) - 1)
        return masks[:1] if matcher.is_error() else masks

    def advance(self, tokens: list[int]) -> str | None:
        if (settings := self._settings).seconds_left < 0:
            return f"The grammar is too ambiguous: it takes over {limits.TOKEN_SECONDS * 1000:.0f} ms for each token"
        started = time.thread_time()
        self._matcher.consume_tokens(tokens)
        self._mask = self._matcher.compute_bitmask()
        earned = len(tokens) * limits.TOKEN_SECONDS - (time.thread_time() - started)
        settings.seconds_left = min(limits.BURST_SECONDS, settings.seconds_left + earned)
        if self._matcher.is_error():
            return f"The grammar cannot go on: {self._matcher.get_error().splitlines()[0]:.300}"
        return None
