"""Chooses the regions of an image that deserve a closer look."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from slipway_backend.ocr import boxes
from slipway_backend.ocr.boxes import Box
from slipway_backend.ocr.detection import Region, resized
from slipway_backend.ocr.steps import Pixels

# Regions are made of square cells, of this many of the closer look's pixels.
_CELL = 16
# Small print is a thick crowd of thin strokes: these are their width, contrast and share of a cell.
_STROKE = np.ones((1, 5), np.uint8)
_CONTRAST = 40
_CROWDED = 0.06
_NEIGHBOURS = np.ones((1, 2), np.uint8)
_CONTEXT = np.ones((5, 7), np.uint8)


def regions(
    image: Pixels, scale: float, doubted: Sequence[Box], explained: Sequence[Box] | None
) -> list[Region]:
    """Disjoint ones around `doubted`, and around any fine detail outside `explained`, if given."""
    height, width = image.shape[:2]
    rows, columns = (math.ceil(side * scale / _CELL) for side in (height, width))
    cell = np.array([width / columns, height / rows])
    wanted = np.zeros((rows, columns), np.uint8)
    if explained is not None:
        wanted = _fine_detail(image, rows, columns, explained)
    for box in doubted:
        cv2.fillConvexPoly(wanted, (box // cell).astype(np.int32), [1])
    return [
        Region(*np.round(np.array([(x, y), (x + w, y + h)]) * cell).astype(int).ravel().tolist())
        for x, y, w, h in _rectangles(cv2.dilate(wanted, _CONTEXT))
    ]


def _fine_detail(image: Pixels, rows: int, columns: int, explained: Sequence[Box]) -> NDArray[Any]:
    grey = resized(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), columns * _CELL, rows * _CELL)
    dark, light = (
        cv2.morphologyEx(grey, k, _STROKE) for k in (cv2.MORPH_BLACKHAT, cv2.MORPH_TOPHAT)
    )
    strokes = cv2.threshold(cv2.max(dark, light), _CONTRAST, 255, cv2.THRESH_BINARY)[1]
    stretch = np.divide(grey.shape[::-1], image.shape[1::-1])
    for box in explained:
        margin = boxes.height(box) / 4
        outline = boxes.grown(box, margin, margin) * stretch
        cv2.fillConvexPoly(strokes, outline.round().astype(np.int32), [0])
    is_crowded = (resized(strokes, columns, rows) > 255 * _CROWDED).view(np.uint8)
    return cv2.morphologyEx(is_crowded, cv2.MORPH_OPEN, _NEIGHBOURS)


def _rectangles(wanted: NDArray[Any]) -> list[Sequence[int]]:
    while True:
        outlines = cv2.findContours(wanted, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        rectangles = [cv2.boundingRect(outline) for outline in outlines]
        if sum(w * h for *_, w, h in rectangles) == np.count_nonzero(wanted):
            return rectangles
        for x, y, w, h in rectangles:
            wanted[y : y + h, x : x + w] = 1
