"""Reads a `GrammarSource` from stdin, converts it to an llguidance grammar, and checks that it compiles.

This is a subprocess because a grammar can exhaust time, memory or the stack, and a thread cannot be killed.
"""

import contextlib
import json
import resource
import sys

from llguidance import LLMatcher, grammar_from

from ltserve.serving.generation.grammars import limits


def grammar(format: dict[str, str] | None, lark: str | None) -> str:
    parts = [{"lark_grammar": lark}] if lark else []
    if format:
        text = grammar_from(format["kind"], format["text"])  # type: ignore[arg-type]
        inner = json.loads(text)["grammars"][0] if text.startswith("{") else {"lark_grammar": text}
        parts.append(inner | {"name": "answer"})
    return json.dumps({"grammars": parts})


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (limits.VALIDATION_SECONDS + 1,) * 2)  # in case the server dies first
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (limits.VALIDATION_MEMORY,) * 2)
    try:
        text = grammar(**json.load(sys.stdin.buffer))
        answer = text, LLMatcher.validate_grammar(text, limits=limits.PARSER)
    except ValueError as error:
        answer = "", str(error)
    json.dump(answer, sys.stdout)


main()
