"""The bytes that a vocabulary entry stands for.

A tokenizer's own decoder maps whole sequences to text, and hides partial characters behind U+FFFD. Streaming and
log-probabilities need each token's exact bytes, so the decoder's description is applied here a piece at a time.
"""

import re
from typing import Any

from ltserve.spec.errors import LtserveError

# Byte-level BPE writes a visible Latin-1 byte as itself, and numbers the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)) - set(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + i): byte for i, byte in enumerate(_INVISIBLE)}

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class PieceDecoder:
    """Built from the `decoder` of a tokenizer.json: byte-level BPE, or SentencePiece's word marks and byte fallback."""

    def __init__(self, decoder: dict[str, Any] | None) -> None:
        self.drops_first_space = False  # the space that the encoder puts before a text
        self._byte_level = False
        self._byte_fallback = False
        self._replacements: list[tuple[str, str]] = []
        self._add(decoder or {})

    def _add(self, step: dict[str, Any]) -> None:
        match step:
            case {"type": "Sequence", "decoders": steps}:
                for inner in steps:
                    self._add(inner)
            case {"type": "ByteLevel"}:
                self._byte_level = True
            case {"type": "ByteFallback"}:
                self._byte_fallback = True
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                self._replacements.append((old, new))
            case {"type": "Metaspace", "replacement": mark}:
                self._replacements.append((mark, " "))
                self.drops_first_space = step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
            case {"type": "Strip", "content": " ", "start": 0 | 1 as count, "stop": 0}:
                self.drops_first_space = count == 1
            case {"type": "Fuse"}:
                pass
            case _:
                raise LtserveError(
                    f"tokenizer.json has the decoder {step}, which is not supported; "
                    "byte-level BPE and SentencePiece-style tokenizers are"
                )

    def decode(self, piece: str, *, added: bool) -> bytes:
        """An `added` token is matched against the raw text, so its characters are never byte-level codes."""
        for old, new in self._replacements:
            piece = piece.replace(old, new)
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        if self._byte_level and not added and all(char in _BYTE_OF for char in piece):
            return bytes(_BYTE_OF[char] for char in piece)
        return piece.encode()
