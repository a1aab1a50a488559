"""What a function's schema says about each of its values. The grammar and the reader of a call both go by this."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from ltserve.spec.errors import InvalidRequest
from ltserve.text.keywords import ENFORCED, Schema, relaxed, resolve
from ltserve.text.messages import FunctionDeclaration

MAX_BRANCHES = 1024  # of one value's schema; a larger union is left whole
MAX_PARTS = 128  # of the schemas that combine into a function's parameters; the rest are not followed

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ANY_TYPE = frozenset([*_TYPES.values(), "null"])
_COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


@dataclass(frozen=True)
class Signature:
    parameters: Schema
    enforced: bool = False  # the grammar holds the arguments to `parameters`

    @classmethod
    def of(cls, function: FunctionDeclaration, *, forced: bool) -> "Signature":
        schema = function.parameters or {}
        if not (forced or function.strict):
            return cls(schema)
        if schema.get("type", "object") != "object":
            raise InvalidRequest(f"The parameters of {function.name!r} must have the type 'object'", param="tools")
        try:
            schema = relaxed(schema)
        except RecursionError:
            raise InvalidRequest("The schema is nested too deeply", param="tools") from None
        takes_none = all(key == "type" or (key in ("properties", "required") and not schema[key]) for key in schema)
        return cls(schema | {"type": "object"} | ({"additionalProperties": False} if takes_none else {}), True)

    def branches(self, schema: Any) -> list[Schema]:
        """Splits a schema into alternatives, with only the keywords that a grammar enforces. `{}` allows any value."""
        found: list[Schema] = []
        pending, followed = [schema], set[int]()
        for _ in range(MAX_BRANCHES):
            if not pending:
                return found
            if len(pending) > MAX_BRANCHES:
                break
            given = pending.pop()
            if given is False:
                continue
            each = {key: given[key] for key in given if key in ENFORCED} if isinstance(given, dict) else {}
            match each:
                case {"$ref": str(reference), **rest} if (
                    isinstance(target := resolve(self.parameters, reference), dict) and rest.items() <= target.items()
                ):
                    pending += [] if id(target) in followed else [target]  # a second visit would add nothing
                    followed.add(id(target))
                case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": [_] as options} if len(each) == 1:
                    pending += reversed(options)
                case {"type": list(names)}:
                    pending += (each | {"type": name} for name in reversed(names))
                case {"const": value, **rest} if "enum" not in rest:
                    pending.append(rest | {"enum": [value]})
                case {"enum": list(values)} if "type" not in each:
                    pending += (each | {"type": name} for name in dict.fromkeys(map(type_of, values)))
                case {"type": "null"} if not each.keys() & _COMBINATORS:  # other types' keywords do not apply
                    excluded = isinstance(each.get("enum"), list) and None not in each["enum"]
                    found += [] if excluded else [{"type": "null"}]
                case _:
                    found.append(each)
        return [schema]

    def parameter(self, key: str) -> Any:
        """The schema of one parameter."""
        return _member(self.members, key)

    def in_order(self, value: Any, schema: Any) -> Any:
        """`value` with each object's keys in the order of its schema, which is the only one that a grammar allows."""
        if not isinstance(value, dict | list):
            return value
        branches = self.branches(schema)
        if isinstance(value, list):
            array = next((each for each in branches if each.keys() & {"items", "prefixItems"}), {})
            leading = array["prefixItems"] if isinstance(array.get("prefixItems"), list) else []
            schemas = chain(leading, [array.get("items")] * len(value))
            return list(map(self.in_order, value, schemas))
        objects = (each for each in map(self._flattened, branches) if value.keys() <= each["properties"].keys())
        members = next(objects, None) or self._flattened(schema)
        keys = dict.fromkeys([*members["properties"], *members["required"], *value])
        return {key: self.in_order(value[key], _member(members, key)) for key in keys if key in value}

    @cached_property
    def members(self) -> Schema:
        """`parameters` as one object with just `properties`, `required` and `additionalProperties`, which may be None.

        Arguments that are written one by one can be held to no more than this.
        """
        return self._flattened(self.parameters)

    def _flattened(self, root: Any) -> Schema:
        parts_left = MAX_PARTS

        def flatten(schema: Any) -> Schema:
            nonlocal parts_left
            options = []
            for branch in self.branches(schema) if parts_left > 0 else ():
                if parts_left <= 0 or branch.get("type", "object") != "object":
                    continue
                parts_left -= 1
                parts = [{"anyOf": branch[key]} for key in ("anyOf", "oneOf") if isinstance(branch.get(key), list)]
                parts += branch["allOf"] if isinstance(branch.get("allOf"), list) else []
                parts += [resolve(self.parameters, branch["$ref"])] if "$ref" in branch else []
                options.append(_merged([_own_members(branch), *map(flatten, parts[:MAX_PARTS])], "allOf"))
            return _merged(options or [_own_members({})], "anyOf")

        return flatten(root)


class PossibleValues:
    """The types that a schema may allow. Unlike `Signature.branches`, this follows every combination of keywords."""

    def __init__(self, root: Schema, schema: Any) -> None:
        self._root = root
        self._walked: dict[int, frozenset[str]] = {}
        self._enums: list[list[Any]] = []
        self.types = self._walk(schema, MAX_PARTS)

    def lists(self, text: str) -> bool:
        """Whether an `enum` or a `const` names this string."""
        return any(text in values for values in self._enums)

    def _walk(self, schema: Any, depth_left: int) -> frozenset[str]:
        if not isinstance(schema, dict):
            return frozenset() if schema is False else _ANY_TYPE
        if id(schema) in self._walked:
            return self._walked[id(schema)]
        if not depth_left or len(self._walked) >= MAX_BRANCHES:
            return _ANY_TYPE
        self._walked[id(schema)] = frozenset()  # a cycle adds no type
        types = _ANY_TYPE
        names = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        if named := {name for name in _ANY_TYPE if name in names}:
            types &= named | ({"integer"} if "number" in named else set())
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
            self._enums.append(values)
            types &= set(map(type_of, values))
        if "$ref" in schema:
            types &= self._walk(resolve(self._root, schema["$ref"]), depth_left - 1)
        for keyword in "allOf", "anyOf", "oneOf":
            if isinstance(parts := schema.get(keyword), list):
                found = {self._walk(each, depth_left - 1) for each in parts}
                types = types.intersection(*found) if keyword == "allOf" else types & frozenset().union(*found)
        self._walked[id(schema)] = types = types | {"null"} if schema.get("nullable") is True else types
        return types


def takes_other_keys(members: Schema) -> bool:
    """An object that lists its keys gets no others unless it asks for them, or a model would invent them."""
    others = members.get("additionalProperties")
    return others is not False and (others is not None or not (members.get("properties") or members.get("required")))


def _member(members: Schema, key: str) -> Any:
    return members["properties"].get(key, members["additionalProperties"] or {})


def _own_members(schema: Schema) -> Schema:
    properties, required, others = schema.get("properties"), schema.get("required"), schema.get("additionalProperties")
    if isinstance(patterned := schema.get("patternProperties"), dict) and patterned:
        others = {"anyOf": [*patterned.values(), *([others] if others else [])]}
    return {
        "properties": properties if isinstance(properties, dict) else {},
        "required": [key for key in required if isinstance(key, str)] if isinstance(required, list) else [],
        "additionalProperties": others,
    }


def _merged(objects: list[Schema], keyword: str) -> Schema:
    """One object for `allOf` or `anyOf` those. Each property follows only the objects that list it."""
    if len(objects) == 1:
        return objects[0]

    def combined(schemas: list[Any]) -> Any:
        return schemas[0] if all(each == schemas[0] for each in schemas) else {keyword: schemas}

    listed: dict[str, list[Any]] = {}
    for each in objects:
        for key, schema in each["properties"].items():
            listed.setdefault(key, []).append(schema)
    counts = Counter(key for each in objects for key in dict.fromkeys(each["required"]))
    others = [each["additionalProperties"] for each in objects]
    closed = (any if keyword == "allOf" else all)(each is False for each in others)
    explicit = [each for each in others if each is not None and each is not False]
    return {
        "properties": {key: combined(schemas) for key, schemas in listed.items()},
        "required": [key for key, count in counts.items() if keyword == "allOf" or count == len(objects)],
        "additionalProperties": False if closed else combined(explicit or [None]),
    }


def is_simple_string(branch: Schema) -> bool:
    """Whether a branch is a string with at most a list of values, or bounds on its length."""
    if branch.get("type") != "string":
        return False
    if branch.keys() == {"type", "enum"}:
        return isinstance(branch["enum"], list) and any(isinstance(value, str) for value in branch["enum"])
    return all(
        key == "type" or (key in ("minLength", "maxLength") and type(value) is int) for key, value in branch.items()
    )


def needs_quotes(branches: list[Schema]) -> bool:
    """Whether a value can be held to its schema only as JSON, even in a syntax whose strings are bare."""
    may_be_string = any(branch.get("type", "string") == "string" for branch in branches)
    return may_be_string and not all(is_simple_string(branch) or branch.keys() <= {"type"} for branch in branches)
