"""Recognizes a record's shape by its keys, and converts it to one of the few kinds of example that we train."""

import os.path
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import msgspec

from ltserve.data import chats, images, tables
from ltserve.data.chats import ChatConverter
from ltserve.data.nulls import Json
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import ColumnRole, Method
from ltserve.text.examples import Chat, Document, Line, Pair, Preference, RawPreference, RawPrompt

_CHAT_KEYS = "messages", "conversations", "conversation"
_TEXT_OR_MESSAGES = "prompt", "completion", "chosen", "rejected"
_ALPACA_OUTPUTS, _ALPACA_INPUTS = ("output", "response"), ("input", "context")
_CHAT_OPTIONS = "parallel_tool_calls", "chat_template_kwargs"
_ANSWER_LIKE = re.compile(r"label|answer|output|response|target|summary|intent|category|class|sentiment")


@dataclass(frozen=True)
class ParsedRecord:
    shape: str
    line: Line | RawPrompt
    messages: list[Json]  # of a chat, in OpenAI's form
    unused_keys: set[str]


class ShapeReader:
    def __init__(
        self,
        method: Method | None,
        columns: Mapping[ColumnRole, str] | None,
        folder: Path | None = None,
        reads_images: Callable[[], bool] = lambda: True,
    ) -> None:
        """`method` picks among the shapes of a record that has several. With `columns`, strings become chats.

        Images may be paths only if there is a `folder` for them to start from. A column of them is left unused unless
        the model `reads_images`, since data for text models often has one, of links for instance.
        """
        self._method, self._folder, self._reads_images = method, folder, reads_images
        self._columns = {role: tables.column_name(name) for role, name in (columns or {}).items()}
        self._given = columns or {}

    def is_header(self, names: Collection[str]) -> bool:
        if not set(self._columns.values()) <= set(names):
            return False
        shape = self._shape_of(self._renamed({name: name for name in names}))
        return shape is not None and (shape != "text" or len(names) == 1 or "text" in self._columns)

    def refusal(self, keys: list[str]) -> LtserveError:
        """Explains why a record with these keys has no shape."""
        has = f"its columns are {keys!r:.500}"
        names = [*map(tables.column_name, keys)]
        if missing := [self._given[role] for role, name in self._columns.items() if name not in names]:
            return LtserveError(f"--columns names {missing[0]!r:.60}, and {has}")
        first, second = ([f"{key:.60}" for key in keys if key.isprintable()] + ["NAME", "NAME"])[:2]
        option = f"prompt={first}" + f",completion={second}" * (self._method != "grpo")
        return LtserveError(
            f"{has}, which are not those of a known shape; say which are which, such as --columns "
            f"{option if re.fullmatch(r'[^ ]*', option) else repr(option)}, or the hyperparameter `columns` in the API"
            + "; for plain text, give --columns text=text"
            * ("text" in names)
        )

    def parse(self, fields: Json, *, typed_by_hand: bool, filled_with_nulls: bool) -> ParsedRecord:
        spellings = {tables.column_name(key): key for key in fields}
        spellings |= {key: key for key in fields if key in spellings}  # the exact name wins over another case of it
        if not spellings.keys() >= set(self._columns.values()):
            raise self.refusal(list(fields))
        spellings = self._renamed(spellings)
        values = {name: fields[key] for name, key in spellings.items() if fields[key] is not None}
        if typed_by_hand:
            values = {name: self._from_cell(name, cell) for name, cell in values.items()}
        if values.keys() >= {"prompt", "completion"}:  # beside a whole pair, a scalar there is only an id
            values = {name: each for name, each in values.items() if name not in _CHAT_KEYS or _holds_messages(each)}
        # A record with a null answer is incomplete, even if it also has a `text`.
        if (shape := self._shape_of(values)) in (None, "text"):
            shape = self._shape_of(spellings) or shape
        if shape is None:
            raise self.refusal(list(fields))
        found = ((key, listed) for key in images.COLUMNS if (listed := images.listed(values.get(key))))
        image_key, column = next((each for each in found if self._reads_images()), ("", []))
        # Images need the chat template, and a row whose cell is empty must be trained like the other rows.
        no_images = {key for key in images.COLUMNS if key in spellings and values.get(key) in (None, "", [], "[]")}
        templated = bool(self._columns or column or (no_images and self._reads_images()))
        record = _Record(values, column, self._folder, templated=templated, filled_with_nulls=filled_with_nulls)
        name, line = record.convert(shape, self._method)
        unused = {
            spellings[name] for name in values.keys() - record.used - {image_key} - no_images
        } | record.converter.ignored_keys
        return ParsedRecord("your columns" if self._columns else name, line, record.messages, unused)

    def _renamed(self, keys: dict[str, str]) -> dict[str, str]:
        """Gives the chosen columns the names of their roles, and hides those that would make another shape."""
        if not self._columns:
            return keys
        implied = {"system", "tools", "chosen", "rejected", "prompt", "completion", *images.COLUMNS}
        if self._columns.keys() & {"text", "completion", "messages"}:
            implied -= {"chosen", "rejected"} | ({"prompt", "completion"} if "text" in self._columns else set())
        if self._columns.keys() & {"chosen", "rejected"}:
            implied -= {"completion"}
        others = {name: key for name, key in keys.items() if name not in self._columns.values()}
        kept = {name if name in implied else f" {name}": key for name, key in others.items()}
        return kept | {role: keys[name] for role, name in self._columns.items()}

    def _from_cell(self, name: str, cell: str) -> Any:
        if name in _TEXT_OR_MESSAGES and chats.spells_messages(cell):
            return chats.decoded(cell, name)
        if name in (*_CHAT_KEYS, "tools", "functions", "preferred_output", "non_preferred_output"):
            return cell
        # Without a chat template, the spaces between a prompt and its completion are the user's to choose.
        return tables.tidy(cell, keep_spaces=name == "text" or (name in _TEXT_OR_MESSAGES and not self._columns))

    def _shape_of(self, keys: Collection[str]) -> str | None:
        has, method = set(keys).issuperset, self._method
        is_chat = any(key in keys for key in _CHAT_KEYS)
        is_alpaca = "instruction" in keys and any(key in keys for key in _ALPACA_OUTPUTS)
        if method == "grpo":
            return "prompt" if is_chat or has({"prompt"}) or has({"instruction"}) else None
        if has({"preferred_output"}) or has({"non_preferred_output"}):
            return "openai_preference"
        # Many preference sets also have the chosen answer in a supervised shape.
        is_supervised = has({"messages"}) or has({"prompt", "completion"}) or (method == "supervised" and is_alpaca)
        if has({"chosen", "rejected"}) and (method == "dpo" or not is_supervised):
            return "preference"
        if is_chat or has({"prompt", "completion"}) or is_alpaca:
            return "chat" if is_chat else "pair" if has({"prompt", "completion"}) else "alpaca"
        if "text" in keys and ("text" in self._columns or not any(map(_ANSWER_LIKE.match, keys))):
            return "text"
        return None


class _Record:
    """Converts one record, and notes which of its keys were used."""

    def __init__(
        self, values: Json, image_column: list[Any], folder: Path | None, *, templated: bool, filled_with_nulls: bool
    ) -> None:
        self._values, self._templated, self._filled = values, templated, filled_with_nulls
        self._images, self._folder = image_column, folder
        self.converter = ChatConverter(None, filled_with_nulls=filled_with_nulls)
        self.used: set[str] = set()
        self.messages: list[Json] = []

    def convert(self, shape: str, method: Method | None) -> tuple[str, Line | RawPrompt]:
        if shape == "text":
            if self._images:
                raise LtserveError("plain text cannot have images; make it a chat, or a prompt and a completion")
            return "plain text", Document(self._text("text"))
        if shape == "openai_preference":
            return "OpenAI's preferences", self._openai_preference()
        if shape == "pair" and str(self._values.get("label", self._values.get(" label"))).lower() == "false":
            raise LtserveError("`label` marks its completion as a bad one, as for KTO; remove it, or use DPO's pairs")
        if shape == "alpaca" or (shape in ("preference", "prompt") and self._is_alpaca_prompt()):
            name = "Alpaca's instructions"
        elif shape != "pair" and (key := next((key for key in _CHAT_KEYS if key in self._values), None)):
            name = "chats" if key == "messages" else "ShareGPT's conversations"
        elif self._templated or any(isinstance(self._values.get(key), list | dict) for key in self._parts(shape)):
            name = "messages under " + " and ".join(key for key in self._parts(shape) if key in self._values)
        else:
            return self._untemplated(shape)
        self._open_chat(self._values)
        if shape == "preference":
            return f"preferences, as {name}", self._preference()
        if shape == "chat" or (shape == "prompt" and self._values.keys() & set(_CHAT_KEYS)):
            messages = self.converter.messages(self._take(*_CHAT_KEYS), "messages")
        elif shape == "prompt":
            messages = self._prompt()
        elif shape == "alpaca":
            messages = [*self._alpaca_prompt(), *self._turns("assistant", *_ALPACA_OUTPUTS)]
        else:  # as in TRL, earlier answers within the prompt are not trained
            history = [turn | {"weight": 0} if turn.get("role") == "assistant" else turn for turn in self._prompt()]
            messages = _joined(history, self._turns("assistant", "completion"))
        return name, msgspec.convert(self._chat(messages), Chat)

    @staticmethod
    def _parts(shape: str) -> list[str]:
        return ["prompt", *{"pair": ["completion"], "preference": ["chosen", "rejected"]}.get(shape, [])]

    def _untemplated(self, shape: str) -> tuple[str, Line | RawPrompt]:
        if shape == "prompt":
            return "strings under prompt", RawPrompt(self._text("prompt"))
        if shape == "pair":
            return "strings under prompt and completion", Pair(self._text("prompt"), self._text("completion"))
        chosen, rejected = self._text("chosen"), self._text("rejected")
        if "prompt" in self._values:
            return "preferences, as strings", RawPreference(self._text("prompt"), chosen, rejected)
        if others := sorted(self._values.keys() & {"question", "input", "query", "context", "system"}):
            raise LtserveError(f"it has `{others[0]}` and no `prompt`; name the prompt with --columns prompt=NAME")
        # The prompt is what both start with, up to the space before the first word that differs.
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        end = max(shared.rfind(" "), shared.rfind("\n") + 1 or -1)
        end = len(shared) if end <= 0 else end
        return "preferences, as strings", RawPreference(shared[:end], chosen[end:], rejected[end:])

    def _openai_preference(self) -> Preference:
        given = msgspec.convert(chats.decoded(self._take("input"), "input") or {}, Json)
        self._open_chat(given)
        history = self.converter.messages(given.get("messages"), "messages")
        keys = "preferred_output", "non_preferred_output"
        answers = {key: self.converter.messages(self._take(key), key) for key in keys}
        self._values = given
        return msgspec.convert({"input": self._chat(history), **answers}, Preference)

    def _preference(self) -> Preference:
        chosen, rejected = self._turns("assistant", "chosen"), self._turns("assistant", "rejected")
        if chosen[:-1] != rejected[:-1]:
            raise LtserveError("`chosen` and `rejected` must differ only in their last message")
        earlier, has_list = chosen[:-1], isinstance(self._values.get("prompt"), list)
        if not has_list and any(turn.get("role") == "user" for turn in earlier):
            self._take("prompt")  # a string here repeats the question, which both answers already follow
            history = earlier
        else:
            is_chat = "prompt" not in self._values and self._values.keys() & set(_CHAT_KEYS)
            history = self.converter.messages(self._take(*_CHAT_KEYS), "messages") if is_chat else self._prompt()
            history = _joined(history, earlier) if has_list or is_chat else earlier + history
        answers = {"preferred_output": chosen[-1:], "non_preferred_output": rejected[-1:]}
        return msgspec.convert({"input": self._chat(history), **answers}, Preference)

    def _is_alpaca_prompt(self) -> bool:
        return "instruction" in self._values and not self._values.keys() & {"prompt", *_CHAT_KEYS}

    def _prompt(self) -> list[Json]:
        if self._is_alpaca_prompt():
            return self._alpaca_prompt()
        if self._templated and "input" in self._values:
            return [self._question("prompt")]
        return self._turns("user", "prompt")

    def _alpaca_prompt(self) -> list[Json]:
        history = msgspec.convert(chats.decoded(self._take("history"), "history") or [], list[tuple[str, str]])
        roles = "user", "assistant"
        earlier = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
        return [*earlier, self._question("instruction")]

    def _question(self, key: str) -> Json:
        given = [each for each in (key, *_ALPACA_INPUTS) if each == key or each in self._values]
        if not (parts := [text for text in map(self._text, given) if text.strip()]):
            raise LtserveError(f"`{key}` is empty")
        return {"role": "user", "content": "\n\n".join(parts)}

    def _turns(self, role: str, *keys: str) -> list[Json]:
        """The messages under the first of `keys` that the record has. A string is one message."""
        key = next((key for key in keys if key in self._values), keys[0])
        if isinstance(self._values.get(key), list | dict):
            return self.converter.messages(self._take(key), key)
        if not (text := self._text(key)).strip() and role == "user":
            raise LtserveError(f"`{key}` is empty")
        return [{"role": role, "content": text}]

    def _open_chat(self, values: Json) -> None:
        given = [values[key] for key in ("tools", "functions") if values.get(key)]
        if len(given) > 1:
            raise LtserveError("it has both `tools` and `functions`; keep one")
        self.used |= {"tools", "functions"}
        self.converter = ChatConverter(given[0] if given else None, filled_with_nulls=self._filled)

    def _chat(self, messages: list[Json]) -> Json:
        has_own = messages and messages[0].get("role") in ("system", "developer")
        if "system" in self._values and not has_own and (system := self._text("system")).strip():
            messages = [{"role": "system", "content": system}, *messages]
        self.messages = messages = images.with_images(messages, self._images, self._folder)
        options = {key: chats.decoded(self._take(key), key) for key in _CHAT_OPTIONS}
        if self._filled and isinstance(kwargs := options["chat_template_kwargs"], dict):
            options["chat_template_kwargs"] = {key: each for key, each in kwargs.items() if each is not None}
        chat = {"messages": messages, "tools": self.converter.tools() or None, **options}
        return {key: each for key, each in chat.items() if each is not None}

    def _take(self, *keys: str) -> Any:
        key = next((key for key in keys if key in self._values), keys[0])
        self.used.add(key)
        return self._values.get(key)

    def _text(self, key: str) -> str:
        """Whole numbers and booleans are spelled as in JSON, since labels are often stored so."""
        if isinstance(value := self._take(key), int):
            return str(value).lower()
        if not isinstance(value, str):
            raise LtserveError(f"`{key}` must be text, and it is {'missing' if value is None else f'{value!r:.60}'}")
        return value


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and chats.spells_messages(value))


def _joined(prompt: list[Json], answer: list[Json]) -> list[Json]:
    """Joins two lists of messages, of which the second may repeat the end of the first."""
    said = [[(turn.get("role"), turn.get("content")) for turn in turns] for turns in (prompt, answer)]
    counts = range(1, min(len(prompt), len(answer)) + 1)
    repeats = (n for n in counts if said[0][-n:] == said[1][:n] and any(role == "user" for role, _ in said[1][:n]))
    if (
        prompt and said[1][1 : len(prompt) + 1] == said[0] and said[1][0][0] == "system"
    ):  # or all of it, after a system message
        return [answer[0], *prompt, *answer[len(prompt) + 1 :]]
    return prompt + answer[max(repeats, default=0) :]


def parse_columns(option: str) -> dict[ColumnRole, str]:
    """Parses --columns. A comma ends a name only if a role follows it, so a header may have commas."""
    roles = "|".join(get_args(ColumnRole))
    pairs = [part.partition("=") for part in re.split(r",\s*(?=\w+\s*=)", option)]
    columns = {role.strip().lower(): name.strip() for role, _, name in pairs}
    if len(columns) < len(pairs) or not all(name and re.fullmatch(roles, role) for role, name in columns.items()):
        raise LtserveError(
            f"--columns is {option!r:.200}; write it like prompt=Question,completion=Answer, "
            f"with each of these at most once: {roles.replace('|', ', ')}"
        )
    return msgspec.convert(columns, dict[ColumnRole, str])
