"""Reads one line. Its crop depends on its box alone, so its text never depends on its batch."""

import math
import re
from bisect import bisect_left
from functools import partial
from typing import Any, NamedTuple

import bidi
import numpy as np
from numpy.typing import NDArray

from slipway.wire import Tensors
from slipway_backend.ocr import boxes
from slipway_backend.ocr.boxes import Box
from slipway_backend.ocr.steps import (
    CLASSES,
    REC,
    SCORES,
    SPACES,
    Pixels,
    Run,
    Settings,
    Steps,
    together,
)

# A crop is stretched to the next of these, and never padded. A longer one is read in windows.
# Like the detector's tiles they are few.
WIDTHS = (32, 64, 96, 128, 176, 224, 288, 352, 432, 528, 624, 736, 848, 976, 1120, 1296, 1488)
_OVERLAP = 256
# Around a box, as shares of its height.
_END_MARGIN, _SIDE_MARGIN = 0.1, 0.1
# The recogniser needs nearly two steps a character, and most type gives it more. So a line is first
# read narrowed, and again with room to spare if that left it crowded or in doubt.
_NARROWED = 0.72
_NEVER_NARROWED_PIXELS = 128
# Characters a step.
_CROWDED, _ROOMY = 0.66, 0.48
_WAVERING = 0.8
SURE = 0.95
# Under this score a line may be upside down, and is tried the other way up.
_MAYBE_TURNED = 0.9
# It must then score this much more, and the second figure more for each of its few characters:
# a short number reads well both ways.
_TURNING_GAIN, _SHORT_GAIN = 0.06, 0.6
# A box that is this many times as tall as wide holds a line on its side, or a column.
TALL = 2.0
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")


class Reading(NamedTuple):
    box: Box
    text: str
    # The mean probability of its characters.
    score: float
    # Characters a step.
    density: float
    # Whether it may have lacked the steps for all its characters.
    is_crowded: bool

    @property
    def weight(self) -> float:
        """Grows with each likely character, so that a sure fragment does not beat a whole line."""
        return len(self.text) * (self.score - 0.5)

    def turns(self, other: "Reading") -> bool:
        """Whether it is so much better that the other must have been the wrong way up."""
        gain = _TURNING_GAIN + _SHORT_GAIN / max(1, len(self.text))
        return self.score > other.score + gain and self.weight > max(1, other.weight)


class Reader:
    def __init__(self, image: Pixels, settings: Settings) -> None:
        self.image, self._settings = image, settings
        self._readings: dict[tuple[bytes, int], Reading] = {}

    def read(self, box: Box) -> Steps[Reading]:
        """Whichever way its text runs."""
        box = boxes.turned(box, 1) if boxes.aspect(box) < 1 / TALL else box
        best = yield from self.glance(box)
        if best.score >= SURE and not best.is_crowded:
            return best
        quarters = (1, 2, 3) if boxes.aspect(box) < 2 * TALL else (2,)
        others = [boxes.turned(box, n) for n in quarters] if best.score < _MAYBE_TURNED else []
        stretch = max(1.05, _NARROWED * best.density / _ROOMY)
        wide, *turned = yield from together(self.glance(box, stretch), *map(self.glance, others))
        best = wide if wide.weight > best.weight else best
        return max((r for r in turned if r.turns(best)), key=lambda r: r.weight, default=best)

    def glance(self, box: Box, stretch: float = _NARROWED) -> Steps[Reading]:
        """In the box's own direction."""
        thickness, rows = boxes.height(box), self._settings.line_height
        crop = boxes.grown(box, _END_MARGIN * thickness, _SIDE_MARGIN * thickness)
        natural = boxes.aspect(crop) * rows
        width, starts = _windows(max(natural * stretch, min(natural, _NEVER_NARROWED_PIXELS)))
        total = starts[-1] + width
        if (key := (box.tobytes(), total)) not in self._readings:
            parts = (boxes.part(crop, start / total, (start + width) / total) for start in starts)
            outputs = yield [
                Run(REC, (rows, width), partial(boxes.cut, self.image, part, (rows, width)))
                for part in parts
            ]
            self._readings[key] = self._decode(box, _joined(outputs, width))
        return self._readings[key]

    def _decode(self, box: Box, outputs: Tensors) -> Reading:
        classes, scores, alphabet = outputs[CLASSES], outputs[SCORES], self._settings.alphabet
        is_new = (classes != 0) & (np.diff(classes, prepend=0) != 0)
        characters = [alphabet[index] for index in classes[is_new].tolist()]
        if alphabet[-1] == " ":
            _restore_spaces(characters, np.flatnonzero(is_new), outputs[SPACES])
        text = "".join(characters).strip()
        if _RIGHT_TO_LEFT.search(text):
            text = bidi.get_display(text)  # it was read from the left, which this undoes
        score = float(scores[is_new].mean()) if text else 0
        # A doubled letter needs a blank between its halves. Without room, it is one wavering run.
        is_held = (
            (classes[1:-1] != 0) & (classes[:-2] == classes[1:-1]) & (classes[2:] == classes[1:-1])
        )
        density = float(is_new.mean())
        is_crowded = density >= _CROWDED or bool((scores[1:-1][is_held] < _WAVERING).any())
        return Reading(box, text, score, density, is_crowded)


def _restore_spaces(characters: list[str], places: NDArray[Any], spaces: NDArray[Any]) -> None:
    """A space's probability spreads over a gap's steps, and may be the best at none of them."""
    unspaced = np.cumsum(np.log(np.maximum(1 - spaces, 1e-6)))
    for index in np.flatnonzero(unspaced[places[1:] - 1] - unspaced[places[:-1]] < math.log(0.5)):
        if not (characters[index].isspace() or characters[index + 1].isspace()):
            characters[index] += " "


def _windows(wanted: float) -> tuple[int, range]:
    """Their width, and where each starts."""
    count = max(1, math.ceil((wanted - _OVERLAP) / (WIDTHS[-1] - _OVERLAP)))
    width = WIDTHS[bisect_left(WIDTHS, (wanted - _OVERLAP) / count + _OVERLAP, hi=len(WIDTHS) - 1)]
    return width, range(0, count * (width - _OVERLAP), width - _OVERLAP) if count > 1 else range(1)


def _joined(windows: list[Tensors], width: int) -> Tensors:
    """Neighbours are joined where they agree, as near to the middle of their overlap as can be."""
    line, *rest = windows
    shared = len(line[CLASSES]) * _OVERLAP // width
    for window in rest:
        agree = line[CLASSES][-shared:] == window[CLASSES][:shared]
        # Else one character could be read twice, a step apart.
        is_firm = np.convolve(agree, np.ones(3), "same") * shared
        seam = int((is_firm - abs(np.arange(shared) - shared / 2)).argmax())
        line = {k: np.concatenate([line[k][: seam - shared], window[k][seam:]]) for k in line}
    return line
