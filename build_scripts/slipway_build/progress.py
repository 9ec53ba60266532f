"""Shows long work on standard error: live on a terminal, a line a step in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)

# Names and messages are the user's text, never markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(message)


def meter(counted: bool = True) -> Progress:
    """A display that leaves nothing behind, and shows nothing off a terminal."""
    count = [BarColumn(), MofNCompleteColumn()] if counted else []
    return Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        *count,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )


@contextmanager
def step(description: str) -> Iterator[None]:
    started = time.monotonic()
    with meter(counted=False) as display:
        display.add_task(description, total=None)
        yield
    say(f"  {description} ({time.monotonic() - started:.1f} s)")
