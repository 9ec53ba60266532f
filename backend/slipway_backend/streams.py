"""The threads that run a model's graphs. Each takes new work as soon as it is free."""

import threading
from abc import ABC, abstractmethod
from contextlib import closing
from pathlib import Path

from slipway_backend.cores import CoreShare, Threads
from slipway_backend.meter import Meter

# Asking Triton whether a caller has gone is a round trip, so only waiting requests are asked about.
CANCEL_CHECK_SECONDS = 0.2


class Streams[Work](ABC):
    """A subclass keeps a queue under `_changed`, and notifies it of each addition."""

    def __init__(self, core_locks: Path, threads: Threads) -> None:
        self.meter = Meter()
        self._changed = threading.Condition()
        self._idle_streams = threads.streams
        self._closing = False
        self._streams = [
            threading.Thread(
                target=self._work, args=(CoreShare(core_locks, threads, stream),), daemon=True
            )
            for stream in range(threads.streams)
        ]
        for stream in self._streams:
            stream.start()

    def close(self) -> None:
        """Finish what is queued, then stop."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for stream in self._streams:
            stream.join()

    @abstractmethod
    def _has_work(self) -> bool:
        """Called under `_changed`."""

    @abstractmethod
    def _take(self, idle_streams: int) -> Work:
        """One run's work, off the queue. Called under `_changed`."""

    @abstractmethod
    def _compute(self, work: Work) -> None:
        """Called while the stream holds its cores. Failures go to the requests, never up."""

    @abstractmethod
    def _finish(self, work: Work) -> None:
        """Answer the requests that are now complete."""

    def _is_wide(self, work: Work) -> bool:
        """Whether it runs on the cores of several streams."""
        return False

    def _work(self, cores: CoreShare) -> None:
        with closing(cores):
            while (work := self._next()) is not None:
                with cores.hold(self._is_wide(work)):
                    self._compute(work)
                with self._changed:
                    self._idle_streams += 1
                self._finish(work)
                del work  # its arrays must not live on while the stream waits

    def _next(self) -> Work | None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_work() or self._closing)
            if not self._has_work():
                return None
            work = self._take(self._idle_streams)
            self._idle_streams -= 1
            if self._has_work():
                self._changed.notify()
            return work
