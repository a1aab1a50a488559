"""Guessing a sequence's next tokens from an earlier place where its last few tokens stood."""

GRAM = 3  # shorter matches are mostly chance


class NgramDrafter:
    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        self._indexed = GRAM

    def propose(self, tokens: list[int], most: int) -> list[int]:
        """`tokens` may only have grown since the last call. The longer the match, the more is risked on it."""
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - GRAM : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        if most < 1 or (end := self._ends.get(tuple(tokens[-GRAM:]), 0)) == 0:
            return []
        count = 1
        while count < most and end >= GRAM + count and tokens[end - GRAM - count] == tokens[-GRAM - count]:
            count += 1
        return tokens[end : end + count]
