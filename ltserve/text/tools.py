"""How each family of model writes a tool call, and what stands in where a template has no place for tools."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from ltserve.text.tokenizer import Tokenizer

Turn = dict[str, Any]


@dataclass(frozen=True)
class Convention:
    """Calls are `marker` `opening` name `middle` arguments, then `between` and another name, or else `closing`."""

    name: str
    marker: str
    opening: str
    middle: str
    between: str | None  # None if its template cannot take several calls back
    closing: str
    before_name: str = '"name": "'  # is in the marker and the opening, and in `between`
    leading: bool = False  # the marker is one only at the start of a reply

    def write(self, calls: list[dict[str, Any]]) -> str:
        written = (f"{call['name']}{self.middle}{json.dumps(call['arguments'], ensure_ascii=False)}" for call in calls)
        return self.marker + self.opening + (self.between or "").join(written) + self.closing


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = Convention(
    "Hermes", "<tool_call>", f"\n{_NAME}", _ARGUMENTS, f"}}\n</tool_call>\n<tool_call>\n{_NAME}", "}\n</tool_call>"
)
LLAMA = Convention("Llama 3", _NAME, "", '", "parameters": ', None, "}", leading=True)
MISTRAL = Convention("Mistral", "[TOOL_CALLS]", f"[{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]")
MISTRAL_ARGS = Convention("Mistral", "[TOOL_CALLS]", "", "[ARGS]", "[TOOL_CALLS]", "", before_name="[TOOL_CALLS]")
GRANITE = Convention("Granite", "<|tool_call|>", f"[{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]")
CONVENTIONS = HERMES, MISTRAL, MISTRAL_ARGS, GRANITE, LLAMA

THINK, END_THINK, AFTER_THOUGHT = "<think>", "</think>", "\n\n"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may put it before a call
MARKS = "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", THINK, END_THINK, PYTHON_TAG
"""Each may be one token, and a control token at that."""

# Adapters are tuned on these words, so they must never change.
_INSTRUCTIONS = """You can call these functions:
{}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{...}}}}
</tool_call>"""


def control_marks(tokenizer: Tokenizer) -> dict[str, int]:
    ids = {mark: tokenizer.token_id(mark) for mark in MARKS}
    return {mark: token for mark, token in ids.items() if token is not None and token in tokenizer.control_ids}


def writer_of(rendered: str, name: str, arguments: str) -> Convention | None:
    """The convention in which a template has written that call."""
    for each in CONVENTIONS:
        if re.search(f"{re.escape(each.marker)} ?{re.escape(each.opening + name + each.middle + arguments)}", rendered):
            return each
    return None


def with_calls_as_text(turns: list[Turn], convention: Convention) -> list[Turn]:
    written = []
    for turn in map(dict, turns):
        if calls := turn.pop("tool_calls", None):
            text = convention.write([call["function"] for call in calls])
            turn["content"] = f"{turn['content']}\n{text}" if turn["content"] else text
        written.append(turn)
    return written


def with_tools_as_text(turns: list[Turn], tools: list[Any] | None, *, has_system: bool) -> list[Turn]:
    """The fallback: Hermes' convention, in messages that any template takes."""
    plain: list[Turn] = []
    for before, turn in zip([{"role": ""}, *turns], with_calls_as_text(turns, HERMES), strict=False):
        if turn["role"] == "tool":
            turn = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
        if before["role"] == "tool" and turn["role"] == "user":  # some templates want the roles to alternate
            plain[-1]["content"] += f"\n{turn['content']}"
        else:
            plain.append(turn)
    if not tools:
        return plain
    # Without `strict`, which is for the sampler, so that asking for it does not change what a tuned model sees.
    functions = ({key: value for key, value in tool["function"].items() if key != "strict"} for tool in tools)
    text = _INSTRUCTIONS.format("\n".join(json.dumps(each, ensure_ascii=False) for each in functions))
    if plain and plain[0]["role"] in ("system", "developer"):
        plain[0]["content"] += f"\n\n{text}"
    elif has_system or not plain:
        plain.insert(0, {"role": "system", "content": text})
    else:
        plain[0]["content"] = f"{text}\n\n{plain[0]['content']}"
    return plain


def with_short_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral's templates refuse any id but one of nine letters and digits."""

    def short(given: str) -> str:
        return given if re.fullmatch(r"[a-zA-Z0-9]{9}", given) else hashlib.sha256(given.encode()).hexdigest()[:9]

    for turn in (turns := list(map(dict, turns))):
        if turn["role"] == "tool":
            turn["tool_call_id"] = short(turn.get("tool_call_id", ""))
        if "tool_calls" in turn:
            turn["tool_calls"] = [call | {"id": short(call.get("id", ""))} for call in turn["tool_calls"]]
    return turns
