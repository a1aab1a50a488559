"""N-gram speculation: draft tokens are copied from the last place where the sequence's latest tokens occurred."""

NGRAM = 3  # shorter matches are mostly chance


class NgramDrafter:
    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        self._indexed = NGRAM

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        """Returns up to `limit` draft tokens, more for a longer match. Between calls, `tokens` may only grow."""
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - NGRAM : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        if limit < 1 or (end := self._ends.get(tuple(tokens[-NGRAM:]), 0)) == 0:
            return []
        count = 1
        while count < limit and end >= NGRAM + count and tokens[end - NGRAM - count] == tokens[-NGRAM - count]:
            count += 1
        return tokens[end : end + count]
