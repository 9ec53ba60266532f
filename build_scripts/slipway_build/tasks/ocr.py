"""`ocr`: a PP-OCR detector and recogniser, and perhaps a classifier of lines' orientation."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slipway import Client, Page
from slipway_build.ocr import samples
from slipway_build.source import Source
from slipway_build.tasks import Arguments, Checkpoint, Comparison, refuse_column
from slipway_build.text.samples import cycled

if TYPE_CHECKING:
    from slipway_build.recipe import Recipe

METRIC = "share of characters that differ"
LIMIT = 0.002
OPTIONS = ("queue_requests",)


def read_samples(path: Path, column: str | None = None) -> list[bytes]:
    refuse_column(column)
    return samples.read(path)


def matches(source: Source) -> bool:
    return False  # it is known by its parts' roles


def load_test_calls(
    client: Client, model: str, path: Path | None, items: int, column: str | None = None
) -> list[Arguments]:
    refuse_column(column)
    files = samples.read(path) if path else samples.rendered(samples.press(), range(3), 35)
    return [{"images": cycled(files, start, items), "max_pages": 1} for start in range(len(files))]


def load(source: Source, recipe: "Recipe") -> Checkpoint:
    from slipway_build.ocr.checkpoint import OcrCheckpoint

    return OcrCheckpoint(source, recipe)


def expected(pages: Sequence[Page]) -> list[Any]:
    return [[[line.text, line.box] for line in page.lines] for page in pages]


def compare(answer: list[Page], expected: list[Any], limit: float) -> Comparison:
    """The share is of all the pages' characters, in reading order, and stands for each page."""
    from rapidfuzz.distance import Levenshtein

    from slipway_backend.ocr.boxes import overlapping

    if len(answer) != len(expected):
        return Comparison(np.ones(len(expected)), f"{len(answer)} pages, not {len(expected)}")
    differing = total = 0
    lost = []
    for place, (page, lines) in enumerate(zip(answer, expected, strict=True), 1):
        text = "\n".join(text for text, _ in lines)
        differing, total = differing + Levenshtein.distance(page.text, text), total + len(text)
        found = np.array([line.box for line in page.lines])
        lost += [place for _, box in lines if not overlapping(np.array(box), found)]
    # Without its text, which may be the user's: the report keeps this.
    failure = f"a line of page {lost[0]} is lost" if lost else None
    return Comparison(np.full(len(expected), differing / max(1, total)), failure)
