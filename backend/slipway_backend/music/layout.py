"""The shape of a music model, apart from its weights."""

import math

from slipway_backend.decoder.architecture import Architecture
from slipway_backend.manifest import Record

# The weights files' roles: the generator's matrices and its embeddings; the codec's transformer,
# and the rest of the codec, which stays in fp32.
GENERATOR, TABLES, ESTIMATOR, SOUND = "generator", "tables", "estimator", "sound"


class GeneratorLayout(Record):
    backbone: Architecture
    # It writes a frame's codes after the first.
    depth: Architecture
    books: int
    # Of each book. From `end_code` on, they end the song.
    codes: int
    end_code: int
    text_tokens: int
    text_start: int
    text_end: int


class EstimatorStage(Record):
    layers: int
    head_size: int


class Upsampling(Record):
    """A stage of the waveform decoder."""

    stride: int
    # How many of its inputs each output depends on, before the residual units.
    taps: int
    channels: int
    # One for each residual unit.
    dilations: tuple[int, ...]
    # Of those units' convolutions, or of the final one.
    kernel: int


class CodecLayout(Record):
    # Of each book.
    codes: int
    heads: int
    stages: tuple[EstimatorStage, ...]
    condition_width: int
    # For one audio channel.
    latent_width: int
    # The waveform decoder first looks so many latents to either side.
    lookahead: int
    upsamplings: tuple[Upsampling, ...]
    sample_rate: int

    @property
    def latent_samples(self) -> int:
        return math.prod(stage.stride for stage in self.upsamplings)
