"""Figures for each class, where the expected answers are labels or the names of tools."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct

from ltserve.clients.evaluation.cases import AssistantTurn, Case

MAX_CLASSES, MAX_LABEL = 200, 100
OTHER, NO_CALL = "(other)", "(no call)"


class ClassRow(Struct, frozen=True):
    cases: int
    precision: float | None  # None if the model never gave this class
    recall: float
    f1: float


class Classes(Struct, frozen=True):
    kind: Literal["labels", "tools"]
    majority: str  # the commonest expected class
    majority_rate: float  # the score of always answering with it
    rate: float
    rows: dict[str, ClassRow]  # commonest first
    confusion: dict[str, dict[str, int]]  # by the expected class, and then by the one given


def tally(cases: list[Case], replies: list[AssistantTurn]) -> Iterator[Classes]:
    def pairs(applies: Callable[[Case], object], name: Callable[[AssistantTurn], str]) -> list[tuple[str, str]]:
        return [(name(case.expected), name(reply)) for case, reply in zip(cases, replies, strict=True) if applies(case)]

    labels = pairs(lambda case: not case.expected.calls, lambda turn: turn.text.strip())
    expected = {label for label, _ in labels}
    # Labels are short and repeat, where free text does not.
    if 1 < len(expected) <= min(MAX_CLASSES, len(labels) / 2) and max(map(len, expected)) <= MAX_LABEL:
        yield _classes("labels", labels)
    tools = pairs(lambda case: case.expected.calls or "tools" in case.request, _tools)
    if 1 < len({names for names, _ in tools}) <= MAX_CLASSES:
        yield _classes("tools", tools)


def _tools(turn: AssistantTurn) -> str:
    return " + ".join(sorted(name for name, _ in turn.calls)) or NO_CALL


def _classes(kind: Literal["labels", "tools"], pairs: list[tuple[str, str]]) -> Classes:
    counts = dict(Counter(expected for expected, _ in pairs).most_common())
    given, right = Counter(each for _, each in pairs), Counter(each for expected, each in pairs if each == expected)
    rows, confusion = {}, {name: Counter[str]() for name in counts}
    for name, count in counts.items():
        precision = right[name] / given[name] if given[name] else None
        rows[name] = ClassRow(count, precision, right[name] / count, 2 * right[name] / (count + given[name]))
    for expected, each in pairs:
        confusion[expected][each if each in counts or each == NO_CALL else OTHER] += 1
    majority, matrix = next(iter(counts)), {name: dict(row) for name, row in confusion.items()}
    return Classes(kind, majority, counts[majority] / len(pairs), right.total() / len(pairs), rows, matrix)
