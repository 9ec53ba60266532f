"""Token sequences to calibrate int8 on: the samples, and harder ones made from their tokens."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, cycle, islice

from slipway_backend.text.task import SHORT_TOKENS
from slipway_backend.text.tokenizing import Item

_MAX_TOKENS = 512


def items(
    samples: Sequence[Item], vocabulary: Sequence[int], max_tokens: int, budget: int
) -> list[Item]:
    """About `budget` tokens. `vocabulary` is the ids that are not special."""
    chosen, total = [], 0
    for item in _endless(samples, vocabulary, min(max_tokens, _MAX_TOKENS, budget // 16)):
        chosen.append(item)
        total += len(item.token_ids)
        if total >= budget:
            return chosen
    raise AssertionError


def _endless(samples: Sequence[Item], vocabulary: Sequence[int], longest: int) -> Iterator[Item]:
    rng = random.Random(0)
    ordinary = set(vocabulary)
    # Shorter ones never reach the int8 graph.
    long_enough = [item for item in samples if SHORT_TOKENS <= len(item.token_ids) <= longest]
    rng.shuffle(long_enough)
    bodies = [[token for token in item.token_ids if token in ordinary] for item in samples]
    bodies = [body for body in bodies if body] or [[vocabulary[0]]]

    def made_of(tokens: Iterator[int], length: int) -> Item:
        """In a sample's frame of special tokens, so that a pair stays a pair."""
        frame = rng.choice(samples)
        body = list(islice(tokens, max(1, length - len(frame.token_ids))))
        ids = [next(tokens) if token in ordinary else token for token in frame.token_ids]
        at, types = len(ids) - 1, frame.token_types
        return Item(
            [*ids[:at], *body, *ids[at:]], [*types[:at], *types[at:] * len(body), *types[at:]]
        )

    samples = sorted(samples, key=lambda item: len(item.token_ids))[: max(1, len(samples) // 4)]
    while True:
        for _ in range(min(2, len(long_enough))):
            yield long_enough.pop()
        length = round(SHORT_TOKENS * (longest / SHORT_TOKENS) ** rng.random())
        # Rare words widen the ranges.
        yield made_of(iter(lambda: rng.choice(vocabulary), None), length)
        # In repetitive text, like a table's rules, rounding errors add up instead of cancelling.
        body = rng.choice(bodies)
        yield made_of(cycle(rng.choices(body, k=rng.randint(2, 24))), length)
        # Long texts reach the late positions.
        yield made_of(chain.from_iterable(iter(lambda: rng.choice(bodies), None)), length)
