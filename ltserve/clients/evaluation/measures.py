"""Scores one reply. A metric is left out where it does not apply."""

import json
from collections import Counter
from collections.abc import Hashable
from enum import StrEnum
from typing import Any, NoReturn

from ltserve.clients.evaluation.cases import AssistantTurn, Case


class Metric(StrEnum):
    EXACT = "exact"
    JSON = "json"
    TOOL = "tool"
    ARGUMENTS = "arguments"
    PREFERENCE = "preference"
    SCORER = "scorer"
    LOSS = "loss"

    @property
    def is_rate(self) -> bool:
        return self not in (Metric.SCORER, Metric.LOSS)

    def decline(self, difference: float) -> float:
        """How much worse a model is than the baseline, given its value minus the baseline's."""
        return difference if self is Metric.LOSS else -difference


def rates(case: Case, given: AssistantTurn) -> dict[Metric, float]:
    expected, correct = case.expected, {}
    if not expected.calls:
        correct[Metric.EXACT] = given.text.strip() == expected.text.strip()
    if _value(expected.text) is not None:
        correct[Metric.JSON] = _value(given.text) is not None
    if expected.calls or "tools" in case.request:
        correct[Metric.TOOL] = sorted(name for name, _ in given.calls) == sorted(name for name, _ in expected.calls)
    if expected.calls:
        correct[Metric.ARGUMENTS] = _calls(given) == _calls(expected)
    return {metric: float(value) for metric, value in correct.items()}


def _calls(answer: AssistantTurn) -> Counter[Hashable]:
    return Counter((name, _value(arguments)) for name, arguments in answer.calls)


def _value(text: str) -> Hashable:
    """Parses a JSON object or array into a hashable form that compares by value. Anything else gives None."""
    try:
        value = json.loads(text, parse_constant=_refuse)
        return _frozen(value) if isinstance(value, dict | list) else None
    except (ValueError, RecursionError):
        return None


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list):
        return "array", *map(_frozen, value)
    return isinstance(value, bool), value  # to Python, True is 1


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
