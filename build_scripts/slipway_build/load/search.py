"""Finds the highest arrival rate at which a model meets a latency objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from slipway import DeadlineExceeded
from slipway.traffic import MAX_RATE
from slipway_build.load.outcome import Outcome, figure

# The search ends when a rate that misses is within this factor of one that meets the objective.
_RESOLUTION = 1.06
# The first rate keeps about half a request in flight. At so small a share of that, requests seldom
# meet, and a lower rate would be no quicker.
_FIRST_IN_FLIGHT, _LOWEST_SHARE = 0.5, 1 / 8


def miss(outcome: Outcome, p99_ms: float) -> str | None:
    """Why a run does not meet the objective, or None if it does."""
    if outcome.interrupted:
        return "interrupted"
    if outcome.failed:
        return ", ".join(f"{count:,} {kind}" for kind, count in outcome.failed.items())
    if outcome.unsent:
        return f"{outcome.unsent:,} unsent"
    if not outcome.answered:
        return "no answers"
    if outcome.latency_ms["p99"] > p99_ms:
        return "too slow"
    # A short run past capacity can end before its queue is long enough to show.
    return "the queue was growing" if outcome.queue_grew else None


def is_fault(outcome: Outcome) -> bool:
    """Whether something failed that a high rate does not excuse."""
    return bool(outcome.other_failures.keys() - {DeadlineExceeded.__name__})


@dataclass
class Search:
    p99_ms: float
    # In the order in which they ran.
    stages: list[Outcome] = field(default_factory=list)
    # The highest rate that met the objective, and the lowest that missed it.
    best: Outcome | None = None
    beyond: Outcome | None = None

    def run(self, stage: Callable[[float], Outcome], lone_seconds: float, seconds: float) -> None:
        """Double or halve the rate until the objective lies between two, and then bisect."""
        fewest = 1 / seconds  # a run needs a request
        rate = min(max(_FIRST_IN_FLIGHT / lone_seconds, fewest), MAX_RATE)
        lowest, met, missed = max(rate * _LOWEST_SHARE, fewest), 0.0, math.inf
        while True:
            self.stages.append(outcome := stage(rate))
            if outcome.interrupted or is_fault(outcome):
                return
            if miss(outcome, self.p99_ms):
                self.beyond, missed = outcome, rate
            else:
                self.best, met = outcome, rate
            if missed <= max(lowest, met * _RESOLUTION) or met >= MAX_RATE:
                return
            if not met:
                rate = max(rate / 2, lowest)
            else:
                rate = min(2 * met, math.sqrt(met * missed), MAX_RATE)

    @property
    def max_rate(self) -> float | None:
        return None if self.best is None or is_fault(self.stages[-1]) else self.best.rate

    def verdict(self) -> str:
        objective, last = f"p99 within {self.p99_ms:,g} ms", self.stages[-1]
        if is_fault(last):
            return f"The search ended at {last.load}, where requests failed."
        if self.max_rate is None:
            lowest = min(stage.rate or 0 for stage in self.stages)
            return f"No rate kept {objective}, down to {figure(lowest)} requests/s."
        bound = "at least " * (
            self.beyond is None or bool(self.beyond.warnings) or last.interrupted
        )
        return f"The highest rate with {objective} is {bound}{figure(self.max_rate)} requests/s."
