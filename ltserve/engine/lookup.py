"""Guesses the next token by finding the latest tokens elsewhere: earlier in the sequence, or in a client's prediction.

Tokens are held as the characters of a string, which Python searches quickly and without an index.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

MAX_MATCH = 8  # a longer match says little more


class Match(NamedTuple):
    length: int = 0  # how many of the latest tokens match
    end: int = 0  # the index of the token that follows them


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def longest_match(latest: str, find: Callable[[str], int]) -> Match:
    """Finds the longest end of `latest` for which `find` gives an index, and not -1."""
    match = Match()
    for length in range(1, min(len(latest), MAX_MATCH) + 1):
        if (start := find(latest[-length:])) < 0:
            break
        match = Match(length, start + length)
    return match


class Prediction:
    """Follows a reply through the text that was predicted for it, and finds the place again after a difference."""

    def __init__(self, prompt: list[int], predicted: list[int]) -> None:
        self._latest = as_text(prompt[-MAX_MATCH:])
        self.text = self._latest + as_text(predicted)  # so the reply's start matches the prediction's
        self._cursor = len(self._latest)  # where the reply last followed the prediction
        self._used: set[int] = set()
        self._size, self._first = len(predicted), self._cursor

    @property
    def accepted(self) -> int:
        """How many of the prediction's tokens the reply has had where they were expected."""
        return len(self._used)

    @property
    def rejected(self) -> int:
        return self._size - self.accepted

    def match(self, draft: str = "") -> Match:
        """Where the reply is in the prediction, if it goes on with `draft`."""
        return longest_match(self._latest + draft, self._find)

    def advance(self, tokens: list[int]) -> None:
        for token in map(chr, tokens):
            if (match := self.match()).length and self.text[match.end] == token and match.end >= self._first:
                self._used.add(match.end)
                self._cursor = match.end + 1 if match.length > 2 else self._cursor  # a shorter match may be chance
            self._latest = (self._latest + token)[-MAX_MATCH:]

    def _find(self, ngram: str) -> int:
        """Prefers the nearest place ahead, since code and tables repeat themselves."""
        ahead = self.text.find(ngram, max(0, self._cursor - len(ngram)), -1)
        return ahead if ahead >= 0 else self.text.rfind(ngram, 0, -1)
