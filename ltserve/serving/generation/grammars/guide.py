import time
from dataclasses import dataclass

from llguidance import LLMatcher

from ltserve.serving.generation.grammars import limits


@dataclass
class GuideSettings:
    """That a request's choices share."""

    eos_ids: frozenset[int]
    guessing: bool
    seconds: float = limits.SPARE_SECONDS  # that its masks may yet take of the event loop


class MatcherGuide:
    """The next mask is worked out as soon as a token is known, so a fault shows then, and never in a step's plan."""

    def __init__(self, matcher: LLMatcher, mask: bytes, terms: GuideSettings) -> None:
        self._matcher, self._mask, self._terms = matcher, mask, terms

    def allowed(self, draft: list[int]) -> list[bytes]:
        masks, matcher, until = [self._mask], self._matcher, time.thread_time() + limits.TOKEN_SECONDS
        for token in draft if self._terms.guessing else ():
            fits = token not in self._terms.eos_ids and masks[-1][token // 8] >> token % 8 & 1
            if not fits or time.thread_time() > until or not matcher.consume_token(token):
                break
            masks.append(matcher.compute_bitmask())
        if len(masks) > 1:
            matcher.rollback(len(masks) - 1)
        return masks[:1] if matcher.is_error() else masks

    def advance(self, tokens: list[int]) -> str | None:
        if (terms := self._terms).seconds < 0:
            return f"The grammar is too ambiguous: it takes over {limits.TOKEN_SECONDS * 1000:.0f} ms for each token"
        began = time.thread_time()
        self._matcher.consume_tokens(tokens)
        self._mask = self._matcher.compute_bitmask()
        earned = len(tokens) * limits.TOKEN_SECONDS - (time.thread_time() - began)
        terms.seconds = min(limits.SPARE_SECONDS, terms.seconds + earned)
        if self._matcher.is_error():
            return f"The grammar cannot go on: {self._matcher.get_error().splitlines()[0]:.300}"
        return None
