"""Makes untrusted text safe to print."""

import unicodedata

_CONTROLS = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_ORDINARY = "\u00ad\u200c\u200d\u200e\u200f\u061c"  # the soft hyphen, joiners and direction marks, which writing needs


def escape_controls(text: str, keep: str = "") -> str:
    """Spells out control characters other than `keep`, so that text cannot drive a terminal or reorder a line."""
    kept = keep + _ORDINARY
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in _CONTROLS and each not in kept else each for each in text
    )
