"""Finds which way up a page is, by reading a few of its lines."""

import math
from collections.abc import Sequence
from functools import partial
from unicodedata import east_asian_width

import numpy as np

from slipway_backend.ocr import boxes
from slipway_backend.ocr.boxes import Box
from slipway_backend.ocr.recognition import SURE, Reader, Reading
from slipway_backend.ocr.steps import INVERTED, ORIENT, Run, Settings, Steps, together

_PROBES = 4
# A box less tall than this, for its width, may hold one upright character.
_SIDEWAYS = 3
_LEGIBLE = 0.8
_LEAST_CHARACTERS = 3
# So many different characters cannot all read as others when they are turned.
_UNMISTAKABLE = 16
# Of a box, as a share of its height.
_BLANK_END = 0.1


def quarter_turns(reader: Reader, found: Sequence[Box], settings: Settings) -> Steps[int | None]:
    """How far the page is turned clockwise, or None if these lines cannot tell."""
    level = [box for box in found if boxes.aspect(box) >= 1 / _SIDEWAYS]
    upright = [boxes.turned(box, 1) for box in found if boxes.aspect(box) < 1 / _SIDEWAYS]
    is_on_its_side = sum(map(boxes.aspect, upright)) > sum(map(boxes.aspect, level))
    probes = sorted(upright if is_on_its_side else level, key=boxes.aspect)[-_PROBES:]
    guess = yield from _guess(reader, probes, settings)
    readings = {guess: (yield from _read(reader, probes, guess))}
    if readings[guess].score < SURE or (guess and len({*readings[guess].text}) < _UNMISTAKABLE):
        readings[2 - guess] = yield from _read(reader, probes, 2 - guess)
        guess = 2 if readings[2].turns(readings[0]) else 0
    is_clear = readings[guess].score >= _LEGIBLE and len(readings[guess].text) >= _LEAST_CHARACTERS
    if is_on_its_side and guess == 0 and (yield from _are_columns(reader, probes)):
        return 0
    return guess + is_on_its_side if is_clear else None


def _are_columns(reader: Reader, probes: Sequence[Box]) -> Steps[bool]:
    """Chinese and Japanese may run down an upright page. Each character then reads as it stands."""
    line = yield from reader.glance(probes[-1])
    count = len(line.text)
    if count < _LEAST_CHARACTERS or sum(east_asian_width(c) == "W" for c in line.text) < count / 2:
        return False
    inner = boxes.grown(line.box, -boxes.height(line.box) * _BLANK_END, 0)
    places = range(0, count, math.ceil(count / _PROBES))
    cells = (boxes.part(inner, place / count, (place + 1) / count) for place in places)
    alone = yield from together(*(reader.glance(boxes.turned(cell, -1)) for cell in cells))
    return 2 * sum(bool(cell.text) and cell.text in line.text for cell in alone) > len(alone)


def _guess(reader: Reader, probes: Sequence[Box], settings: Settings) -> Steps[int]:
    """Which way to read first. The classifier is often wrong, so it decides no more than that."""
    if (size := settings.orient_size) is None:
        return 0
    # It knows lines of its own proportions, and not long ones pressed into them.
    starts = (boxes.part(box, 0, min(1, size[1] / size[0] / boxes.aspect(box))) for box in probes)
    outputs = yield [Run(ORIENT, size, partial(boxes.cut, reader.image, b, size)) for b in starts]
    return 2 if np.mean([output[INVERTED] for output in outputs]) > _LEGIBLE else 0


def _read(reader: Reader, probes: Sequence[Box], quarters: int) -> Steps[Reading]:
    """All of them as one line."""
    readings = yield from together(*(reader.glance(boxes.turned(b, quarters)) for b in probes))
    text = "".join(reading.text for reading in readings)
    score = sum(reading.score * len(reading.text) for reading in readings) / max(1, len(text))
    return readings[0]._replace(text=text, score=score)
