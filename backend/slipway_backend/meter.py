"""What a model has done: running totals, and their rates over the last few seconds."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Literal

from slipway.errors import InvalidRequest, Overloaded, SlipwayError
from slipway.wire import Activity

Outcome = Literal["answered", "invalid", "overloaded", "cancelled", "failed"]
Total = Literal[
    Outcome,
    "input_tokens",
    "output_tokens",
    # Prompt tokens that the cache held already.
    "cached_tokens",
    # Requests that reached the engine, and how long they waited for it.
    "started",
    "queue_seconds",
    # Runs of the engine, and the sum of the shares of their budget that they used.
    "runs",
    "batch_fill",
]
Totals = dict[Total, float]

_WINDOW_SAMPLES = 10


class Abandoned(SlipwayError):
    def __init__(self) -> None:
        super().__init__("The caller stopped waiting.")


class Meter:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self._lock, self.started_at = threading.Lock(), time.time()
        self._totals: Totals = defaultdict(float)
        # The share of the queue, and of any key-value cache, that is in use.
        self.queue_fill: Callable[[], float] = lambda: 0
        self.cache_fill: Callable[[], float | None] = lambda: None
        self.reset()

    def reset(self) -> None:
        with self._lock:
            self._totals.clear()
            self._samples = deque([(time.monotonic(), Totals())], _WINDOW_SAMPLES)

    def add(self, total: Total, amount: float = 1) -> None:
        with self._lock:
            self._totals[total] += amount

    def start(self, queued_at: float) -> None:
        self.add("started")
        self.add("queue_seconds", time.monotonic() - queued_at)

    def run(self, used: int, budget: int) -> None:
        self.add("runs")
        self.add("batch_fill", min(1, used / max(1, budget)))

    def end(self, error: BaseException | None) -> None:
        outcomes: dict[type, Outcome] = {
            type(None): "answered",
            InvalidRequest: "invalid",
            Overloaded: "overloaded",
            Abandoned: "cancelled",
        }
        self.add(outcomes.get(type(error), "failed"))

    def sample(self) -> Totals:
        """What was added since the last sample. Rates look back over ten of them."""
        with self._lock:
            added = self._since(self._samples[-1][1])
            self._samples.append((time.monotonic(), Totals(self._totals)))
        return added

    def activity(self) -> Activity:
        with self._lock:
            then, before = self._samples[0]
            added, seconds = self._since(before), time.monotonic() - then

        def mean(total: Total, count: Total) -> float | None:
            return added.get(total, 0) / added[count] if count in added else None

        return Activity(
            answered_per_second=added.get("answered", 0) / seconds,
            overloaded_per_second=added.get("overloaded", 0) / seconds,
            failed_per_second=added.get("failed", 0) / seconds,
            input_tokens_per_second=added.get("input_tokens", 0) / seconds,
            output_tokens_per_second=added.get("output_tokens", 0) / seconds,
            queue_seconds=mean("queue_seconds", "started"),
            queue_fill=self.queue_fill(),
            batch_fill=mean("batch_fill", "runs"),
            cache_fill=self.cache_fill(),
        )

    def _since(self, before: Totals) -> Totals:
        return {
            total: value - before.get(total, 0)
            for total, value in self._totals.items()
            if value > before.get(total, 0)
        }
