"""Finds the line in an image of one line on plain paper, which needs no detector."""

import cv2
import numpy as np

from slipway_backend.ocr import boxes
from slipway_backend.ocr.boxes import Box
from slipway_backend.ocr.steps import Pixels

_TALLEST = 160
# Anything that differs this much from the paper counts as ink, so that faint text is not passed by.
_CONTRAST = 28
# In line heights: the shortest line, the widest gap in one, and the margin that its box is given.
_SHORTEST, _WIDEST_GAP, _MARGIN = 1.5, 0.9, 0.15
_LEAST_ROWS = 8
# A line's dots and underscores may stand apart from it, within this share of its height.
_BODY = 0.7


def find(image: Pixels) -> Box | None:
    height, width = image.shape[:2]
    if not _LEAST_ROWS <= height <= min(_TALLEST, width):
        return None
    smooth = cv2.blur(image, (3, 3))
    # By column, since light falls unevenly along a line.
    paper = cv2.medianBlur(cv2.addWeighted(image[:1], 0.5, image[-1:], 0.5, 0), 15)
    difference = cv2.absdiff(smooth, np.repeat(paper, height, axis=0))
    ink = ~cv2.inRange(difference, np.full(3, 0.0), np.full(3, float(_CONTRAST)))
    rows, columns = np.flatnonzero(ink.any(1)), np.flatnonzero(ink.any(0))
    if len(rows) < _LEAST_ROWS or rows[0] == 0 or rows[-1] == height - 1:
        return None
    (left, right), (top, bottom) = columns[[0, -1]], rows[[0, -1]]
    size = bottom - top
    body = max(map(len, np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)))
    if body < _BODY * size or right - left < _SHORTEST * size:
        return None
    if np.diff(columns).max() > _WIDEST_GAP * size:
        return None
    # The blur has spread the ink by a pixel.
    box = np.array([[left + 1, top + 1], [right, top + 1], [right, bottom], [left + 1, bottom]])
    return boxes.grown(box, 2 * _MARGIN * size, _MARGIN * size)
