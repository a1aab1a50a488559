"""The one reader of training data, for uploads, `lt-tune` and `lt-eval`. It checks every record before any is used."""

import hashlib
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from ltserve.data.records import MAX_RECORD_CHARACTERS, NOT_UTF8, Records, open_records
from ltserve.data.shapes import ParsedRecord, ShapeReader
from ltserve.data.tables import NoHeader
from ltserve.spec.errors import LtserveError
from ltserve.spec.training import Columns, DataSource, Method
from ltserve.text.examples import Chat, Line, Preference, RawPrompt

SHOWN_ERRORS = 20


@dataclass(frozen=True)
class DataLine:
    number: int
    fields: dict[str, Any]  # as written, unknown keys included
    parsed: Line | RawPrompt
    messages: list[dict[str, Any]]  # of a chat, in OpenAI's form


@dataclass
class FileSummary:
    format: str = ""
    unit: str = "line"
    sha256: str = ""  # of the records; for JSONL, of the lines without byte-order marks, blanks and carriage returns
    shapes: Counter[tuple[str, bool]] = field(default_factory=Counter)  # each with whether the template applies
    ignored_keys: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        shapes = (
            f"{shape}, {'with' if templated else 'without'} the chat template" for shape, templated in self.shapes
        )
        return f"{self.format} that holds {'; and '.join(shapes)}"

    def add(self, record: ParsedRecord) -> None:
        self.shapes[record.shape, isinstance(record.line, Chat | Preference)] += 1
        if len(self.ignored_keys) < SHOWN_ERRORS:
            self.ignored_keys |= record.unused_keys


def scan(
    source: DataSource,
    title: str,
    take: Callable[[DataLine], None],
    method: Method | None = None,
    columns: Columns | None = None,
    stop: threading.Event | None = None,
    reads_images: Callable[[], bool] = lambda: True,
) -> FileSummary:
    """Passes each record to `take`, and reports all errors by their place. `title` is what they call the data."""
    location = Path(source.location)
    folder = (
        (location if location.is_dir() else location.parent) if source.may_name_files and location.exists() else None
    )
    shapes, contents = ShapeReader(method, columns, folder, cache(reads_images)), hashlib.sha256()
    errors: list[tuple[int, str]] = []
    bad = 0
    try:
        with open_records(source, shapes.is_header, has_columns=bool(columns)) as records:
            summary = FileSummary(records.format, records.unit)
            for number, item in records.items:
                if stop and stop.is_set():
                    raise LtserveError("it was stopped")
                try:
                    contents.update(_read(number, item, records, shapes, summary, take) + b"\n")
                except LtserveError as error:
                    bad += 1
                    errors += [(number, str(error))] * (bad <= SHOWN_ERRORS)
    except NoHeader as error:
        raise LtserveError(f"{title} cannot be read: {shapes.refusal(error.columns)}") from None
    except LtserveError as error:
        raise LtserveError(f"{title} cannot be read: {error}") from None
    if bad:
        if not summary.shapes and len({message for _, message in errors}) == 1:
            errors = errors[:1]
        listed = [f"{summary.unit} {number}: {message}" for number, message in errors]
        rest = [f"and {bad - len(errors)} more"] * (bad > len(errors))
        raise LtserveError("\n".join([f"{title} has errors on {bad} of its {summary.unit}s:", *listed, *rest]))
    summary.sha256 = contents.hexdigest()
    return summary


def _read(
    number: int,
    item: Any,
    records: Records,
    shapes: ShapeReader,
    summary: FileSummary,
    take: Callable[[DataLine], None],
) -> bytes:
    """Parses and takes one record, and returns it as JSON."""
    if isinstance(item, LtserveError):
        raise item
    try:
        if isinstance(item, bytes):
            encoded, fields = item, msgspec.json.decode(item, type=dict[str, Any])
        else:
            encoded, fields = msgspec.json.encode(item, enc_hook=str), msgspec.convert(item, dict[str, Any])
            if len(encoded) > MAX_RECORD_CHARACTERS and records.unit != "document":
                raise LtserveError(f"it has {len(encoded)} bytes; the limit is {MAX_RECORD_CHARACTERS}")
        record = shapes.parse(fields, typed_by_hand=records.typed_by_hand, filled_with_nulls=records.filled_with_nulls)
        summary.add(record)
        take(DataLine(number, fields, record.line, record.messages))
    except UnicodeError:
        raise LtserveError(NOT_UTF8) from None
    except RecursionError:
        raise LtserveError("it is nested too deeply") from None
    except msgspec.ValidationError as error:
        raise LtserveError(f"{error!s:.300}") from None
    except msgspec.DecodeError as error:
        raise LtserveError(f"{error!s:.300}; each line must be one whole JSON object") from None
    return encoded
