"""The scalar decoder: one channel's latents to its samples, in pieces of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import ceil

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
    """Each graph has one shape: an engine would keep buffers and weights for every other."""

    def __init__(self, compiler: Compiler, layout: CodecLayout, length: int) -> None:
        """For up to `length` latents."""
        self._length, width = length, 2 * layout.upsamplings[0].channels
        widened = partial(_widened, layout.lookahead)
        self._widen = compiler.program(widened, "first.", (length, layout.latent_width))
        self._stages = []
        for number, stage in enumerate(layout.upsamplings):
            length = ceil(length / ceil(length * stage.stride * stage.channels / PIECE_VALUES))
            shape = (_reach(stage) + length, width)
            run = compiler.program(partial(_upsampled, stage), f"stage{number}.", shape)
            self._stages.append(partial(_in_pieces, stage, run, length))
            length, width = length * stage.stride, stage.channels

    def decode(self, latents: Floats, count: int) -> Iterator[Floats]:
        """The samples of the first `count` of [latents, width]."""
        rounded = np.round(latents * _LEVELS) / _LEVELS
        pieces: Iterable[Floats] = [self._widen(_padded(rounded, self._length))[:count]]
        for stage in self._stages:
            pieces = stage(pieces)
        return (piece[:, 0] for piece in pieces)


def _reach(stage: Upsampling) -> int:
    """How many earlier inputs an output depends on."""
    return stage.taps - 1 + ceil((stage.kernel - 1) * (sum(stage.dilations) or 1) / stage.stride)


def _in_pieces(
    stage: Upsampling, run: Callable[[Floats], Floats], length: int, pieces: Iterable[Floats]
) -> Iterator[Floats]:
    """A stage is causal, so a piece needs the end of the one before, and may be padded after."""
    reach, before = _reach(stage), None
    for piece in pieces:
        for part in np.split(piece, range(length, len(piece), length)):
            joined = part if before is None else np.concatenate([before, part])
            start, stop = (len(joined) - len(part)) * stage.stride, len(joined) * stage.stride
            yield run(_padded(joined, reach + length))[start:stop]
            before = joined[-reach:].copy()


def _padded(x: Floats, length: int) -> Floats:
    return np.pad(x, [(0, length - len(x)), (0, 0)])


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
