"""CSV and TSV: finds the header, and keeps one row's bad quotes from costing the rows after it."""

import csv
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from slipway.errors import SlipwayError
from slipway.quoting import shown
from slipway.wire import MAX_REQUEST_BYTES

MAX_ROW_CHARACTERS = MAX_REQUEST_BYTES
TOO_LONG = f"is over {MAX_ROW_CHARACTERS:,} characters long."
_BAD_QUOTES = 'has a quote that is not closed, or text after one. Inside "quotes", write " as "".'
_JOINED_ROWS = (
    "opens a quote that a later line closes, but each line is a whole row too. "
    "Save the file as CSV or JSON Lines."
)
_DELIMITERS = ",;\t|"
# A table of one column has no delimiter, so a comma in it is text. No decoded file holds this.
_NO_DELIMITER = "\ud800"
# Titles may stand above the header.
_LINES_SEARCHED = 20
_NAMES_LISTED = 20

csv.field_size_limit(MAX_ROW_CHARACTERS)


class Line(NamedTuple):
    number: int
    # With its line feed.
    text: str


class Record(NamedTuple):
    line: int
    # By column. An empty cell is None.
    cells: dict[str, str | None]
    fault: str | None = None


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    # Whether spaces follow each delimiter.
    is_spaced: bool

    @property
    def dialect(self) -> dict[str, Any]:
        return {"delimiter": self.delimiter, "skipinitialspace": self.is_spaced, "strict": True}


def matching(name: str, keys: Collection[str]) -> list[str]:
    """Those spelled as `name` is; or else those that differ only in case and outer spaces."""
    folded = name.strip().casefold()
    return [key for key in keys if key == name] or [
        key for key in keys if key.strip().casefold() == folded
    ]


def listed(names: Collection[str]) -> str:
    more = ", ..." * (len(names) > _NAMES_LISTED)
    return ", ".join(map(shown, islice(names, _NAMES_LISTED))) + more or "none"


def advice(missing: str, columns: Sequence[str]) -> str:
    return " Pass --column with the one that has the texts." * (missing == columns[0])


def read(
    file: str, lines: Iterator[Line], columns: Sequence[str], is_tabbed: bool
) -> Iterator[Record]:
    """The rows under the header that has `columns`, less blank ones."""
    header = _find_header(file, lines, columns, "\t" * is_tabbed + _DELIMITERS)
    names = header.names
    for name in columns:
        if len(found := matching(name, names)) > 1:
            raise SlipwayError(
                f"{file} has {len(found)} columns named {name!r}. Rename all but one."
            )
    for number, cells in _split(file, lines, header):
        if isinstance(cells, str):
            yield Record(number, {}, cells)
        elif "".join(cells[len(names) :]).strip():
            fault = (
                f"has {len(cells):,} cells, and the header has {len(names):,}. "
                f'Put "quotes" around a text that holds {header.delimiter!r}.'
            )
            yield Record(number, {}, fault)
        # Files that were joined repeat their header.
        elif "".join(cells).strip() and (cells != names or len(names) == 1):
            pairs = zip_longest(names, cells[: len(names)], fillvalue="")
            yield Record(number, {name: cell if cell.strip() else None for name, cell in pairs})


def _find_header(
    file: str, lines: Iterator[Line], columns: Sequence[str], delimiters: str
) -> _Header:
    """The first line that some delimiter splits into names with `columns` among them.

    It must be wider than the lines above it, or it is a row in which a value spells such a name.
    """
    above: dict[int, list[str]] = {}
    for line in islice(lines, _LINES_SEARCHED):
        widest: list[str] = []
        for header in _readings(line.text, delimiters):
            filled = [name for name in header.names if name.strip()]
            is_wider = all(len(filled) > len(other) for other in above.values())
            if is_wider and all(matching(name, filled) for name in columns):
                is_single = len(header.names) == 1
                return header._replace(delimiter=_NO_DELIMITER) if is_single else header
            widest = max(widest, filled, key=len)
        if widest:
            above[line.number] = widest
    raise _no_header(file, above or {1: []}, columns)


def _no_header(file: str, lines: dict[int, list[str]], columns: Sequence[str]) -> SlipwayError:
    """Shows the first line. That may be a title, so also the first of the commonest width."""
    widths = Counter(len(names) for names in lines.values() if len(names) > 1)
    likeliest = max(lines, key=lambda number: widths[len(lines[number])])
    missing = next((name for name in columns if not matching(name, lines[likeliest])), columns[0])
    found = (f"line {n} has {listed(lines[n])}" for n in sorted({min(lines), likeliest}))
    return SlipwayError(
        f"{file} has no header with the column {missing!r}; {'; '.join(found)}."
        + advice(missing, columns)
    )


def _readings(text: str, delimiters: Iterable[str]) -> Iterator[_Header]:
    for delimiter in delimiters:
        header = _Header([], delimiter, is_spaced=f"{delimiter} " in text)
        with suppress(csv.Error):
            yield header._replace(names=next(csv.reader([text], **header.dialect)))


def _split(
    file: str, lines: Iterator[Line], header: _Header
) -> Iterator[tuple[int, list[str] | str]]:
    """Each row's first line, and its cells or what is wrong with it."""
    # A quote left open runs on through later rows. Their lines are then read again.
    again: deque[Line] = deque()
    taken: list[Line] = []
    reread = 0

    def feed() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(lines, None):
            size = size * bool(taken) + len(line.text)
            taken.append(line)
            if size > MAX_ROW_CHARACTERS:
                raise csv.Error
            yield line.text

    while True:
        is_in_doubt = False
        with suppress(csv.Error):
            for cells in csv.reader(feed(), **header.dialect):
                if is_in_doubt := len(taken) > 1 and _are_plain_rows(taken, header):
                    break
                yield taken[0].number, cells
                taken.clear()
            else:
                return
        (number, text), *later = taken
        if (reread := reread + len(later)) > 10 * taken[-1].number:
            raise SlipwayError(
                f"{file} line {number} {_BAD_QUOTES} So do many, so reading stopped."
            )
        again.extendleft(reversed(later))
        taken.clear()
        if len(text) > MAX_ROW_CHARACTERS:
            yield number, TOO_LONG
        elif is_in_doubt:
            yield number, _JOINED_ROWS
        elif header.delimiter == "\t":
            yield number, text.removesuffix("\n").split("\t")  # many writers of TSV never quote
        else:
            yield number, _BAD_QUOTES


def _are_plain_rows(lines: Sequence[Line], header: _Header) -> bool:
    """Whether each is a whole row of TSV, so that their quotes may have paired up by chance."""
    tabs = len(header.names) - 1
    return header.delimiter == "\t" and all(line.text.count("\t") == tabs for line in lines)
