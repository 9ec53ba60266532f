"""How the launcher learns that a model's process has died or frozen, since Triton does not say.

Each process holds a lock on a file of its own, which the kernel frees when it dies, and touches
that file every second. A process that ends in good order removes it first.
"""

import fcntl
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

# Names the folder of those files.
FOLDER_VARIABLE = "SLIPWAY_PULSES"
_SUFFIX = ".pulse"
_BEAT_SECONDS = 1.0


class Reading(NamedTuple):
    model: str
    is_alive: bool
    # Changes with every beat.
    beat: int


@contextmanager
def beating(model: str, on_beat: Callable[[], None] = lambda: None) -> Iterator[None]:
    def beat() -> None:
        while not ending.wait(_BEAT_SECONDS):
            if descriptor is not None:
                os.utime(descriptor)
            on_beat()

    with ExitStack() as stack:
        descriptor = None
        if folder := os.environ.get(FOLDER_VARIABLE):
            path = Path(folder, str(os.getpid()))
            path.write_text(model, "utf-8", "replace")
            descriptor = stack.enter_context(path.open("ab")).fileno()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            # Named only now, or it could be seen unlocked.
            stack.callback(path.rename(path.with_suffix(_SUFFIX)).unlink, missing_ok=True)
        ending, thread = threading.Event(), threading.Thread(target=beat, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(ending.set)
        yield


def read(folder: Path) -> dict[int, Reading]:
    """By process id."""
    readings = {}
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(FileNotFoundError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                is_alive = False
            except BlockingIOError:
                is_alive = True
            # After the lock was tried: one that has just ended in good order is gone by now.
            beat = path.stat().st_mtime_ns
            readings[int(path.stem)] = Reading(file.read().decode(), is_alive, beat)
    return readings
