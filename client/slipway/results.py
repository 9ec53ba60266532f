"""What calls return."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Ranked:
    """A document's place in the caller's list, and the model's score for it."""

    index: int
    score: float


@dataclass(frozen=True)
class Decision:
    """The most likely label, the labels that apply, and every probability.

    With a single label, `labels` holds just `label`. With several, `classify` gives those from 0.5,
    likeliest first, and may give none. `decide` gives those from the threshold, and at least the
    likeliest, in the order asked or, with `top_k`, likeliest first.
    """

    label: str
    labels: list[str]
    scores: dict[str, float]


@dataclass(frozen=True)
class Line:
    """`score` is its characters' mean probability.

    `box` is four corners, each x and y in pixels, clockwise from the text's top left.
    """

    text: str
    score: float
    box: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Page:
    """An image, or one page of a PDF or TIFF. Sizes and boxes are those of the upright page."""

    # The lines' texts, with a line break between them.
    text: str
    # In reading order.
    lines: list[Line]
    # The file's place in the caller's list.
    index: int
    # From 1, out of the file's `page_count`.
    number: int
    page_count: int
    width: int
    height: int
    # The degrees by which it was turned counter-clockwise to be upright, after any EXIF rotation.
    rotation: int


@dataclass(frozen=True)
class Completion:
    text: str
    # All that the model wrote, with any end token and those of a stop string.
    token_ids: list[int]
    # "stop" for an end token or a stop string, and "length" for `max_tokens`.
    finish_reason: str
    prompt_tokens: int


@dataclass(frozen=True, eq=False)
class Song:
    """A whole song, or a piece of one. Pieces join along the last axis."""

    # [2, samples]: left and right, with 1 as full scale.
    audio: NDArray[np.float32]
    sample_rate: int
    # [books, frames]. In a stream they come ahead of their audio.
    codes: NDArray[np.int32]
    seed: int
    # "stop" if the model ended it, and "length" for `seconds`. None in a piece before the last.
    finish_reason: str | None


@dataclass(frozen=True)
class ModelStatus:
    """A loaded model. The last four fields are empty if Slipway did not build it."""

    name: str
    version: int
    task: str
    engine: str
    precision: str
    source: str
