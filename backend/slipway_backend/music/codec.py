"""Frames of codes to sound, in windows that overlap. Long work is a generator that yields often."""

from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from slipway.wire import Floats
from slipway_backend.engines import Compiler
from slipway_backend.music.estimator import Estimator
from slipway_backend.music.generator import Codes
from slipway_backend.music.layout import CodecLayout
from slipway_backend.music.waveform import Waveform

# In frames.
WINDOW, OVERLAP = 372, 52
HOP = WINDOW - OVERLAP
LATENTS_A_FRAME = 2
# The share of noise that is left at the end of the flow.
_LAST_NOISE = 1e-6

type Work[T] = Generator[None, None, T]


class Flow(NamedTuple):
    steps: int
    guidance: float
    seed: int


class Codec:
    def __init__(self, estimator: Compiler, sound: Compiler, layout: CodecLayout) -> None:
        self._estimate = Estimator(estimator, layout, WINDOW * LATENTS_A_FRAME)
        self._waveform, self._arrays = (
            Waveform(sound, layout, WINDOW * LATENTS_A_FRAME),
            sound.weights.arrays,
        )
        self._width = 2 * layout.latent_width

    def solve(self, codes: Codes, window: int, earlier: Floats | None, flow: Flow) -> Work[Floats]:
        """A window's latents, from [frames, books] and the latents of the window before.

        Codes that do not fill it go on from the song's start.
        """
        condition = self._condition(codes[(window * HOP + np.arange(WINDOW)) % len(codes)])
        random = np.random.RandomState((flow.seed + window) % (1 << 32))
        noise = random.standard_normal((len(condition), self._width)).astype(np.float32)
        x, context = noise.copy(), np.zeros_like(noise)
        known = slice(0 if earlier is None else OVERLAP * LATENTS_A_FRAME)
        if earlier is not None:
            context[known] = earlier[-known.stop :]
        for time in (step / flow.steps for step in range(flow.steps)):
            x[known] = (1 - (1 - _LAST_NOISE) * time) * noise[known] + time * context[known]
            velocity = self._estimate(np.hstack([x, context, condition]), time)
            yield
            if flow.guidance > 1:
                blind = self._estimate(np.hstack([x, context, np.zeros_like(condition)]), time)
                velocity = blind + flow.guidance * (velocity - blind)
                yield
            x += velocity / flow.steps
        x[known] = context[known]
        if not np.isfinite(x).all():
            raise FloatingPointError("The codec's latents are not finite.")
        return x

    def sound(self, latents: Floats, frames: int) -> Work[Floats]:
        """[2, samples] of a window's first frames."""
        pieces = []
        for channel in np.hsplit(latents, 2):
            for piece in self._waveform.decode(channel, frames * LATENTS_A_FRAME):
                pieces.append(piece)
                yield
        return np.concatenate(pieces).reshape(2, -1)

    def _condition(self, codes: Codes) -> Floats:
        summed = self._arrays["books"][np.arange(codes.shape[1]), codes].sum(1)
        condition: Floats = summed @ self._arrays["condition"].T + self._arrays["condition.bias"]
        return condition.repeat(LATENTS_A_FRAME, 0)


def fade_in(audio: Floats, earlier: Floats) -> None:
    """The start of `audio` takes over from `earlier`, in place."""
    shared = earlier.shape[1]
    share = np.linspace(0, 1, shared)
    audio[:, :shared] = earlier * (1 - share) + audio[:, :shared] * share
