"""8-bit forms of one linear layer.

Both forms first centre the input and even out its channels, moving the difference into the
weights (as in SmoothQuant). They differ in how the input is then rounded:

- `grouped`: the engine scales each token's groups of channels as it runs. Nothing can clip.
- `static`: one calibrated range serves all tokens. It is faster, and coarser.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Scheme = Literal["grouped", "static"]

GROUP = 128
_LEVELS = 127
# Room beyond the calibrated range, for inputs that calibration did not see.
_HEADROOM = 1.1
# Calibration is small beside the width of a layer, so its correlations are trusted only so far.
_DAMPING = 0.1
_BLOCK = 64


@dataclass(frozen=True)
class Form:
    """x @ w is about round(x * gain + shift) @ (codes * scales) + offset."""

    scheme: Scheme
    gain: Tensor  # [in]
    shift: Tensor  # [in]
    codes: Tensor  # int8 [in, out]
    scales: Tensor  # [groups, out]; one group if static
    offset: Tensor  # [out]

    def weights(self) -> Tensor:
        return self.codes * _expanded(self.scales, len(self.codes))

    def __call__(self, inputs: Tensor) -> Tensor:
        """What an engine computes."""
        smoothed = inputs * self.gain + self.shift
        if self.scheme == "static":
            rounded = smoothed.round().clamp(-_LEVELS - 1, _LEVELS)
        else:
            groups = smoothed.unflatten(-1, (len(self.scales), -1))
            steps = (groups.abs().amax(-1, keepdim=True) / _LEVELS).clamp(min=1e-12)
            rounded = ((groups / steps).round() * steps).flatten(-2)
        return rounded @ self.weights() + self.offset


class Rounder:
    """Makes forms of `weights` [in, out] for inputs like `inputs` [tokens, in]."""

    def __init__(self, weights: Tensor, inputs: Tensor) -> None:
        self._weights, self._inputs = weights, inputs
        self._mean = inputs.mean(0)
        self._low, self._high = inputs.aminmax(dim=0)
        # The fourth moment weighs a channel's outliers, which set its group's scale.
        self._spread = _floored((inputs - self._mean).square().square().mean(0).pow(0.25))
        self._reach = _floored(weights.norm(dim=1))

    def peakedness(self) -> float:
        """The widest channel's range in standard deviations: about 10 if all are Gaussian."""
        return float(((self._high - self._low) / _floored(self._inputs.std(0))).max())

    def nearest(self, scheme: Scheme, strength: float) -> Form:
        """Plain rounding. `strength`, 0 to 1, is how much unevenness the weights take on."""
        if scheme == "static":
            centre = (self._high + self._low) / 2
            extent = _floored(self._high - centre) * _HEADROOM
            divisor = extent**strength / self._reach ** (1 - strength)
            divisor = divisor * (extent / divisor).max() / _LEVELS
            group = len(self._weights)
        else:
            centre = self._mean
            divisor = self._spread**strength / self._reach ** (1 - strength)
            group = math.gcd(len(self._weights), GROUP)
        scaled = self._weights * divisor[:, None]
        scales = (scaled.unflatten(0, (-1, group)).abs().amax(1) / _LEVELS).clamp(min=1e-12)
        codes = (scaled / _expanded(scales, len(scaled))).round().to(torch.int8)
        return self._unbiased(Form(scheme, 1 / divisor, -centre / divisor, codes, scales, centre))

    def refine(self, form: Form, importance: Tensor) -> Form:
        """Round one input channel at a time, and let correlated ones make up for its error.

        This is GPTQ's method, with each token weighted by its `importance` to the answer.
        """
        inputs = (self._inputs - self._mean) * form.gain * importance[:, None]
        order = inputs.square().sum(0).argsort(descending=True)
        weights = (self._weights / form.gain[:, None])[order]
        steps = _expanded(form.scales, len(weights))[order]
        gram = (inputs.T @ inputs)[order][:, order].double()
        gram += torch.diag(_DAMPING * gram.diag() + 1e-3 * gram.diag().mean() + 1e-30)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram / gram.diag().mean()))
        feedback = torch.linalg.cholesky(inverse, upper=True).float()
        codes, errors = torch.empty_like(weights), torch.empty_like(weights)
        for start in range(0, len(weights), _BLOCK):
            stop = min(start + _BLOCK, len(weights))
            for row in range(start, stop):
                wanted = weights[row] - feedback[start:row, row] @ errors[start:row]
                codes[row] = (wanted / steps[row]).round().clamp(-_LEVELS, _LEVELS)
                errors[row] = (wanted - codes[row] * steps[row]) / feedback[row, row]
            weights[stop:] -= feedback[start:stop, stop:].T @ errors[start:stop]
        return self._unbiased(replace(form, codes=codes[order.argsort()].to(torch.int8)))

    def _unbiased(self, form: Form) -> Form:
        """With the offset that makes it exact for the mean input."""
        mean_output = (self._mean * form.gain + form.shift) @ form.weights()
        return replace(form, offset=self._mean @ self._weights - mean_output)


def _floored(values: Tensor) -> Tensor:
    """A channel that was silent in calibration must not get an enormous gain."""
    return values.clamp(min=max(0.1 * float(values.median()), 1e-6))


def _expanded(scales: Tensor, rows: int) -> Tensor:
    return scales.repeat_interleave(rows // len(scales), 0)
