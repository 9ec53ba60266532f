"""Puts a page's lines in reading order: columns of prose one after another, all else row by row."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from slipway_backend.ocr import boxes
from slipway_backend.ocr.boxes import Box

# In line heights: the narrowest gap between columns, and the blank that ends a section.
_GUTTER, _SECTION_GAP = 0.3, 2.5
# Prose has several lines, which are long (in line heights) and mostly fill their column.
_PROSE_LINES, _PROSE_LENGTH, _PROSE_FILL = 2, 5.5, 0.6


class _Place(NamedTuple):
    top: float
    bottom: float
    left: float
    right: float
    line: int


def order(lines: Sequence[Box]) -> list[int]:
    if len(lines) < 2:
        return list(range(len(lines)))
    stack = np.array(lines)
    # Long lines know the page's skew best. Where most run down it, rows go from right to left.
    runs = stack[:, 1] - stack[:, 0]
    level, hanging = (runs[runs[:, axis] > abs(runs[:, 1 - axis])].sum(0) for axis in (0, 1))
    across = max(level, hanging, np.array([1e-9, 0]), key=lambda run: float(np.hypot(*run)))
    across = across / np.hypot(*across)
    down = np.array([-across[1], across[0]])
    places = []
    for index, (box, run) in enumerate(zip(stack, runs, strict=True)):
        # From its middle, since perspective tilts each line a little differently.
        middle = box.mean(0) @ down
        half = (boxes.height(box) if abs(run @ across) > abs(run @ down) else boxes.length(box)) / 2
        places.append(
            _Place(middle - half, middle + half, min(box @ across), max(box @ across), index)
        )
    return [place.line for place in _ordered(places)]


def _ordered(places: list[_Place]) -> Iterator[_Place]:
    size = median(place.bottom - place.top for place in places)
    for section in _sections(_rows(places), size):
        columns = _columns(section, size)
        if len(columns) > 1:
            for column in columns:
                yield from _ordered(column)
        else:
            yield from (place for row in _rows(section) for place in row)


def _rows(places: list[_Place]) -> list[list[_Place]]:
    rows: list[list[_Place]] = []
    for place in sorted(places, key=lambda place: place.top + place.bottom):
        if rows and _share_a_row(rows[-1][0], place):
            rows[-1].append(place)
        else:
            rows.append([place])
    return [sorted(row, key=lambda place: place.left) for row in rows]


def _share_a_row(first: _Place, second: _Place) -> bool:
    shared = min(first.bottom, second.bottom) - max(first.top, second.top)
    return 2 * shared > min(first.bottom - first.top, second.bottom - second.top)


def _sections(rows: list[list[_Place]], size: float) -> list[list[_Place]]:
    """Runs of rows that a gutter passes through. Any other row is a section of its own."""
    sections, spans = [[*rows[0]]], _spans(rows[0], [], size)
    for above, row in pairwise(rows):
        gap = min(place.top for place in row) - max(place.bottom for place in above)
        if gap < _SECTION_GAP * size and len(joined := _spans(row, spans, size)) > 1:
            sections[-1] += row
            spans = joined
        else:
            sections.append([*row])
            spans = _spans(row, [], size)
    return sections


def _spans(
    places: list[_Place], known: list[tuple[float, float]], size: float
) -> list[tuple[float, float]]:
    """The stretches from left to right that gutters part."""
    spans: list[tuple[float, float]] = []
    for left, right in sorted([*known, *((place.left, place.right) for place in places)]):
        if spans and left < spans[-1][1] + _GUTTER * size:
            spans[-1] = (spans[-1][0], max(spans[-1][1], right))
        else:
            spans.append((left, right))
    return spans


def _columns(section: list[_Place], size: float) -> list[list[_Place]]:
    """Each holds one strip of prose. What lies between two, like line numbers, joins the next."""
    columns: list[list[_Place]] = []
    pending: list[_Place] = []
    for left, right in _spans(section, [], size):
        strip = [place for place in section if left <= place.left <= right]
        pending += strip
        usual = median(place.right - place.left for place in strip)
        is_long = usual >= max(_PROSE_LENGTH * size, _PROSE_FILL * (right - left))
        if is_long and len(strip) >= _PROSE_LINES:
            columns.append(pending)
            pending = []
    # Short cells at the end of the rows make it a table.
    return (
        [section]
        if len(pending) > len(section) / 5 or not columns
        else [*columns[:-1], columns[-1] + pending]
    )
