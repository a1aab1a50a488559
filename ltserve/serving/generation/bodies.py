"""Parses JSON request bodies. An unsupported parameter is an error, unless it cannot change the answer."""

import re
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from ltserve.serving.generation.params import Params
from ltserve.spec.errors import InvalidRequest

P = TypeVar("P", bound=Params)

# Bookkeeping and hints: the answer is the same with or without them.
_IGNORED = re.compile(
    r"(\w+_)?metadata|prompt_cache_\w+|cache_control|(request|session|trace)_id|safety_identifier|user"
    r"|parallel_tool_calls|prediction|service_tier|store"
)

# Features that are not implemented, each with the values that turn it off and so are accepted.
_NEUTRAL: dict[str, list[Any]] = {
    "background": [False],
    "bad_words": [[]],
    "best_of": [1],
    "continue_final_message": [False],  # supported only in a chat
    "echo": [False],  # unsupported only in a chat
    "function_call": ["none", "auto"],
    "functions": [[]],
    "include": [[], ["reasoning.encrypted_content"]],  # supported only in a response
    "integrations": [[]],
    "length_penalty": [1],
    "modalities": [["text"]],
    "priority": [0],
    "suffix": [""],
    "tool_choice": ["none", "auto"],  # this and `tools` are unsupported only in a completion
    "tools": [[]],
    "top_logprobs": [0],
    "truncation": ["disabled"],
    "use_beam_search": [False],
}

MAX_VALUES = 1 << 20  # decoding holds the GIL, so more JSON values would stall the streams even from a thread
_SHOWN_BYTES = 80

# Values stay unparsed until their field is known, so a huge one that nothing reads costs only a scan.
_OBJECT = msgspec.json.Decoder(dict[str, Raw])
_NULL = Raw(b"null")


def parse(body: bytes, params_type: type[P]) -> P:
    """Decode and validate a request body. A null value is the same as leaving the parameter out."""
    check_value_count(body, MAX_VALUES)
    try:
        given = _OBJECT.decode(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body must be a JSON object, with no lone surrogate: {_reason(error)}") from None

    decoders, required = _fields(params_type)
    values = {}
    for name, raw in given.items():
        if raw == _NULL or (name not in decoders and _IGNORED.fullmatch(name[:_SHOWN_BYTES])):
            continue
        if name not in decoders:
            _check_neutral(name, raw)
            continue
        try:
            values[name] = decoders[name].decode(raw)
        except (ValueError, RecursionError) as error:
            reason = _reason(error).replace("`$", f"`{name}")
            raise InvalidRequest(f"`{name}` cannot be {_show(raw)}: {reason}", param=name) from None
    if missing := required - values.keys():
        raise InvalidRequest(f"`{min(missing)}` is required", param=min(missing), code="missing_required_parameter")
    return params_type(**values)


def unsupported(name: str, detail: str = "; leave it out") -> InvalidRequest:
    return InvalidRequest(f"`{name}` is not supported{detail}", param=name, code="unsupported_parameter")


def check_value_count(body: bytes, limit: int) -> None:
    if (count := sum(map(body.count, b",[{"))) > limit:  # an upper bound on the values, and quick to count
        raise InvalidRequest(f"The body has {count} commas and opening brackets; the limit is {limit}")


@cache
def _fields(params_type: type[Params]) -> tuple[dict[str, msgspec.json.Decoder[Any]], set[str]]:
    fields = msgspec.structs.fields(params_type)
    decoders = {field.name: msgspec.json.Decoder(field.type) for field in fields}
    return decoders, {field.name for field in fields if field.required}


def _check_neutral(name: str, raw: Raw) -> None:
    name = name[:_SHOWN_BYTES]
    if name not in _NEUTRAL:
        raise unsupported(name)
    try:
        neutral = len(raw) <= _SHOWN_BYTES and msgspec.json.decode(raw) in _NEUTRAL[name]
    except ValueError:
        neutral = False
    if not neutral:
        allowed = msgspec.json.encode(_NEUTRAL[name][0]).decode()
        raise unsupported(name, f" as {_show(raw)}; leave it out, or send {allowed}")


def _show(raw: Raw) -> str:
    return bytes(raw)[:_SHOWN_BYTES].decode(errors="replace") + ("..." if len(raw) > _SHOWN_BYTES else "")


def _reason(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else f"{error!s:.300}"
