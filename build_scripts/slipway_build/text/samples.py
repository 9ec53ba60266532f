"""Reads sample texts, and groups them into calls."""

import random
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from slipway import Client
from slipway.errors import SlipwayError
from slipway_build import inputs
from slipway_build.tasks import SAMPLES_FOLDER, Arguments

OPTIONS = ("column", "max_tokens", "queue_tokens")
BUNDLED_TEXTS = SAMPLES_FOLDER / "texts.jsonl"
MAX_SAMPLES = 2000
# How many excerpts are searched for borderline answers.
EXCERPTS = 400
# In scripts without spaces, a whole text is one word.
_LONGEST_WORD = 24


def read_texts(path: Path, column: str | None = None) -> list[str]:
    return read(path, [column] if column else [], lambda row: row.text(column or inputs.TEXT))


def read[T](path: Path, columns: Sequence[str], sample: Callable[[inputs.Row], T]) -> list[T]:
    """Each row's sample. Bad rows are left out, with a warning."""
    if path.is_dir():
        raise SlipwayError(f"{path} is a folder; samples of text are in one file.")
    taken, faults = [], []
    for place, row in enumerate(inputs.read_rows(path, columns)):
        if place == MAX_SAMPLES:
            raise SlipwayError(f"{path} has over {MAX_SAMPLES:,} samples, the limit. Keep fewer.")
        try:
            taken.append(sample(row))
        except inputs.BadRow as error:
            faults.append(str(error))
    if not taken:
        raise SlipwayError(" ".join([f"{path} has no samples.", *faults[:1]]))
    for fault in faults:
        _warn_once(fault)
    return taken


@cache  # a build reads its samples more than once
def _warn_once(fault: str) -> None:
    print(f"Warning: {fault} It is left out.", file=sys.stderr)


def text_calls(texts: Sequence[str], items: int) -> list[Arguments]:
    return [
        {"texts": cycled(texts, start, items), "truncate": True}
        for start in range(0, len(texts), items)
    ]


def load_test_calls(
    client: Client, model: str, path: Path | None, items: int, column: str | None = None
) -> list[Arguments]:
    return text_calls(read_texts(path or BUNDLED_TEXTS, column), items)


def cycled[T](texts: Sequence[T], start: int, count: int) -> list[T]:
    return [texts[(start + offset) % len(texts)] for offset in range(count)]


def excerpts(texts: Sequence[str], count: int) -> list[str]:
    """Runs of words from across the texts. Cut loose or mixed, many have no clear answer."""
    rng = random.Random(0)
    words = [word[:_LONGEST_WORD] for text in texts for word in text.split()] or [""]
    runs = (cycled(words, rng.randrange(len(words)), rng.randint(12, 24)) for _ in range(count))
    return list(dict.fromkeys(map(" ".join, runs)))
