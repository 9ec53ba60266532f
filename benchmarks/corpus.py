"""Real English of mixed lengths that Slipway was not calibrated on: Python's own reference."""

import random
from pydoc_data.topics import topics

_MIN_WORDS = 4


def paragraphs() -> list[str]:
    blocks = (block.split() for topic in topics.values() for block in topic.split("\n\n"))
    return sorted({" ".join(words) for words in blocks if len(words) >= _MIN_WORDS})


def draw(count: int, seed: int) -> list[str]:
    """Each seed gives other texts in another order, and so other batches."""
    return random.Random(seed).sample(paragraphs(), count)
