"""Reads the rows that call commands and --samples take: text, CSV, TSV or JSON Lines.

A fault of a whole file is raised as it is read. A fault of one row is raised when that row's
values are asked for, so that the caller can go on to the next.
"""

import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from slipway import bounded_json
from slipway.errors import InvalidRequest, SlipwayError
from slipway.quoting import shown
from slipway.wire import MAX_TEXT_BYTES
from slipway_build import tables
from slipway_build.tables import MAX_ROW_CHARACTERS, TOO_LONG, Line

STDIN = Path("-")
TEXT = "text"
_JSON_LINES = (".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
# Read as lines, these would give brackets or bytes as texts.
_OTHER_FORMATS = (".json", ".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".gz", ".zip")
# If none of so many first rows has a key, the file is at fault and not its rows.
_ROWS_SEARCHED = 100
# What stands for bytes that are not UTF-8, and half of a character that JSON spelled.
_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRow(SlipwayError):
    """One row is at fault. Those after it can still be read."""


@dataclass(slots=True)
class Row:
    file: str
    line: int
    # A table's empty cell is None.
    fields: dict[str, Any]
    # Why it has no fields.
    fault: str | None = None

    @property
    def place(self) -> str:
        return f"{self.file} line {self.line}"

    def get(self, name: str) -> Any:
        """None if there is no such value."""
        if self.fault:
            raise BadRow(f"{self.place} {self.fault}")
        if name in self.fields:
            return self.fields[name]
        keys = tables.matching(name, self.fields)
        if len(keys) > 1:
            raise BadRow(f"{self.place} has both {shown(keys[0])} and {shown(keys[1])}.")
        return self.fields[keys[0]] if keys else None

    def text(self, name: str = TEXT) -> str:
        if not isinstance(value := self.get(name), str):
            raise self._lacks("a string", name, value)
        return self._checked(value)

    def texts(self, name: str) -> list[str]:
        value = self.get(name)
        if not isinstance(value, list) or not value or not all(isinstance(v, str) for v in value):
            raise self._lacks("a list of strings", name, value)
        return list(map(self._checked, value))

    def id(self, name: str) -> Any:
        """As it was written, and fit to be printed as JSON."""
        value = self.get(name)
        if isinstance(value, float) and not math.isfinite(value):
            return None  # how pandas writes a missing one
        if isinstance(value, str | list | dict):
            self._checked(
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            )
        return value

    def _checked(self, text: str) -> str:
        if not text.isascii() and _SURROGATE.search(text):
            raise BadRow(f"{self.place} is not valid UTF-8. Save the file as UTF-8.")
        return text

    def _lacks(self, wanted: str, name: str, value: object) -> BadRow:
        if value is not None:
            return BadRow(f"{self.place} has {shown(value)} under {name!r}; it must be {wanted}.")
        if tables.matching(name, self.fields):
            return BadRow(f"{self.place} has nothing under {name!r}.")
        return BadRow(f"{self.place} has no key {name!r}; it has {tables.listed(self.fields)}.")


def read_rows(path: Path, columns: Sequence[str] = ()) -> Iterator[Row]:
    """The file's rows, less blank ones. A plain line is a row with one field, `text`.

    The file must have `columns`, or else `text`. Asking for any makes a table of a file whose
    name gives no format, or JSON Lines if it begins as they do.
    """
    name, suffix, lines = name_of(path), path.suffix.lower(), _lines(path)
    if suffix in _OTHER_FORMATS:
        raise SlipwayError(
            f"{name}: {path.suffix} files are not read. Save it as .csv, as one text a line in "
            '.txt, or as one object a line, like {"text": "..."}, in .jsonl.'
        )
    if not (first := next((line for line in lines if line.text.strip()), None)):
        return
    lines = chain([first], lines)
    is_unknown = bool(columns) and suffix not in _TABLES
    if suffix in _JSON_LINES or (is_unknown and first.text.lstrip().startswith("{")):
        rows = (_json_row(name, line) for line in lines if line.text.strip())
        yield from _having(columns or [TEXT], rows)
    elif suffix in _TABLES or columns:
        for record in tables.read(name, lines, columns or [TEXT], is_tabbed=suffix == ".tsv"):
            yield Row(name, *record)
    else:
        for number, text in lines:
            if len(text) > MAX_ROW_CHARACTERS:
                yield Row(name, number, {}, TOO_LONG)
            elif text.strip():
                yield Row(name, number, {TEXT: text.removesuffix("\n")})


def read_text(path: Path) -> str:
    """The whole file, with line feeds, and no blank space at the end of it or of a line."""
    name, lines, size = name_of(path), [], 0
    for number, text in _lines(path):
        lines.append(Row(name, number, {TEXT: text.rstrip()}).text())
        if (size := size + len(text)) > MAX_TEXT_BYTES:
            raise SlipwayError(f"{name} is over {MAX_TEXT_BYTES:,} characters long.")
    return "\n".join(lines).rstrip()


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def _lines(path: Path) -> Iterator[Line]:
    """One that is over the limit is cut just past it."""
    file = sys.stdin.fileno() if path == STDIN else path
    # Bad bytes are let through as surrogates, so that they cost only their own row.
    with open(file, encoding="utf-8", errors="surrogateescape") as stream:  # noqa: PTH123
        for number in count(1):
            if not (text := stream.readline(MAX_ROW_CHARACTERS + 2)):
                return
            if number == 1 and _is_wide(text):
                raise SlipwayError(
                    f"{name_of(path)} is UTF-16, or is not text. Save the file as UTF-8."
                )
            # Files that were joined have a byte-order mark each.
            yield Line(number, text.removeprefix("\ufeff"))
            while text and not text.endswith("\n"):
                text = stream.readline(MAX_ROW_CHARACTERS)


def _is_wide(line: str) -> bool:
    return line.startswith(("\udcff\udcfe", "\udcfe\udcff")) or 3 * line.count("\0") >= len(line)


def _json_row(name: str, line: Line) -> Row:
    if len(line.text) > MAX_ROW_CHARACTERS:
        return Row(name, line.number, {}, TOO_LONG)
    try:
        value = bounded_json.loads("", line.text.rstrip())
    except InvalidRequest as error:
        return Row(name, line.number, {}, str(error).lstrip())
    return Row(name, line.number, value if isinstance(value, dict) else {TEXT: value})


def _having(keys: Sequence[str], rows: Iterator[Row]) -> Iterator[Row]:
    """The rows, unless the first hundred show that every one would fail alike."""
    seen: list[Row] = []
    for row in islice(rows, _ROWS_SEARCHED):
        seen.append(row)
        if not (missing := [key for key in keys if not tables.matching(key, row.fields)]):
            return chain(seen, rows)
    if row.fault:
        raise SlipwayError(
            f"{seen[0].place} {seen[0].fault or row.fault} JSON Lines have one whole object a line."
        )
    raise SlipwayError(
        f"{row.file} has no key {missing[0]!r}; line {row.line} has "
        f"{tables.listed(row.fields)}.{tables.advice(missing[0], keys)}"
    )
