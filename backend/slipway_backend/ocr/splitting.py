"""Parts what the detector joins wrongly, by where the page itself is blank.

It takes a table's column of digits for one line, and lines on both sides of a narrow gutter too.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipway_backend.ocr import boxes
from slipway_backend.ocr.boxes import Box
from slipway_backend.ocr.steps import Pixels

# A box is sampled at this many points across. Sizes below are shares of its thickness.
_POINTS = 16
# Of the ink's own contrast.
_INKED = 0.35
_TALL, _LONG = 1.4, 10
# A character in a stack is this long, and a gap in one is at least this share of it.
_CHARACTER, _APART = (0.25, 2.0), 0.45
# Ink over this share of a column's length or width is a ruled line.
_RULE = 0.95
# A gutter is this wide, and goes on this far above or below.
_GUTTER, _GUTTER_LENGTH = 0.75, 4.0
_NARROWEST_COLUMN = 4
# Of that length, the share that the next column's first letters ink.
_EDGE = 0.25
_MARGIN = 0.2


def parted(image: Pixels, box: Box) -> list[Box]:
    if boxes.aspect(box) < 1 / _TALL:
        return _unstacked(image, boxes.turned(box, 1)) or [box]
    return _at_gutters(image, box) if boxes.aspect(box) > _LONG else [box]


def _unstacked(image: Pixels, column: Box) -> list[Box]:
    shades = _shades(image, column)
    ink = _is_ink(shades, np.median(shades))
    marks = _runs(ink[ink.mean(1) < _RULE].any(0) & (ink.mean(0) < _RULE))
    if len(marks) < 2:
        return []
    is_apart = marks[1:, 0] - marks[:-1, 1] >= _APART * np.diff(marks).max()
    marks = np.column_stack([marks[[True, *is_apart], 0], marks[[*is_apart, True], 1]])
    marks = marks[np.diff(marks)[:, 0] > _CHARACTER[0] * _POINTS]
    sizes = np.diff(marks)
    if len(marks) < 2 or sizes.max() > _CHARACTER[1] * _POINTS:
        return []
    cells = (marks + np.multiply((-_MARGIN, _MARGIN), sizes.max())) / shades.shape[1]
    return [boxes.turned(boxes.part(column, *cell), -1) for cell in cells]


def _at_gutters(image: Pixels, line: Box) -> list[Box]:
    shades = _shades(image, line)
    # Its middle, which the lines above and below do not reach.
    middle, count = shades[_POINTS // 5 : -_POINTS // 5], shades.shape[1]
    gaps = _runs(~_is_ink(middle, np.median(shades)).any(0))
    is_inner = np.minimum(gaps[:, 0], count - gaps[:, 1]) > _NARROWEST_COLUMN * _POINTS
    gaps = gaps[is_inner & (np.diff(gaps)[:, 0] >= _GUTTER * _POINTS)]
    gutters = [gap for gap in gaps if _goes_on(image, line, gap / count, float(np.ptp(middle)))]
    ends = np.ravel([gap + np.multiply((_MARGIN, -_MARGIN), _POINTS) for gap in gutters]) / count
    return [boxes.part(line, *piece) for piece in np.reshape([0, *ends, 1], (-1, 2))]


def _goes_on(image: Pixels, line: Box, gap: NDArray[Any], contrast: float) -> bool:
    """Whether the gap, in shares of the line, runs up or down beside a column's straight edge."""

    def strip(start: float, stop: float) -> NDArray[Any]:
        """[above and below, points, points]."""
        tall = boxes.grown(boxes.part(line, start, stop), 0, _GUTTER_LENGTH * boxes.height(line))
        shades = boxes.cut(image, tall, (8 * _POINTS, _POINTS)).sum(2, np.float32)
        return np.asarray(shades.reshape(2, -1, _POINTS))

    third = np.ptp(gap) / 3
    blank, edge = strip(gap[0] + third, gap[1] - third), strip(gap[1], gap[1] + 2 * third)
    in_gap, at_edge = (abs(part - np.median(blank)) > _INKED * contrast for part in (blank, edge))
    return bool((~in_gap.any((1, 2)) & (at_edge.any(2).mean(1) > _EDGE)).any())


def _shades(image: Pixels, box: Box) -> NDArray[Any]:
    size = (_POINTS, min(32_000, max(2, round(boxes.aspect(box) * _POINTS))))
    return np.asarray(boxes.cut(image, box, size).sum(2, np.float32))


def _is_ink(shades: NDArray[Any], paper: Any) -> NDArray[np.bool_]:
    difference = abs(shades - paper)
    return np.asarray(difference > _INKED * difference.max())


def _runs(is_set: NDArray[np.bool_] | np.bool_) -> NDArray[Any]:
    """[n, 2]: where each starts and stops."""
    return np.flatnonzero(np.diff(np.pad(is_set, 1))).reshape(-1, 2)
