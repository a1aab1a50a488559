"""Cutting a batch into packs, each one pass of the trainer.

Examples are sorted, so that those which begin alike are neighbours, and what they share is computed once: a system
prompt, a list of tools, a preference's prompt. The cuts depend on the data and the device alone, so memory cannot
change a result.
"""

from collections.abc import Iterable, Iterator

from ltserve.spec.training import Row
from ltserve.text.dataset import Example


def packs(examples: Iterable[Example], company: int) -> Iterator[list[Row]]:
    """Each has at most `company` tokens beside its largest example."""
    pack: list[Row] = []
    size = largest = 0
    for example in sorted(examples, key=lambda example: example[0].tokens):
        alone, joining = _rows(example, []), _rows(example, pack[-1].tokens if pack else [])
        largest, size = max(largest, tokens(alone)), size + tokens(joining)
        if size > largest + company:
            yield pack
            pack, joining = [], alone
            size = largest = tokens(alone)
        pack += joining
    yield pack


def tokens(pack: list[Row]) -> int:
    """That the model reads."""
    return sum(len(row.tokens) - 1 - row.shared for row in pack)


def most_tokens(examples: Iterable[Example], company: int) -> int:
    """No pack of these is larger."""
    sizes = [tokens(_rows(example, [])) for example in examples]
    return min(sum(sizes), max(sizes) + company)


def _rows(example: Example, before: list[int]) -> list[Row]:
    rows = []
    for sequence in example:
        ids, shared = sequence.tokens.tolist(), 0
        while shared < min(len(ids), len(before)) - 1 and ids[shared] == before[shared]:
            shared += 1
        rows.append(Row(before := ids, sequence.labels.tolist(), shared))
    return rows
