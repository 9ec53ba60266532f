"""One run of a decoder: new tokens of several sequences, end to end, with no padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipway.wire import Floats
from slipway_backend.decoder.architecture import Rotary

# The tokens that a block of the cache holds. OpenVINO's paged attention takes no other number.
BLOCK = 32

LOGITS = "logits"

Indices = NDArray[np.int32]


class Chunk(NamedTuple):
    """A sequence's part in a step."""

    # For a decoder with no vocabulary, vectors.
    ids: Sequence[int] | Floats
    # How many of its tokens are in the cache already.
    past: int
    # Where its tokens lie in the cache, in order. There must be room for the new ones.
    blocks: Sequence[int]
    # For how many of its last tokens logits are wanted.
    wanted: int = 1
    # See `Rotary.is_long`. When this changes, what the cache holds of the sequence is void.
    is_long: bool = False


class Step(NamedTuple):
    ids: Indices | Floats
    cosines: Floats
    sines: Floats
    # The tokens that get logits.
    wanted: Indices
    # By sequence.
    past: Indices
    # Sequence s has the tokens from starts[s] to starts[s + 1], and likewise its blocks.
    starts: Indices
    blocks: Indices
    block_starts: Indices

    @classmethod
    def of(cls, chunks: Sequence[Chunk], rotary: Rotary) -> "Step":
        counts, past = np.array([(len(chunk.ids), chunk.past) for chunk in chunks]).T
        starts = np.cumsum([0, *counts])
        positions = np.arange(starts[-1]) + np.repeat(past - starts[:-1], counts)
        cosines, sines = rotary.turns(positions, np.repeat([c.is_long for c in chunks], counts))
        used = [chunk.blocks[: -(-(chunk.past + len(chunk.ids)) // BLOCK)] for chunk in chunks]
        ends = zip(chunks, starts[1:].tolist(), strict=True)
        ids = np.array([token for chunk in chunks for token in chunk.ids])
        return cls(
            ids=_indices(ids) if ids.ndim == 1 else ids,
            cosines=cosines,
            sines=sines,
            wanted=_indices([row for chunk, end in ends for row in range(end - chunk.wanted, end)]),
            past=_indices(past),
            starts=_indices(starts),
            blocks=_indices([block for blocks in used for block in blocks]),
            block_starts=_indices(np.cumsum([0, *map(len, used)])),
        )


def _indices(values: Sequence[int] | NDArray[np.int64]) -> Indices:
    return np.array(values, np.int32)
