"""The scalar decoder: one channel's latents to its samples, in pieces of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from slipway.wire import Floats
from slipway_backend.engines import Compiler
from slipway_backend.music.layout import CodecLayout, Upsampling
from slipway_backend.networks.operators import Operators, Tensor

# A stage gives about so many values a run.
PIECE_VALUES = 1 << 21
# Latents are rounded to so many parts of 1.
_LEVELS = 9


class Waveform:
    def __init__(self, compiler: Compiler, layout: CodecLayout) -> None:
        self._layout, stages = layout, layout.upsamplings
        make = partial(compiler.program, repeats=False)
        self._widen = make(partial(_widened, layout.lookahead), "first.", (-1, layout.latent_width))
        widths = [2 * stages[0].channels, *(stage.channels for stage in stages)]
        self._stages = [
            (stage, make(partial(_upsampled, stage), f"stage{number}.", (-1, widths[number])))
            for number, stage in enumerate(stages)
        ]

    def decode(self, latents: Floats, count: int) -> Iterator[Floats]:
        """The samples of the first `count` of [latents, width]."""
        rounded = np.round(latents[: count + self._layout.lookahead] * _LEVELS) / _LEVELS
        pieces: Iterable[Floats] = [self._widen(rounded)[:count]]
        for stage, run in self._stages:
            pieces = _in_pieces(stage, run, pieces)
        return (piece[:, 0] for piece in pieces)


def _in_pieces(
    stage: Upsampling, run: Callable[[Floats], Floats], pieces: Iterable[Floats]
) -> Iterator[Floats]:
    """A stage is causal, so a piece needs only the end of the one before."""
    reach = stage.taps - 1 - (-(stage.kernel - 1) * (sum(stage.dilations) or 1) // stage.stride)
    length, before = PIECE_VALUES // (stage.channels * stage.stride), None
    for piece in pieces:
        for part in np.array_split(piece, -(-len(piece) // length)):
            joined = part if before is None else np.concatenate([before, part])
            yield run(joined)[-len(part) * stage.stride :]
            before = joined[-reach:].copy()


def _widened(reach: int, ops: Operators, x: Tensor) -> Tensor:
    return ops.linear("matrix", ops.neighbours(x, reach, reach))


def _upsampled(stage: Upsampling, ops: Operators, x: Tensor) -> Tensor:
    """Its transposed convolution is a linear layer that gives `stride` tokens for each."""
    x = ops.linear("up", ops.neighbours(x, stage.taps - 1, 0))
    x = ops.to_signal(ops.spread(x, stage.stride))
    for unit, dilation in enumerate(stage.dilations):
        inner = ops.prelu(f"{unit}.slope1", ops.convolve(f"{unit}.conv1", x, dilation))
        x = x + ops.prelu(f"{unit}.slope2", ops.convolve(f"{unit}.conv2", inner, 1))
    if not stage.dilations:
        x = ops.convolve("conv", ops.prelu("slope", x), 1)
    return ops.from_signal(x)
