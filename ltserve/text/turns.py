"""Rewrites a chat's messages into the form that one template expects."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

from ltserve.spec.errors import InvalidRequest
from ltserve.text.messages import MAX_MESSAGES
from ltserve.text.reasoning import ReasoningFormat
from ltserve.text.tools import KIMI, MISTRAL

Turn = dict[str, Any]

THINKING_PART = "content"
"""As a `reasoning_key`, this means that reasoning is a content part of the type `thinking`."""


@dataclass(frozen=True)
class TemplateTraits:
    """What probes have shown about a template."""

    source: str
    reasoning: ReasoningFormat | None
    reasoning_key: str  # the field of a message that it reads reasoning from
    knows_developer: bool
    joins_instructions: bool  # it takes only one system or developer message at the start
    hoists_instructions: bool  # it takes none later
    one_call: bool  # in a turn
    needs_full_tools: bool  # it fails on a function that lacks a description or parameters
    turn_end: str  # the first control token after an answer

    def adapt(self, turns: list[Turn]) -> list[Turn]:
        turns = self._with_instructions(turns)
        turns = _one_call_each(turns) if self.one_call else turns
        return with_own_ids(
            [with_reasoning(self.with_preamble_as_reasoning(turn), self.reasoning_key) for turn in turns], self.source
        )

    def adapt_tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self.needs_full_tools:
            return tools
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return [
            tool | {"function": tool["function"] | {key: tool["function"].get(key) or blank[key] for key in blank}}
            for tool in tools
        ]

    def with_preamble_as_reasoning(self, turn: Turn) -> Turn:
        """With channels, only the final message is content, so text that precedes a call is reasoning."""
        if not (self.reasoning and self.reasoning.channel and "tool_calls" in turn and turn["content"]):
            return turn
        thought = "\n\n".join(filter(None, [turn.get("reasoning_content"), turn["content"]]))
        return turn | {"content": "", "reasoning_content": thought}

    def _with_instructions(self, turns: list[Turn]) -> list[Turn]:
        if not self.knows_developer:
            turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        found = [i for i, turn in enumerate(turns) if turn["role"] in ("system", "developer")]
        leading = [i for count, i in enumerate(found) if i == count]
        if self.hoists_instructions and found != leading:
            moved = found
        elif self.joins_instructions and len(leading) > 1:
            moved = leading
        else:
            return turns
        joined, gone = turns[moved[0]] | {"content": "\n\n".join(turns[i]["content"] for i in moved)}, set(moved)
        return [joined, *(turn for i, turn in enumerate(turns) if i not in gone)]


def as_parts(turn: Turn) -> Turn:
    return turn | {"content": [{"type": "text", "text": turn["content"]}]} if isinstance(turn["content"], str) else turn


def with_reasoning(turn: Turn, key: str) -> Turn:
    """Moves a turn's `reasoning_content` to `key`."""
    if "reasoning_content" not in turn:
        return turn
    turn = dict(turn)
    thought = turn.pop("reasoning_content")
    if key != THINKING_PART:
        return turn | {key: thought}
    return turn | {key: [{"type": "thinking", "thinking": thought}, {"type": "text", "text": turn["content"]}]}


def with_own_ids(turns: list[Turn], source: str) -> list[Turn]:
    """Renames calls for Mistral's templates, which want nine letters and digits, and Kimi's, which print the id."""
    if MISTRAL.marker not in source and KIMI.marker not in source:
        return turns
    renamed: dict[str, str] = {}
    count = 0

    def short(given: str) -> str:
        return given if re.fullmatch(r"[a-zA-Z0-9]{9}", given) else hashlib.sha256(given.encode()).hexdigest()[:9]

    for turn in (turns := list(map(dict, turns))):
        if turn["role"] == "tool":
            given = turn.get("tool_call_id", "")
            turn["tool_call_id"] = renamed.get(given) or short(given)
        if "tool_calls" in turn:
            turn["tool_calls"] = list(map(dict, turn["tool_calls"]))
        for call in turn.get("tool_calls", ()):
            given, numbered = call.get("id", ""), f"functions.{call['function']['name']}:{count}"
            call["id"] = renamed[given] = numbered if KIMI.marker in source else short(given)
            count += 1
    return turns


def _one_call_each(turns: list[Turn]) -> list[Turn]:
    """Gives each call a turn of its own, followed by its result."""
    split: list[Turn] = []
    at = 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            split.append(turn)
            continue
        places = {call["id"]: i for i, call in enumerate(calls) if "id" in call}
        groups = [
            [(turn if not i else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}]
            for i, call in enumerate(calls)
        ]
        first = at
        while at < len(turns) and turns[at]["role"] == "tool":
            in_order = min(at - first, len(calls) - 1)
            place = places.get(turns[at].get("tool_call_id"), in_order) if len(places) == len(calls) else in_order
            groups[place].append(turns[at])
            at += 1
        split += (each for group in groups for each in group)
    if len(split) > MAX_MESSAGES:
        raise InvalidRequest(
            f"This model takes each tool call as a message of its own, which makes {len(split)} messages; "
            f"the limit is {MAX_MESSAGES}",
            param="messages",
        )
    return split
