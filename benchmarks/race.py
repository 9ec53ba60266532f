"""The method: contestants take turns on the same inputs, and ratios are taken round by round."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping

import numpy as np

import corpus

# From texts to their vectors, and the seconds that it took.
Contestant = Callable[[list[str]], tuple[np.ndarray, float]]

OURS = "Slipway"
_WARM_ROUNDS = 3
# Lets the last contestant's threads stop spinning.
_PAUSE_SECONDS = 0.3


def timed(embed: Callable[[list[str]], np.ndarray]) -> Contestant:
    def run(texts):
        start = time.perf_counter()
        return embed(texts), time.perf_counter() - start

    return run


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def spread(values, digits: int = 0) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def fastest(settings: Mapping[str, Contestant], count: int) -> str:
    """The name of the best setting, each timed warm, on texts that the race does not use."""
    seconds = dict.fromkeys(settings, 0.0)
    for seed in range(-4, 0):
        for name, run in settings.items():
            taken = run(corpus.draw(count, seed))[1]
            seconds[name] += taken if seed >= -2 else 0
    return min(seconds, key=seconds.get)


def race(
    contestants: Mapping[str, Contestant],
    reference: Mapping[str, np.ndarray],
    count: int,
    rounds: int,
) -> str:
    """A Markdown table of speeds, of Slipway's ratio to each, and of the worst error seen."""
    rates = {name: [] for name in contestants}
    errors = dict.fromkeys(contestants, 0.0)
    for seed in range(_WARM_ROUNDS + rounds):
        note(f"  round {seed + 1} of {_WARM_ROUNDS + rounds}")
        texts = corpus.draw(count, 1000 + seed)
        wanted = _unit(np.stack([reference[text] for text in texts]))
        for name in list(contestants)[:: -1 if seed % 2 else 1]:
            time.sleep(_PAUSE_SECONDS)
            vectors, seconds = contestants[name](texts)
            errors[name] = np.max([errors[name], *(1 - (_unit(vectors) * wanted).sum(1))])
            if seed >= _WARM_ROUNDS:
                rates[name].append(count / seconds)
    lines = ["| | Texts a second | Slipway's ratio | Worst 1 - cosine |", "|---|---|---|---|"]
    for name, own in rates.items():
        ratio = "" if name.startswith(OURS) else spread(np.divide(rates[OURS], own), 2)
        lines.append(f"| {name} | {spread(own)} | {ratio} | {errors[name]:.1e} |")
    return "\n".join(lines)


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
