"""Checks that completion prompts and embedding inputs share."""

from collections.abc import Collection, Sequence
from typing import cast

from ltserve.spec.errors import InvalidRequest


def split(given: str | Sequence[int | str | list[int]], param: str) -> list[str | list[int]]:
    """Return a list of prompts, given what OpenAI's API takes: a text, a list of token ids, or a list of either."""
    if isinstance(given, str):
        return [given]
    kinds = set(map(type, given))
    if kinds == {int}:
        return [cast(list[int], given)]
    if int in kinds:
        raise InvalidRequest(f"`{param}` mixes token ids with whole prompts; send a list of either", param=param)
    return cast(list[str | list[int]], given)


def check_ids(ids: Collection[int], vocab_size: int, param: str) -> None:
    if (largest := max(ids, default=0)) >= vocab_size:
        message = f"`{param}` has the token id {largest}; this model's are 0 to {vocab_size - 1}"
        raise InvalidRequest(message, param=param)


def max_characters(max_tokens: int) -> int:
    """Bound a text's length, as tokenizing takes 100 times its size in memory. Prose has 4 characters per token."""
    return max(1 << 20, 16 * max_tokens)


def too_long(max_tokens: int, reason: str, param: str) -> InvalidRequest:
    message = f"This model's maximum context length is {max_tokens} tokens, but {reason}"
    return InvalidRequest(message, param=param, code="context_length_exceeded")
