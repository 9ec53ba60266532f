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
# Small print is a crowd of thin strokes: these are their width and contrast.
_STROKE, _CONTRAST = np.ones((1, 5), np.uint8), 40
# Unlike a texture, it fills some rows of pixels with them and leaves others bare. These are shares.
_CROWDED, _BARE = 0.25, 0.03
_CELLS_ALONG = (2, 1)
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
    stretch = np.divide(grey.shape[::-1], image.shape[1::-1])
    unexplained = np.full_like(grey, 255)
    for box in explained:
        margin = boxes.height(box) / 4
        outline = boxes.grown(box, margin, margin) * stretch
        cv2.fillConvexPoly(unexplained, outline.round().astype(np.int32), [0])
    sideways = _level_print(cv2.transpose(grey), cv2.transpose(unexplained))
    return np.ascontiguousarray(_level_print(grey, unexplained) | sideways.T).view(np.uint8)


def _level_print(grey: NDArray[Any], unexplained: NDArray[Any]) -> NDArray[np.bool_]:
    kinds = (cv2.MORPH_BLACKHAT, cv2.MORPH_TOPHAT)
    dark, light = (cv2.morphologyEx(grey, kind, _STROKE) for kind in kinds)
    strokes = (
        cv2.threshold(cv2.max(dark, light), _CONTRAST, 255, cv2.THRESH_BINARY)[1] & unexplained
    )
    height, columns = len(grey), grey.shape[1] // _CELL
    by_row = cv2.blur(
        cv2.resize(strokes, (columns, height), interpolation=cv2.INTER_AREA), _CELLS_ALONG
    )
    nearby = cv2.erode(by_row, np.ones((_CELL + 1, 1), np.uint8))
    is_print = (by_row > 255 * _CROWDED) & (nearby < 255 * _BARE)
    return np.asarray(is_print.reshape(-1, _CELL, columns).sum(1) > 1)


def _rectangles(wanted: NDArray[Any]) -> list[Sequence[int]]:
    while True:
        outlines = cv2.findContours(wanted, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        rectangles = [cv2.boundingRect(outline) for outline in outlines]
        if sum(w * h for *_, w, h in rectangles) == np.count_nonzero(wanted):
            return rectangles
        for x, y, w, h in rectangles:
            wanted[y : y + h, x : x + w] = 1
