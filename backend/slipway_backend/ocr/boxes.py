"""A line's box is a parallelogram, [4, 2]: x and y, clockwise from the corner where it starts."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from slipway_backend.ocr.steps import Pixels

Box = NDArray[Any]

# Past this, sampling would skip thin strokes.
_MOST_SHRINKING = 1.5
_FILTER_REACH = 2


def length(box: Box) -> float:
    return float(np.hypot(*(box[1] - box[0])))


def height(box: Box) -> float:
    return float(np.hypot(*(box[3] - box[0])))


def aspect(box: Box) -> float:
    return length(box) / height(box)


def turned(box: Box, quarters: int) -> Box:
    """The same place, for text that is turned clockwise."""
    return np.roll(box, -quarters, axis=0)


def grown(box: Box, along: float, across: float) -> Box:
    """By so many pixels at each end, and on each side."""
    right = (box[1] - box[0]) * along / length(box)
    down = (box[3] - box[0]) * across / height(box)
    return np.asarray(box + np.array([-right - down, right - down, right + down, down - right]))


def part(box: Box, start: float, stop: float) -> Box:
    """From one share of its length to another."""
    return np.asarray(box[[0, 0, 3, 3]] + np.outer([start, stop, stop, start], box[1] - box[0]))


def overlapping(box: Box, others: Sequence[Box] | NDArray[Any]) -> list[int]:
    """The others that share over half of their area or its own with it."""
    if not len(others):
        return []
    own, stack = box.astype(np.float32), np.asarray(others, np.float32)
    is_near = (stack.min(1) < own.max(0)).all(1) & (stack.max(1) > own.min(0)).all(1)
    return [
        int(index)
        for index in np.flatnonzero(is_near)
        if 2 * cv2.intersectConvexConvex(own, stack[index])[0]
        > min(cv2.contourArea(own), cv2.contourArea(stack[index]))
    ]


def cut(image: Pixels, box: Box, size: tuple[int, int]) -> Pixels:
    """The box's content, stretched to a height and width."""
    rows, columns = size
    corner = np.clip(box.min(0) - _FILTER_REACH, 0, np.subtract(image.shape[1::-1], 1)).astype(int)
    (left, top), (right, bottom) = corner, np.maximum(box.max(0), 0).astype(int) + _FILTER_REACH
    around, box = image[top:bottom, left:right], box - corner
    if (factor := int(height(box) / rows / _MOST_SHRINKING) + 1) > 1:
        kept = np.maximum(1, np.divide(around.shape[1::-1], factor).round())
        box = box * kept / around.shape[1::-1]
        around = cv2.resize(around, kept.astype(int).tolist(), interpolation=cv2.INTER_AREA)
    across, down = (box[1] - box[0]) / columns, (box[3] - box[0]) / rows
    # Boxes count from a pixel's corner, and OpenCV from its centre.
    origin = box[0] + (across + down) / 2 - 0.5
    return cv2.warpAffine(
        around,
        np.column_stack([across, down, origin]),
        (columns, rows),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
