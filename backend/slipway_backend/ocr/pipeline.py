"""Reads a page: one quick look at all of it, then closer looks at what that leaves in doubt."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from slipway_backend.ocr import (
    attention,
    boxes,
    detection,
    layout,
    lone_line,
    orientation,
    splitting,
)
from slipway_backend.ocr.detection import Region, Sighting
from slipway_backend.ocr.recognition import SURE, Reader, Reading
from slipway_backend.ocr.steps import Pixels, Settings, Steps, together

# The first look: enough for 9-point type on an A4 page.
_FIRST_PIXELS = 620_000
_LOOKS, _CLOSER = 3, 1.7
# Below the first scale, legible text can escape the detector without a trace. The second finds it.
_SEES_ALL, _SECOND_SCALE = 0.5, 0.55
# A thinner core, in the detector's pixels, may be two lines, or lack its ends.
_CLEAR_THICKNESS = 4.0
# A line that scores less may be a block of smaller ones.
_SETTLED = 0.85
# A thin line is worth a closer look unless it scores this.
_ROOMY_THICKNESS, _BEYOND_DOUBT = 7.0, 0.96
# Characters a step. With fewer, what was read may be only the largest of the ink.
_FULL_LINE = 0.2
# With less weight it is a texture that looks like text: one character needs a score of 0.7.
_LEAST_WEIGHT = 0.2
# By quarter turns to undo.
_UNDO = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}


class Page(NamedTuple):
    # Of the upright page.
    width: int
    height: int
    # The degrees by which the image was turned counter-clockwise to make it so.
    rotation: int
    lines: list[Reading]


def read(image: Pixels, settings: Settings) -> Steps[Page]:
    found = yield from _look(image, settings, may_turn=True)
    quarters = found if isinstance(found, int) else 0
    if quarters:
        # From the start, so that a turned page gives exactly what an upright copy does.
        image = cv2.rotate(image, _UNDO[quarters])
        found = yield from _look(image, settings, may_turn=False)
    assert isinstance(found, list)
    height, width = image.shape[:2]
    lines = [line for line in found if line.weight >= _LEAST_WEIGHT]
    ordered = (lines[index] for index in layout.order([(line.box, line.text) for line in lines]))
    clipped = [line._replace(box=np.clip(line.box, 0, (width, height))) for line in ordered]
    return Page(width, height, 90 * quarters, clipped)


def _look(image: Pixels, settings: Settings, may_turn: bool) -> Steps[list[Reading] | int]:
    """The lines, or the quarter turns by which the page is not upright."""
    height, width = image.shape[:2]
    scale = min(1, math.sqrt(_FIRST_PIXELS / (width * height)))
    reader, regions = Reader(image, settings), [Region(0, 0, width, height)]
    if (box := lone_line.find(image)) is not None:
        line = yield from reader.glance(box)
        if line.score >= _BEYOND_DOUBT and not line.is_crowded and line.density >= _FULL_LINE:
            return [line]
    settled: list[Reading] = []
    unsettled: list[Reading] = []
    for look in range(1, _LOOKS + 1):
        is_last = look == _LOOKS or scale >= _CLOSER
        scans = yield from together(*(detection.scan(image, r, scale, settings) for r in regions))
        known = np.array([line.box for line in settled])
        seen = (
            s._replace(box=box)
            for scan in scans
            for s in scan
            for box in splitting.parted(image, s.box)
        )
        new = [s for s in seen if not boxes.overlapping(s.box, known)]
        clear = [s for s in new if is_last or s.thickness >= _CLEAR_THICKNESS]
        if may_turn and clear:
            found = [s.box for s in clear]
            if quarters := (yield from orientation.quarter_turns(reader, found, settings)):
                return quarters
            may_turn = quarters is None
        readings = yield from together(*(reader.read(s.box) for s in clear))
        read_now = [
            (r, s) for r, s in zip(readings, clear, strict=True) if not s.is_cut or r.score >= SURE
        ]
        open_to_doubt = {id(r) for r, s in read_now if look == 1 and _is_in_doubt(r, s)}
        lines = _better(unsettled, [reading for reading, _ in read_now])
        unsettled = [line for line in lines if id(line) in open_to_doubt]
        settled += [line for line in lines if id(line) not in open_to_doubt]
        doubted = [s.box for s in new if s.thickness < _CLEAR_THICKNESS]
        doubted += [line.box for line in unsettled]
        explained = [line.box for line in settled] if scale < _SEES_ALL else None
        scale = max(scale * _CLOSER, _SECOND_SCALE)
        if is_last or not (regions := attention.regions(image, scale, doubted, explained)):
            break
    return settled + unsettled


def _is_in_doubt(reading: Reading, sighting: Sighting) -> bool:
    return reading.score < (_BEYOND_DOUBT if sighting.thickness < _ROOMY_THICKNESS else _SETTLED)


def _better(earlier: Sequence[Reading], closer: Sequence[Reading]) -> list[Reading]:
    """Where two looks read the same place, the one that found more there."""
    kept, beaten = [], set()
    places = np.array([line.box for line in closer])
    for line in earlier:
        rivals = boxes.overlapping(line.box, places)
        if line.weight > sum(max(0, closer[index].weight) for index in rivals):
            kept.append(line)
            beaten.update(rivals)
    return kept + [line for index, line in enumerate(closer) if index not in beaten]
