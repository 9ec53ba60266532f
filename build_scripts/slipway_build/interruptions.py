"""Ctrl-C and SIGTERM, for code that must not be cut off at just any point."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def noted(raise_after: bool = False) -> Iterator[list[int]]:
    """Within the block they are only listed."""
    seen: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: seen.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield seen
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for held in seen if raise_after else ():
            signal.raise_signal(held)
