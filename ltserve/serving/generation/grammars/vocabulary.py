"""Adapts our tokenizer to llguidance, so that a grammar sees exactly the bytes that the client receives."""

from contextlib import suppress
from itertools import accumulate

from llguidance import LLTokenizer, TokenizerWrapper

from ltserve.spec.errors import InvalidRequest
from ltserve.text.tokenizer import Tokenizer

_PREFIX = "\x02"  # a prefix that never merges with the text after it


class Vocabulary:
    """Replaces tokenizer.json, with which llguidance would force a control token where a grammar forces its text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: frozenset[int]) -> None:
        if not eos_ids:
            raise InvalidRequest("This model has no end-of-sequence token, so it cannot finish a constrained reply")
        self._tokenizer, self.eos_token_id = tokenizer, min(eos_ids)
        pieces = list(map(tokenizer.token_bytes, range(size)))
        special = tokenizer.control_ids | eos_ids | {i for i, data in enumerate(pieces) if not data}
        self.special_token_ids = sorted(special)
        self.tokens = [b"<[%d]>" % i if i in special else data for i, data in enumerate(pieces)]
        self._bytes = {data[0]: i for i, data in enumerate(self.tokens) if len(data) == 1}
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(eos_ids), slices=LLTokenizer.json_slices())

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize `data` as text in the middle of a reply, falling back to one token per byte."""
        with suppress(InvalidRequest, UnicodeDecodeError):
            ids = self._tokenizer.encode(_PREFIX + self._tokenizer.quote(data.decode()), add_special_tokens=False)
            sizes = list(accumulate((len(self.tokens[i]) for i in reversed(ids)), initial=0))
            ids = ids[len(ids) - sizes.index(len(data)) :] if len(data) in sizes else []
            if b"".join(self.tokens[i] for i in ids) == data:
                return ids
        return [self._bytes[byte] for byte in data if byte in self._bytes]
