from llguidance import LLMatcher


class MatcherGuide:
    """The next mask is worked out as soon as a token is known, so a fault shows then, and never in a step's plan."""

    def __init__(self, matcher: LLMatcher, mask: bytes, eos_ids: frozenset[int]) -> None:
        self._matcher, self._mask, self._eos_ids = matcher, mask, eos_ids

    def allowed(self, draft: list[int]) -> list[bytes]:
        masks, matcher = [self._mask], self._matcher
        for token in draft:
            if token in self._eos_ids or not masks[-1][token // 8] >> token % 8 & 1 or not matcher.consume_token(token):
                break
            masks.append(matcher.compute_bitmask())
        if len(masks) > 1:
            matcher.rollback(len(masks) - 1)
        return masks[:1] if matcher.is_error() else masks

    def advance(self, tokens: list[int]) -> str | None:
        self._matcher.consume_tokens(tokens)
        self._mask = self._matcher.compute_bitmask()
        return (
            f"The grammar cannot go on: {self._matcher.get_error().splitlines()[0]:.300}"
            if self._matcher.is_error()
            else None
        )
