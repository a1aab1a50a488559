"""Splitting a reply into reasoning, text and tool calls as it arrives. The result does not depend on its pieces."""

import secrets
from collections.abc import Callable

from msgspec import Struct, field

from ltserve.text.tools import END_THINK, THINK, Convention


class CallDelta(Struct):
    index: int
    id: str | None  # this and the name come once, at the call's start
    name: str | None
    arguments: str


class Parts(Struct):
    reasoning: str = ""
    text: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class Manner(Struct, frozen=True):
    """What a reply may hold beside its text."""

    may_think: bool = False
    thinking: bool = False  # its prompt has begun the reasoning
    convention: Convention | None = None
    leading: bool = False  # calls come first, or not at all


class Reader:
    """It trusts a call to be well formed, as a grammar holds the model to that from the marker on.

    Space around the reasoning and before a call belongs to neither part.
    """

    def __init__(self, manner: Manner) -> None:
        self.calls = 0
        self._manner, self._held, self._parts = manner, "", Parts()
        self._state: Callable[[], bool] = self._thought_begins if manner.thinking else self._reply_begins
        self._depth, self._quoted, self._escaped = 0, False, False

    @property
    def thinking(self) -> bool:
        return self._state in (self._thought_begins, self._thought)

    @property
    def calling(self) -> bool:
        """In the middle of a call."""
        return self._state in (self._name, self._arguments) or (self._state == self._between and not self.calls)

    def add(self, text: str) -> Parts:
        self._held, self._parts = self._held + text, Parts()
        while self._state():  # each returns whether it has passed on to another
            pass
        return self._parts

    def finish(self) -> Parts:
        held, self._held = self._held, ""
        if self.thinking:
            return Parts(reasoning=held.rstrip())
        return Parts(text="" if self.calls or self.calling else held)

    def _go(self, state: Callable[[], bool], past: int = 0) -> bool:
        self._state, self._held = state, self._held[past:]
        return True

    def _reply_begins(self) -> bool:
        start = self._held.lstrip()
        if self._manner.may_think and start.startswith(THINK):
            return self._go(self._thought_begins, self._held.index(THINK) + len(THINK))
        return not (self._manner.may_think and THINK.startswith(start)) and self._go(self._answer)

    def _thought_begins(self) -> bool:
        self._held = self._held.lstrip()
        return bool(self._held) and self._go(self._thought)

    def _thought(self) -> bool:
        text, found = self._until(END_THINK)
        self._parts.reasoning += text
        return found and self._go(self._thought_ends, len(END_THINK))

    def _thought_ends(self) -> bool:
        self._held = self._held.lstrip()
        return bool(self._held) and self._go(self._answer)

    def _answer(self) -> bool:
        if not (convention := self._manner.convention):
            return self._go(self._rest)
        if self._manner.leading:
            start = self._held.lstrip()
            if start.startswith(convention.marker):
                return self._go(self._between)
            return not convention.marker.startswith(start) and self._go(self._rest)
        text, found = self._until(convention.marker)
        self._parts.text += text
        return found and self._go(self._between)

    def _rest(self) -> bool:
        self._parts.text, self._held = self._parts.text + self._held, ""
        return False

    def _between(self) -> bool:
        assert self._manner.convention
        lead = self._manner.convention.before_name
        return (at := self._held.find(lead)) >= 0 and self._go(self._name, at + len(lead))

    def _name(self) -> bool:
        assert self._manner.convention
        name, found, _ = self._held.partition(self._manner.convention.middle)
        if found:
            self._parts.calls.append(CallDelta(self.calls, f"call_{secrets.token_hex(12)}", name, ""))
            self.calls += 1
        return bool(found) and self._go(self._arguments, len(name + found))

    def _arguments(self) -> bool:
        end = next((i for i, character in enumerate(self._held, 1) if self._closes(character)), None)
        piece, self._held = self._held[:end], self._held[end:] if end else ""
        if piece and self._parts.calls:
            self._parts.calls[-1].arguments += piece
        elif piece:
            self._parts.calls.append(CallDelta(self.calls - 1, None, None, piece))
        return end is not None and self._go(self._between)

    def _closes(self, character: str) -> bool:
        if self._quoted:
            self._quoted, self._escaped = self._escaped or character != '"', not self._escaped and character == "\\"
            return False
        self._quoted, self._depth = character == '"', self._depth + (character == "{") - (character == "}")
        return character == "}" and not self._depth

    def _until(self, marker: str) -> tuple[str, bool]:
        """Takes what is surely before `marker` and the space that leads to it. Says whether that is now next."""
        held = self._held
        if (at := held.find(marker)) >= 0:
            self._held = held[at:]
            return held[:at].rstrip(), True
        doubt = next(
            (i for i in range(max(0, len(held) - len(marker)), len(held)) if marker.startswith(held[i:])), None
        )
        sure = held[:doubt].rstrip()
        self._held = held[len(sure) :]
        return sure, False
