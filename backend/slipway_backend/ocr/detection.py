"""Finds the lines in a region of an image, at a given scale."""

import math
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from slipway_backend.ocr import boxes, tiles
from slipway_backend.ocr.boxes import Box
from slipway_backend.ocr.steps import DET, TEXT_MAP, Pixels, Run, Settings, Steps

# Sizes here are in the detector's pixels.
_SMALLEST_CORE = 2.5
# A core is this much thicker than its type's size accounts for, which matters for small type.
_BLUR = 0.6
# A rounder core has no axis of its own.
_ELONGATED = 1.5
# As shares of their height: how far pieces of a line may differ, and how far they must overlap.
_ASTRAY, _SHARED = 0.25, 0.1


class Region(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


class Sighting(NamedTuple):
    box: Box
    # Of the line's core, in the detector's pixels.
    thickness: float
    # Whether the region ends in it, where the image goes on.
    is_cut: bool = False


def scan(image: Pixels, region: Region, scale: float, settings: Settings) -> Steps[list[Sighting]]:
    part = image[region.top : region.bottom, region.left : region.right]
    down, across = tiles.lay_out(part.shape[0] * scale, part.shape[1] * scale)
    canvas = _framed(resized(part, across.content, down.content), down, across)
    corners = list(product(down.starts, across.starts))
    outputs = yield [
        Run(DET, (down.tile, across.tile), partial(_tile, canvas, y, x, down.tile, across.tile))
        for y, x in corners
    ]
    text_map = np.empty((down.size, across.size), np.float32)
    for (y, x), output in zip(corners, outputs, strict=True):
        inner = np.s_[down.trusted(y) :, across.trusted(x) :]
        _tile(text_map, y, x, down.tile, across.tile)[inner] = output[TEXT_MAP][inner]
    stretch = np.divide(part.shape[1::-1], (across.content, down.content))
    found = []
    for box, thickness, _ in _joined(_sightings(text_map, settings)):
        placed = (box - (across.offset, down.offset)) * stretch + region[:2]
        inside = np.clip(placed, 0, image.shape[1::-1])
        is_cut = bool((inside < region[:2]).any() or (inside > region[2:]).any())
        found.append(Sighting(placed, thickness, is_cut))
    return found


def resized(image: Pixels, width: int, height: int) -> Pixels:
    """Without aliasing. OpenCV's area filter is fast only when it halves."""
    while image.shape[0] >= 2 * height and image.shape[1] >= 2 * width:
        even = image[: image.shape[0] & ~1, : image.shape[1] & ~1]
        image = cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(image, (width, height))


def _tile(canvas: NDArray[Any], y: int, x: int, height: int, width: int) -> NDArray[Any]:
    return canvas[y : y + height, x : x + width]


def _framed(content: Pixels, down: tiles.Axis, across: tiles.Axis) -> Pixels:
    rim = np.concatenate([content[0], content[-1], content[:, 0], content[:, -1]])
    top, bottom, left, right = (
        size
        for axis in (down, across)
        for size in (axis.offset, axis.size - axis.content - axis.offset)
    )
    paper = np.median(rim, axis=0).tolist()
    return cv2.copyMakeBorder(content, top, bottom, left, right, cv2.BORDER_CONSTANT, value=paper)


def _sightings(text_map: NDArray[np.float32], settings: Settings) -> list[Sighting]:
    is_text = (text_map > settings.threshold).view(np.uint8)
    contours, tree = cv2.findContours(is_text, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    outlines = (contour for index, contour in enumerate(contours) if tree[0, index, 3] < 0)
    return [found for outline in outlines if (found := _measure(text_map, outline, settings))]


def _joined(sightings: list[Sighting]) -> list[Sighting]:
    """Pieces of one line whose boxes run into each other, and would both read what they share."""
    lines: list[Sighting] = []
    ends = np.empty((len(sightings), 2))
    for box, thickness, _ in sorted(sightings, key=lambda found: found.box.sum()):
        side = int(boxes.aspect(box) < 1 / _ELONGATED)
        box, size = boxes.turned(box, side), min(boxes.height(box), boxes.length(box))
        along = (box[1] - box[0]) / boxes.length(box)
        reach = (ends[: len(lines)] - (box[0] + box[3]) / 2) / size
        is_before = (abs(reach @ (-along[1], along[0])) < _ASTRAY) & (reach @ along > _SHARED)
        is_before &= reach @ along < boxes.aspect(box)
        place = len(lines)
        for index in np.flatnonzero(is_before).tolist():
            first = boxes.turned(lines[index].box, side)
            if (
                abs(boxes.height(first) / size - 1) < _ASTRAY
                and boxes.aspect(first) > 1 / _ELONGATED
            ):
                place, start, end = index, (first[0] + first[3]) / 2, (box[1] + box[2]) / 2
                half = (first[3] - first[0] + box[3] - box[0]) / 4
                box = np.array([start - half, end - half, end + half, start + half])
                break
        ends[place] = (box[1] + box[2]) / 2
        lines[place : place + 1] = [Sighting(boxes.turned(box, -side), thickness)]
    return lines


def _measure(
    text_map: NDArray[np.float32], outline: NDArray[Any], settings: Settings
) -> Sighting | None:
    """The rectangle with the core's moments.

    A core is a few pixels thick. A rectangle around it would jump by a fifth with each pixel that
    passes the threshold, while this one moves smoothly.
    """
    x, y, width, height = cv2.boundingRect(outline)
    inside = np.zeros((height, width), np.uint8)
    cv2.drawContours(inside, [outline], 0, [1], cv2.FILLED, offset=(-x, -y))
    window = _tile(text_map, y, x, height, width)
    if min(width, height) < 2 or cv2.mean(window, inside)[0] < settings.box_threshold:
        return None
    weights = (window / settings.threshold - 1).clip(0, 1) * inside
    moments = cv2.moments(weights.astype(np.float64))  # two columns of float32 would be points
    xx, xy, yy = (moments[key] / moments["m00"] for key in ("mu20", "mu11", "mu02"))
    mean, lean = (xx + yy) / 2, math.hypot((xx - yy) / 2, xy)
    is_elongated = mean + lean > _ELONGATED**2 * (mean - lean)
    angle = math.atan2(2 * xy, xx - yy) / 2 if is_elongated else 0
    angle = (angle + math.pi / 4) % (math.pi / 2) - math.pi / 4  # the side nearest to level
    axes = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    # A run of n pixels has a variance of (n * n - 1) / 12.
    sides = np.sqrt(12 * np.diag(axes @ [[xx, xy], [xy, yy]] @ axes.T) + 1)
    if sides.min() < _SMALLEST_CORE:
        return None
    points = outline[:, 0] + 0.5
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + (x + 0.5, y + 0.5)
    # A line's ends are where it ends, however its thickness varies on the way.
    long = int(sides.argmax())
    reach = (points - centre) @ axes[long]
    centre += axes[long] * (reach.max() + reach.min()) / 2
    sides[long] = np.ptp(reach) + 1
    thickness = float(sides.min())
    sides[1 - long] -= _BLUR
    core = centre + np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * sides / 2 @ axes
    growth = settings.unclip_ratio * sides.prod() / (2 * sides.sum())
    return Sighting(boxes.grown(core, growth, growth), thickness)
