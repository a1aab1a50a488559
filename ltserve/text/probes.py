"""Finds out how a chat template works by rendering sample chats through it."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from msgspec import Struct

from ltserve.text import fallback
from ltserve.text.reasoning import ReasoningFormat, detect_reasoning
from ltserve.text.tokenizer import Tokenizer
from ltserve.text.tools import HERMES, TOOL_FORMATS, ToolFormat, detect_format
from ltserve.text.turns import THINKING_PART, TemplateTraits, Turn, as_parts, with_own_ids, with_reasoning

QUESTION = {"role": "user", "content": "Hi"}

_NAME, _ARGUMENTS = "probe_function", {"probe_key": 1}
_FUNCTION = {"name": _NAME, "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "probe_result", "tool_call_id": _CALL["id"]}
_ANSWER = {"role": "assistant", "content": "probe_answer"}


class Render(Protocol):
    def __call__(self, turns: list[Turn], /, **variables: Any) -> str:
        """Returns the template's text, or an empty string if it refuses."""


class ToolSupport(Struct, frozen=True):
    tool_format: ToolFormat | None  # None if the template writes calls in an unsupported format
    lists_tools: bool
    writes_calls: bool
    has_system: bool = True

    @property
    def prelude(self) -> str:
        """The Jinja code that supplies what the template lacks."""
        if not self.tool_format or (self.lists_tools and self.writes_calls):
            return ""
        if self.lists_tools:
            return fallback.only_if(fallback.USES_TOOLS, fallback.calls_as_text(self.tool_format))
        condition = "tools" if self.writes_calls else fallback.USES_TOOLS
        return fallback.only_if(condition, fallback.tools_as_text(self.tool_format, has_system=self.has_system))


def takes_only_parts(render: Render) -> bool:
    """Whether the template loses a message's content unless it is a list of parts, as some for images do."""
    question = {"role": "user", "content": "probe_question"}
    return "probe_question" not in render([question]) and "probe_question" in render([as_parts(question)])


def probe_tools(renderer: Callable[[str], Render], source: str) -> ToolSupport:
    """`renderer` compiles a template's source."""
    render = renderer(source)
    called = render(with_own_ids([QUESTION, _CALLING], source), tools=_TOOLS)
    asked = render([QUESTION], tools=_TOOLS)
    listed, written = _NAME in asked, called.count(_NAME) > asked.count(_NAME) or "probe_key" in called
    if listed and written:
        return ToolSupport(detect_format(called, _NAME, _ARGUMENTS), listed, written)
    has_system = "Be brief" in render([{"role": "system", "content": "Be brief"}, QUESTION])
    for each in TOOL_FORMATS:
        if each.hints and all(hint in source for hint in each.hints) and (listed or each.tools_key):
            # A hint may be there by chance, and the format's prelude would then lose the tools or their results.
            support = ToolSupport(each, listed, written, has_system)
            helped, loop = renderer(support.prelude + source), with_own_ids([QUESTION, _CALLING, _RESULT], source)
            if _NAME in helped([QUESTION], tools=_TOOLS) and "probe_result" in helped(loop, tools=_TOOLS):
                return support
    return ToolSupport(HERMES, False, written, has_system)


def probe_traits(render: Render, source: str, support: ToolSupport, tokenizer: Tokenizer) -> TemplateTraits:
    knows_developer = re.search(r"""["']developer["']""", source) is not None
    roles = ["system", "developer"] if knows_developer else ["system"]
    first = {"role": "system", "content": "probe_first"}

    def keeps(before: list[Turn], after: list[Turn]) -> bool:
        texts = (render([*before, {"role": role, "content": "probe_second"}, *after]) for role in roles)
        return all("probe_first" in text and "probe_second" in text for text in texts)

    takes_one = "probe_first" in render([first, QUESTION])
    reasoning, reasoning_key = _probe_reasoning(render, source)
    bare = [{"type": "function", "function": {"name": _NAME}}]
    after_answer = render([QUESTION, _ANSWER, QUESTION]).partition(_ANSWER["content"])[2]
    return TemplateTraits(
        source,
        reasoning,
        reasoning_key,
        knows_developer,
        joins_instructions=takes_one and not keeps([first], [QUESTION]),
        hoists_instructions=takes_one and not keeps([first, QUESTION, _ANSWER], [QUESTION]),
        one_call=support.tool_format is not None and support.tool_format.between is None,
        needs_full_tools=bool(render([QUESTION], tools=_TOOLS)) and not render([QUESTION], tools=bare),
        turn_end=next(iter(tokenizer.control_tokens_in(after_answer)), ""),
    )


def _probe_reasoning(render: Render, source: str) -> tuple[ReasoningFormat | None, str]:
    """The format, with the template's own space before an answer, and the field that it reads reasoning from."""
    if reasoning := detect_reasoning(source):
        for key in "reasoning_content", "reasoning", "thinking", THINKING_PART:
            for turn in _ANSWER, _CALLING:  # some keep reasoning only beside calls
                thinking = with_reasoning(turn | {"reasoning_content": "probe_thought"}, key)
                text = render(with_own_ids([QUESTION, thinking], source))
                if found := re.search(rf"probe_thought\s*{re.escape(reasoning.closing)}((\s*)probe_answer)?", text):
                    return replace(reasoning, separator=found[2]) if found[1] else reasoning, key
    return reasoning, "reasoning_content"
