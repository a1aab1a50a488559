"""Reads CSV and TSV files as spreadsheets save them. The header decides the separator, so nothing is guessed."""

import csv
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice

from ltserve.spec.errors import LtserveError

HeaderTest = Callable[[Collection[str]], bool]
"""Whether a row with these `column_name`s is the header."""

MAX_TITLE_LINES = 50
MAX_CELL_CHARACTERS = 16 << 20
_SEPARATORS = ",", "\t", ";", "|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas need no quotes

csv.field_size_limit(max(MAX_CELL_CHARACTERS, csv.field_size_limit()))


class NoHeader(LtserveError):
    """No row passed the test. `columns` are those of the row that looks most like a header."""

    def __init__(self, columns: list[str]) -> None:
        super().__init__(f"its columns are {columns!r:.500}")
        self.columns = columns


def column_name(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).lstrip("\ufeff").strip().casefold()


def has_tabbed_header(line: str, is_header: HeaderTest) -> bool:
    return "\t" in line and is_header([*map(column_name, _cells(line, "\t"))])


def tidy(cell: str, *, keep_spaces: bool) -> str:
    """Composes accents, and removes stray spaces, though not indentation. `keep_spaces` removes only padding."""
    cell = unicodedata.normalize("NFC", cell)
    if keep_spaces and not (cell.startswith(" ") and cell.endswith(" ")):
        return cell
    return re.sub(r"\A (?=\S)", "", cell).rstrip(" ")


def rows(lines: Iterator[str], is_header: HeaderTest) -> Iterator[tuple[int, dict[str, str] | LtserveError]]:
    """Yields each row's line number, with its cells under their headers, or with what is wrong with it."""
    top = list(islice(lines, MAX_TITLE_LINES))
    skipped, separator = _find_header(top, is_header)
    padded = separator != "\t" and f"{separator} " in re.sub(r'"[^"]*"', '""', top[skipped])
    reader = csv.reader(chain(top[skipped:], lines), delimiter=separator, skipinitialspace=padded, strict=True)
    number = skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        names = [*map(column_name, header)]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise LtserveError(f"it has two columns named {repeated[0]!r:.60}")
        width = max(i for i, name in enumerate(names, 1) if name)
        number = skipped + reader.line_num + 1
        for row in reader:
            if any(cell.strip() for cell in row[width:]):
                advice = f"put quotes around a value that has {separator!r} in it"
                yield number, LtserveError(f"it has {len(row)} values, and the header {width}; {advice}")
            elif any(cell.strip() for cell in row) and not _repeats(row, names):
                yield number, {name: cell for name, cell in zip(header, row + [""] * width, strict=False) if name}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise LtserveError(
            f"the row at line {number} is not valid CSV ({error}); a value that starts with a quote must end with "
            "one, and have those inside it doubled"
        ) from None


def _repeats(row: list[str], names: list[str]) -> bool:
    """Whether the row is the header again, as where two files were joined."""
    return len(row) == len(names) and all(
        column_name(cell).strip('"') == name for cell, name in zip(row, names, strict=True)
    )


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _find_header(top: list[str], is_header: HeaderTest) -> tuple[int, str]:
    """Returns the index of the header's line, and its separator."""
    likeliest: list[str] = []
    for index, line in enumerate(top):
        splits = sorted(((_cells(line, each), each) for each in _SEPARATORS), key=lambda split: -len(split[0]))
        for cells, separator in splits:
            if is_header([name for name in map(column_name, cells) if name]):
                return index, separator if len(cells) > 1 else _NO_SEPARATOR
        named = [cell.strip() for cell in splits[0][0] if cell.strip()]
        if len(likeliest) < 2 and len(named) > len(likeliest):
            likeliest = named
    raise NoHeader(likeliest)
