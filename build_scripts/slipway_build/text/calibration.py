"""Token sequences to calibrate int8 on: the samples, and harder ones made from their tokens."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice

from slipway_backend.text.routing import MIN_TOKENS, needs_exact_graph
from slipway_backend.text.tokenizing import Item

_MAX_TOKENS = 512
_MAX_TRIES = 4000


def items(
    samples: Sequence[Item], vocabulary: Sequence[int], max_tokens: int, budget: int
) -> list[Item]:
    """About `budget` tokens that would run in int8. `vocabulary` has no special ids."""
    longest = min(max_tokens, _MAX_TOKENS, budget // 16)
    chosen = []
    for item in islice(_endless(samples, vocabulary, longest), _MAX_TRIES):
        if len(item.token_ids) <= longest and not needs_exact_graph(item):
            chosen.append(item)
            budget -= len(item.token_ids)
        if budget <= 0:
            break
    return chosen


def _endless(samples: Sequence[Item], vocabulary: Sequence[int], longest: int) -> Iterator[Item]:
    rng = random.Random(0)
    ordinary = set(vocabulary)
    unused = rng.sample(samples, len(samples))
    bodies = [[token for token in item.token_ids if token in ordinary] for item in samples]
    bodies = [body for body in bodies if body] or [list(vocabulary)]
    frames = sorted(samples, key=lambda item: len(item.token_ids))[: 1 + len(samples) // 4]

    def made_of(tokens: Iterator[int], length: int) -> Item:
        """In the special tokens of a short sample, so that a pair stays a pair."""
        frame = rng.choice(frames)
        *ids, last = (next(tokens) if token in ordinary else token for token in frame.token_ids)
        more = list(islice(tokens, max(0, length - len(frame.token_ids))))
        types = frame.token_types + frame.token_types[-1:] * len(more)
        return Item([*ids, *more, last], types, markers=frame.markers)

    while True:
        yield from (unused.pop() for _ in range(min(4, len(unused))))
        length = round(MIN_TOKENS * (longest / MIN_TOKENS) ** rng.random())
        # Rare words widen the ranges.
        yield made_of(iter(lambda: rng.choice(vocabulary), None), length)
        # In repetitive text, rounding errors add up instead of cancelling.
        yield made_of(cycle(rng.choices(rng.choice(bodies), k=rng.randint(8, 32))), length)
        # Long texts reach the late positions.
        yield made_of(chain.from_iterable(iter(lambda: rng.choice(bodies), None)), length)
