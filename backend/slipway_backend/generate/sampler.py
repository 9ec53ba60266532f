"""Chooses a token from logits: penalty, temperature, top-k, then top-p, as `transformers` does."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slipway.wire import Floats

# Sorting a whole vocabulary takes as long as a small model's step, so top-p tries so many first.
_SHORTLIST = 512
# The k-th best of every so many logits is a floor for the best k of all, and few lie above it.
_STRIDE = 16


class Sampler:
    """It draws one random number a token, so a seed gives the same text in any company."""

    def __init__(
        self,
        seen: Iterable[int],
        temperature: float = 1,
        top_k: int = 0,
        top_p: float = 1,
        repetition_penalty: float = 1,
        seed: int | None = None,
    ) -> None:
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._penalty, self._seen = repetition_penalty, set(seen if repetition_penalty != 1 else ())
        self._random = np.random.default_rng(None if seed is None else seed % (1 << 64))

    def choose(self, logits: Floats) -> int:
        if self._penalty != 1:
            logits, seen = logits.copy(), np.fromiter(self._seen, int)
            logits[seen] *= np.where(logits[seen] > 0, 1 / self._penalty, self._penalty)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise FloatingPointError("The model's logits are not finite.")
        if self._temperature > 1e-6 and self._top_k != 1:
            few, best = self._contenders(logits), logits[token]
            own = logits if few is None else logits[few]
            token = self._draw(np.exp((own - best) / np.float32(self._temperature)))
            token = token if few is None else int(few[token])
        self._seen.add(token)
        return token

    def _contenders(self, logits: Floats) -> NDArray[Any] | None:
        if not 0 < self._top_k < len(some := logits[::_STRIDE]):
            return None
        return np.flatnonzero(logits >= np.partition(some, -self._top_k)[-self._top_k])

    def _draw(self, weights: Floats) -> int:
        tokens = None
        if 0 < self._top_k <= len(weights):
            last = np.partition(weights, -self._top_k)[-self._top_k]
            tokens = _best(weights, np.count_nonzero(weights >= last))  # ties are kept
        if self._top_p < 1:
            wanted = self._top_p * (weights if tokens is None else weights[tokens]).sum(dtype=float)
            if tokens is None:
                tokens = _best(weights, min(_SHORTLIST, len(weights)))
                tokens = (
                    tokens
                    if weights[tokens].sum(dtype=float) >= wanted
                    else _best(weights, len(weights))
                )
            tokens = tokens[: np.searchsorted(weights[tokens].cumsum(dtype=float), wanted) + 1]
        bounds = (weights if tokens is None else weights[tokens]).cumsum(dtype=float)
        place = int(np.searchsorted(bounds, self._random.random() * bounds[-1], "right"))
        return place if tokens is None else int(tokens[place])


def _best(weights: Floats, count: int) -> NDArray[Any]:
    """Likeliest first."""
    tokens = np.argpartition(weights, -count)[-count:]
    return tokens[np.argsort(-weights[tokens], kind="stable")]
