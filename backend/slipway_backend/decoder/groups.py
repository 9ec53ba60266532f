"""Sorts a step's tokens into rectangles, each of which attends in one product."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipway_backend.decoder.step import Step

Indices = NDArray[np.int64]

# Padded prompts are cut into pieces of so many tokens.
PIECE = 64
_FEWEST_PADDED_BLOCKS = 8
# Attention copies each piece's context out of the cache. A run copies so many blocks a layer.
MOST_COPIED_BLOCKS = 8192


class Group(NamedTuple):
    """Pieces of sequences, with equally many new tokens."""

    # [pieces, new tokens]: their rows in the step, and their positions.
    rows: Indices
    positions: Indices
    # [pieces, most blocks]: where each one's sequence lies in the cache, and then padding.
    blocks: Indices


def exact(step: Step) -> list[Group]:
    """Whole sequences, with no token repeated."""
    counts = np.diff(step.starts)
    members = (np.flatnonzero(counts == count) for count in np.unique(counts))
    return [_group(step, own, np.zeros_like(own), counts[own[0]], None) for own in members]


def padded(step: Step) -> Iterator[Group]:
    """In a few shapes, to be run in order. Padding repeats a token, and stores what it does."""
    counts = np.diff(step.starts)
    for width, owners in ((PIECE, np.flatnonzero(counts > 1)), (1, np.flatnonzero(counts == 1))):
        if not len(owners):
            continue
        pieces = -(-counts[owners] // width)
        owners = owners.repeat(pieces)
        offsets = (np.arange(len(owners)) - (pieces.cumsum() - pieces).repeat(pieces)) * width
        blocks = bucket(max(np.diff(step.block_starts)[owners].max(), _FEWEST_PADDED_BLOCKS))
        for start in range(0, len(owners), most := max(1, MOST_COPIED_BLOCKS // blocks)):
            count = min(most, len(owners) - start)
            chosen = start + np.minimum(np.arange(bucket(count)), count - 1)
            yield _group(step, owners[chosen], offsets[chosen], width, blocks)


def bucket(size: int) -> int:
    """The power of two to pad it to."""
    return 1 << int(size - 1).bit_length()


def _group(step: Step, owners: Indices, offsets: Indices, width: int, blocks: int | None) -> Group:
    owners = owners[:, None]
    last = step.starts[owners + 1] - step.starts[owners] - 1
    places = np.minimum(offsets[:, None] + np.arange(width), last)
    first, end = step.block_starts[owners], step.block_starts[owners + 1]
    listed = step.blocks.take(first + np.arange(blocks or (end - first).max()), mode="clip")
    return Group(step.starts[owners] + places, step.past[owners] + places, listed.astype(np.int64))
