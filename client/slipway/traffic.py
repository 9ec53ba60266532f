"""When a load test's requests are due, and how its prompts are kept out of the prefix cache."""

import random
import secrets
from collections.abc import Iterator
from itertools import count

from slipway.sampling import Prompt

# Requests a second, and far more than one process can send.
MAX_RATE = 100_000


def arrivals(rate: float) -> Iterator[float]:
    """Seconds from the start, in order and without end, `rate` a second.

    They come at random moments, since evenly spaced requests would never queue. Every second or
    so has the same number, so that a short test is run at the rate that was asked for.
    """
    each = max(1, round(rate))
    for period in count():
        for share in sorted(random.random() for _ in range(each)):
            yield (period + share) * each / rate


def uncached(prompt: Prompt) -> Prompt:
    """With a random tag in front. A server reuses its work only on prompts that begin alike."""
    tag = f"{secrets.token_hex(4)}: "
    if isinstance(prompt, str):
        return tag + prompt
    first, *rest = prompt
    return [{"role": first["role"], "content": tag + first["content"]}, *rest]
