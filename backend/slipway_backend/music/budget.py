"""The memory that each part takes, in MiB. A build and a server refuse by the same sums."""

import math

from slipway.errors import SlipwayError
from slipway_backend.decoder.step import BLOCK
from slipway_backend.manifest import Precision, Record
from slipway_backend.music.codec import LATENTS_A_FRAME, WINDOW
from slipway_backend.music.generator import CHUNK_TOKENS, MOST_SONGS
from slipway_backend.music.layout import CodecLayout, GeneratorLayout
from slipway_backend.music.waveform import PIECE_VALUES
from slipway_backend.networks.weights_file import GROUP

_MIB = 1 << 20
WEIGHT_BYTES: dict[Precision, float] = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1 + 4 / GROUP}
# The cache of a guided song of 512 positions, and that of two which fill the context.
_FEWEST_BLOCKS, _USUAL_CONTEXTS = 2 * 512 // BLOCK, 4
# An engine's working memory, from measurements on a CPU: bytes for each of a run's tokens and
# channels, for each value of a waveform's piece, and whatever the size.
_CHANNEL_BYTES, _PIECE_BYTES, _ENGINE_BYTES = 120, 160, 96 * _MIB


class Sizes(Record):
    """Counts of weights, but for the one table that is read all over."""

    generator: int
    estimator: int
    sound: int
    audio_table_bytes: int


def cache_blocks(
    layout: GeneratorLayout, sizes: Sizes, precision: Precision, budget: int | None
) -> int:
    """The backbone's cache is what the generator's budget has left."""
    block = BLOCK * (4 if precision in ("f32", "f16") else 2)
    fixed = (
        sizes.generator * WEIGHT_BYTES[precision]
        + sizes.audio_table_bytes
        + 2 * MOST_SONGS * block * layout.depth.cached_values
        + 2 * CHUNK_TOKENS * layout.backbone.width * _CHANNEL_BYTES
        + _ENGINE_BYTES
    )
    context, block = layout.backbone.max_positions // BLOCK, block * layout.backbone.cached_values
    if budget is None:
        return _USUAL_CONTEXTS * context
    _check("generator", precision, budget, fixed + _FEWEST_BLOCKS * block)
    return min(int(budget * _MIB - fixed) // block, 2 * MOST_SONGS * context)


def check_codec(
    layout: CodecLayout, sizes: Sizes, precision: Precision, budget: int | None
) -> None:
    channels = WINDOW * LATENTS_A_FRAME * layout.heads * layout.stages[-1].head_size
    weights = sizes.estimator * WEIGHT_BYTES[precision] + 4 * sizes.sound
    working = channels * _CHANNEL_BYTES + PIECE_VALUES * _PIECE_BYTES + _ENGINE_BYTES
    _check("codec", precision, budget, weights + working)


def _check(part: str, precision: Precision, budget: int | None, needed: float) -> None:
    if budget is not None and budget * _MIB < needed:
        raise SlipwayError(
            f"{part}_mb is {budget:,}; with {precision.replace('int8', 'q8_0')} weights the "
            f"{part} needs {math.ceil(needed / _MIB):,}."
        )
