"""Reads the texts that call commands and --samples take: one a line, plain or as JSON Lines."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from slipway.errors import SlipwayError
from slipway.wire import MAX_REQUEST_BYTES, MAX_TEXT_BYTES

STDIN = Path("-")
_JSON_LINES = (".jsonl", ".ndjson")
# Read as lines, these would silently give headers, quotes and brackets as texts.
_OTHER_FORMATS = (".csv", ".tsv", ".json")
_MAX_LINE_CHARACTERS = MAX_REQUEST_BYTES


@dataclass(frozen=True)
class Row:
    file: str
    line: int
    fields: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.file} line {self.line}"

    def text(self, key: str = "text") -> str:
        value = self.fields.get(key)
        if not isinstance(value, str):
            raise self._lacks("a string", key)
        return value

    def texts(self, key: str) -> list[str]:
        value = self.fields.get(key)
        if not isinstance(value, list) or not value or not all(isinstance(v, str) for v in value):
            raise self._lacks("a list of strings", key)
        return value

    def _lacks(self, wanted: str, key: str) -> SlipwayError:
        found = json.dumps(self.fields[key]) if key in self.fields else ", ".join(self.fields)
        return SlipwayError(
            f'{self.place} must be a JSON Lines object with {wanted} under "{key}"; '
            f"it has {found[:200] or 'no keys'}."
        )


def read_rows(path: Path) -> Iterator[Row]:
    """The file's rows, less blank lines. A plain line is a row with one field, `text`."""
    name = _name(path)
    if path.suffix.lower() in _OTHER_FORMATS:
        raise SlipwayError(
            f"{name}: {path.suffix} files are not read. Save one text a line as .txt, or one "
            'object a line, like {"text": "..."}, as .jsonl.'
        )
    is_json = path.suffix.lower() in _JSON_LINES
    for number, line in _lines(path, name):
        if line.strip():
            yield Row(name, number, _object(line, name, number) if is_json else {"text": line})


def read_text(path: Path) -> str:
    """The whole file, with line feeds, and no blank space at the end of it or of a line."""
    name, lines, size = _name(path), [], 0
    for _, line in _lines(path, name):
        lines.append(line.rstrip())
        if (size := size + len(line) + 1) > MAX_TEXT_BYTES:
            raise SlipwayError(f"{name} is over {MAX_TEXT_BYTES:,} characters long.")
    return "\n".join(lines).rstrip()


def _name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def _lines(path: Path, name: str) -> Iterator[tuple[int, str]]:
    file = sys.stdin.fileno() if path == STDIN else path
    # Bad bytes are let through as surrogates, so that the error can name their line.
    with open(file, encoding="utf-8-sig", errors="surrogateescape") as stream:  # noqa: PTH123
        for number in count(1):
            line = stream.readline(_MAX_LINE_CHARACTERS + 1)
            if not line:
                return
            if len(line) > _MAX_LINE_CHARACTERS:
                raise SlipwayError(
                    f"{name} line {number} is over {_MAX_LINE_CHARACTERS:,} characters long."
                )
            _check_utf8(line, f"{name} line {number}")
            if number == 1 and 3 * line.count("\0") >= len(line):
                raise SlipwayError(f"{name} line 1 looks like UTF-16. Save the file as UTF-8.")
            yield number, line.removesuffix("\n")


def _check_utf8(text: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SlipwayError(f"{place} is not valid UTF-8. Save the file as UTF-8.") from None


def _object(line: str, name: str, number: int) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "it nests too deeply")
        raise SlipwayError(f"{name} line {number} is not JSON: {reason}.") from None
    _check_utf8(json.dumps(value, ensure_ascii=False), f"{name} line {number}")
    return value if isinstance(value, dict) else {"text": value}
