"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Iterable, Sequence

from ltserve.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_LONGEST_PARTIAL_CHARACTER = 3  # bytes


class Detokenizer:
    """Emits each character with the token that completes it. Bytes that form no character become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, *, verbatim: bool = False) -> None:
        """Unless `verbatim`, this drops the leading space that some tokenizers put before a text."""
        self._tokenizer = tokenizer
        self._utf8 = _Utf8Decoder(errors="replace")
        self._drop_space = tokenizer.drops_first_space and not verbatim

    def resume_after(self, prompt: Sequence[int]) -> None:
        """Continues from the end of `prompt`, without producing its text."""
        dropping = self._drop_space
        # Every token has a byte or more, so these few hold any unfinished character.
        self.extend(prompt[-_LONGEST_PARTIAL_CHARACTER:])
        # After BOS alone, the text has yet to begin.
        self._drop_space = dropping and self._tokenizer.control_ids.issuperset(prompt)

    def add(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        if self._drop_space and data:
            self._drop_space = False
            data = data.removeprefix(b" ")
        return self._utf8.decode(data)

    def extend(self, tokens: Iterable[int]) -> str:
        return "".join(map(self.add, tokens))

    def finish(self) -> str:
        return self._utf8.decode(b"", final=True)
