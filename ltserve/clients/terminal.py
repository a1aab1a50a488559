"""Makes untrusted text safe to print."""


def escape_controls(text: str, keep: str = "") -> str:
    """Spells out control characters other than `keep`, so that text cannot drive a terminal or reorder a line."""
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)
