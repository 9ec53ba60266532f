"""Puts a page's lines in reading order: columns of prose one after another, all else row by row."""

import re
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from slipway_backend.ocr import boxes
from slipway_backend.ocr.boxes import Box

# In line heights: how far a box overhangs its text, and the narrowest gap between columns.
_OVERHANG, _GUTTER = 0.2, 0.15
# The blank that ends a section; and the one that does so between two rows of the same columns.
_SECTION_GAP, _HEADING_GAP = 2.5, 5
# The least blank above a heading.
_SET_APART = 0.5
# Short lines may be this far out of level by chance, in radians.
_WOBBLE = 0.05
# Prose has several lines. They are long (in line heights), of several words, and of like lengths.
_PROSE_LINES, _PROSE_LENGTH, _PROSE_WORDS, _PROSE_FILL = 2, 5, 3, 0.6
_WORD = re.compile(r"[\u2e80-\ud7ff]{1,2}|[^\s\u2e80-\ud7ff]+")


class _Place(NamedTuple):
    top: float
    bottom: float
    left: float
    right: float
    line: int
    words: int


def order(lines: Sequence[tuple[Box, str]]) -> list[int]:
    if len(lines) < 2:
        return list(range(len(lines)))
    angle = _angle([box for box, _ in lines])
    places = _places(lines, angle)
    # Short lines cannot tell a slight skew from none, but their rows can.
    if abs(angle) < _WOBBLE:
        places = min(places, _places(lines, 0), key=lambda found: len(_rows(found)))
    return [place.line for place in _ordered(places)]


def _places(lines: Sequence[tuple[Box, str]], angle: float) -> list[_Place]:
    across = np.array([np.cos(angle), np.sin(angle)])
    down, places = np.array([-across[1], across[0]]), []
    for index, (box, text) in enumerate(lines):
        is_level = abs((box[1] - box[0]) @ across) > abs((box[1] - box[0]) @ down)
        size = boxes.height(box) if is_level else boxes.length(box)
        # From its middle, since perspective tilts each line a little differently.
        middle, ends = box.mean(0) @ down, box @ across
        overhang = _OVERHANG * min(size, np.ptp(ends))
        edges = (middle - size / 2, middle + size / 2, ends.min() + overhang, ends.max() - overhang)
        places.append(_Place(*edges, index, len(_WORD.findall(text))))
    return places


def _angle(lines: Sequence[Box]) -> float:
    """That of most of the text. Where it runs down the page, rows go from right to left."""
    runs = np.array([box[1] - box[0] for box in lines])
    angles, lengths = np.arctan2(runs[:, 1], runs[:, 0]), np.hypot(*runs.T)
    kinds = [abs(angles - main) < np.pi / 4 for main in (0, np.pi / 2)]
    is_main = max(kinds, key=lambda kind: lengths[kind].sum())
    if not is_main.any():
        return 0
    # The median, in which long lines count for much more: they know their angle best.
    rising = np.argsort(angles[is_main])
    shares = np.cumsum(lengths[is_main][rising] ** 2)
    return float(angles[is_main][rising][np.searchsorted(shares, shares[-1] / 2)])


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
    for index, row in enumerate(rows[1:], 1):
        joined, following = _spans(row, spans, size), rows[index + 1 : index + 2]
        is_under_title = len(sections[-1]) == 1 < len(row) and not _aligned(sections[-1], row, size)
        is_new = is_under_title or _starts_anew(rows[index - 1], row, following, size)
        if len(joined) > 1 and not is_new:
            sections[-1] += row
            spans = joined
        else:
            sections.append([*row])
            spans = _spans(row, [], size)
    return sections


def _starts_anew(
    above: list[_Place], row: list[_Place], following: list[list[_Place]], size: float
) -> bool:
    """After a header, before a footer, and at a heading that only happens to fit in one column."""

    def blank(upper: list[_Place], lower: list[_Place]) -> float:
        return (min(place.top for place in lower) - max(place.bottom for place in upper)) / size

    if len(row) == 1 and following and min(len(above), len(following[0])) > 1:
        return blank(above, following[0]) > _SECTION_GAP and blank(above, row) > _SET_APART
    return blank(above, row) > (_HEADING_GAP if _aligned(above, row, size) > 1 else _SECTION_GAP)


def _aligned(above: list[_Place], row: list[_Place], size: float) -> int:
    return sum(any(abs(one.left - other.left) < size for other in above) for one in row)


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
        if _is_prose(strip, size):
            columns.append(pending)
            pending = []
    # Short cells at the end of the rows make it a table.
    return (
        [section]
        if len(pending) > len(section) / 5 or not columns
        else [*columns[:-1], columns[-1] + pending]
    )


def _is_prose(strip: list[_Place], size: float) -> bool:
    usual, full = np.percentile([place.right - place.left for place in strip], (50, 80))
    is_long = usual >= max(_PROSE_LENGTH * size, _PROSE_FILL * full)
    is_wordy = median(place.words for place in strip) >= _PROSE_WORDS
    return len(strip) >= _PROSE_LINES and is_long and is_wordy
