"""Fits the engines' threads to the CPU quota, across all the models of one server."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import joblib

# Names the folder through which the model processes of one server share its cores.
SHARE_VARIABLE = "SLIPWAY_CORE_LOCKS"
# Narrow streams use cores best, but each has its own activations and Python thread.
_MAX_STREAMS = 8
# Past this, a run of one item gains little.
_WIDEST_RUN = 8
# One copies while the other computes.
_GPU_STREAMS = 2


@dataclass(frozen=True)
class Threads:
    """`streams` graph runs at once, on `per_stream` threads each, out of `cores`."""

    cores: int
    streams: int
    per_stream: int

    @classmethod
    def fit(
        cls,
        streams: int | None = None,
        cores: int | None = None,
        on_gpu: bool = False,
        narrowest: int = 1,
    ) -> "Threads":
        """Unless `streams` is given, each has at least `narrowest` threads, or all there are."""
        cores = cores or joblib.cpu_count()  # honours both affinity and the cgroup quota
        if on_gpu:
            return cls(cores, min(streams or min(_GPU_STREAMS, cores // narrowest) or 1, cores), 1)
        if streams is None:
            streams = max(1, cores // max(narrowest, -(-cores // _MAX_STREAMS)))
        streams = min(streams, cores)
        return cls(cores, streams, cores // streams)

    @property
    def wide(self) -> "Threads":
        """For a run that has the machine to itself."""
        return Threads(self.cores, 1, max(self.per_stream, min(self.cores, _WIDEST_RUN)))


class CoreShare:
    """One stream's claim on the server's cores.

    Each core is a lock file, held while a graph runs. A busy model thus uses every core while the
    others are idle, and all together never pass the quota. The kernel frees a dead process's locks.
    """

    def __init__(self, folder: Path, threads: Threads, stream: int) -> None:
        self._threads = threads
        first = stream * threads.per_stream
        names = ["turn", *(f"core-{(first + i) % threads.cores}" for i in range(threads.cores))]
        self._turn, *self._cores = (os.open(folder / n, os.O_CREAT | os.O_RDWR) for n in names)

    @contextmanager
    def hold(self, wide: bool = False) -> Iterator[None]:
        needed = (self._threads.wide if wide else self._threads).per_stream
        # A waiter keeps the turn, so a stream that has just let go cannot overtake it.
        fcntl.flock(self._turn, fcntl.LOCK_EX)
        held: list[int] = []
        for core in self._cores:
            if len(held) < needed and _try_lock(core):
                held.append(core)
        for core in [core for core in self._cores if core not in held][: needed - len(held)]:
            fcntl.flock(core, fcntl.LOCK_EX)
            held.append(core)
        fcntl.flock(self._turn, fcntl.LOCK_UN)
        try:
            yield
        finally:
            for core in held:
                fcntl.flock(core, fcntl.LOCK_UN)

    def close(self) -> None:
        for descriptor in (self._turn, *self._cores):
            os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
