"""The figures of one run of a load test, and what they say about the generator of the load."""

from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipway import Overloaded

Percentiles = dict[str, float]

_PERCENTILES = (50, 90, 99)
_MOST_SLICES = 60
# In cores. Python's own work runs on one at a time.
_BUSY_GENERATOR = 0.85
# Lateness matters past so many milliseconds, and past this share of the latency.
_LATE_MS, _LATE_SHARE = 5, 0.25
# Of closed-loop users, the share that should be waiting for the server.
_WAITING_SHARE = 0.75
# A queue is growing if latency rises by this factor, and by this share of the time that passes.
_GROWTH_FACTOR, _GROWTH_SLOPE = 1.5, 0.02
_FEWEST_FOR_A_TREND = 10


class Load(NamedTuple):
    """Users who each wait for their answer, or else requests a second."""

    users: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        if self.rate is None:
            return f"{self.users:,} user{'s' * (self.users != 1)}"
        return f"{figure(self.rate)} requests/s"


@dataclass
class Generator:
    """How the process that sent the load fared."""

    cores: float = 0.0
    unsent: int = 0
    # Its limit on open requests, if it came to that.
    full_at: int | None = None


@dataclass(frozen=True)
class Slice:
    """The answered requests that ended in one part of a run."""

    # Its middle, from the start of the run.
    second: float
    requests_per_second: float
    latency_ms: Percentiles


@dataclass(frozen=True)
class Outcome:
    # One of these two is None.
    users: int | None
    rate: float | None
    # Until the last answer, and the part of that in which requests were due.
    seconds: float
    sending_seconds: float
    answered: int
    # By the name of the error, with the first message of each.
    failed: dict[str, int]
    errors: dict[str, str]
    # Of the failed, those that were refused for a full queue.
    overloaded: int
    # Due, but the generator was too far behind to send them.
    unsent: int
    requests_per_second: float
    items_per_second: float
    # Of answered requests, from when each was due.
    latency_ms: Percentiles
    first_token_ms: Percentiles
    # From when a request was due to when it was sent.
    late_ms: Percentiles
    # Time spent in requests over time passed. Near `users` if the users really were concurrent.
    mean_in_flight: float
    queue_grew: bool
    generator_cores: float
    # Signs that the figures are the generator's, not the server's.
    warnings: list[str]
    interrupted: bool
    timeline: list[Slice]

    @property
    def load(self) -> Load:
        return Load(self.users, self.rate)

    @property
    def other_failures(self) -> dict[str, int]:
        return {kind: n for kind, n in self.failed.items() if kind != Overloaded.__name__}


def figure(value: float) -> str:
    return f"{value:,.1f}" if value >= 1 else f"{value:.2g}"


class Tally:
    """Locust's own statistics round to whole milliseconds, which is most of a short request."""

    def __init__(self, load: Load, seconds: float, items: int) -> None:
        self._load, self._seconds, self._items = load, seconds, items
        # Of answered requests.
        self._due, self._latencies, self._first_tokens = array("f"), array("f"), array("f")
        self._lateness = array("f")
        self._busy = self._last_done = 0.0
        self._failed, self._errors = Counter[str](), dict[str, str]()

    def add(
        self, due: float, sent: float, first: float | None, done: float, error: Exception | None
    ) -> None:
        """In seconds from the start of the run."""
        self._lateness.append(sent - due)
        self._busy += max(0, min(done, self._seconds) - sent)
        self._last_done = max(self._last_done, done)
        if error:
            self.fail(error)
            return
        self._due.append(due)
        self._latencies.append(done - due)
        if first is not None:
            self._first_tokens.append(first - due)

    def fail(self, error: Exception) -> None:
        self._failed[type(error).__name__] += 1
        self._errors.setdefault(type(error).__name__, str(error))

    def __len__(self) -> int:
        return len(self._lateness)

    def outcome(self, generator: Generator, cut_at: float | None = None) -> Outcome:
        """`cut_at` is when the run was interrupted."""
        users, rate = self._load
        window = min(self._seconds, cut_at or self._seconds)
        seconds, in_flight = max(window, self._last_done), self._busy / window
        due, latencies = np.array(self._due), np.array(self._latencies)
        latency, late = percentiles(latencies), percentiles(self._lateness) if rate else {}
        waiting = in_flight / users if users and not cut_at else None
        return Outcome(
            users=users,
            rate=rate,
            seconds=seconds,
            sending_seconds=window,
            answered=len(latencies),
            failed=dict(self._failed),
            errors=self._errors,
            overloaded=self._failed[Overloaded.__name__],
            unsent=generator.unsent,
            requests_per_second=len(latencies) / seconds,
            items_per_second=len(latencies) * self._items / seconds,
            latency_ms=latency,
            first_token_ms=percentiles(self._first_tokens),
            late_ms=late,
            mean_in_flight=in_flight,
            queue_grew=bool(rate) and _is_growing(due, latencies, window),
            generator_cores=generator.cores,
            warnings=_generator_warnings(generator, waiting, late, latency),
            interrupted=cut_at is not None,
            timeline=_timeline(due + latencies, latencies, seconds),
        )


def percentiles(seconds: "array[float] | NDArray[Any]") -> Percentiles:
    if not len(seconds):
        return {}
    # Each is a time that was seen. Interpolation would understate the tail of a few.
    found = np.percentile(seconds, _PERCENTILES, method="inverted_cdf")
    return {f"p{p}": 1000 * float(value) for p, value in zip(_PERCENTILES, found, strict=True)}


def _timeline(ends: NDArray[Any], latencies: NDArray[Any], seconds: float) -> list[Slice]:
    count = min(_MOST_SLICES, max(1, round(seconds)))
    width = seconds / count
    places = np.minimum(ends // width, count - 1)
    parts = (latencies[places == place] for place in range(count))
    return [
        Slice((place + 0.5) * width, len(part) / width, percentiles(part))
        for place, part in enumerate(parts)
    ]


def _is_growing(due: NDArray[Any], latencies: NDArray[Any], seconds: float) -> bool:
    """Whether the last third of a run waited clearly longer than the first."""
    early, late = latencies[due < seconds / 3], latencies[due > seconds * 2 / 3]
    if min(len(early), len(late)) < _FEWEST_FOR_A_TREND:
        return False
    before, after = float(np.median(early)), float(np.median(late))
    return after > _GROWTH_FACTOR * before and after - before > _GROWTH_SLOPE * seconds * 2 / 3


def _generator_warnings(
    generator: Generator, waiting_share: float | None, late: Percentiles, latency: Percentiles
) -> list[str]:
    """`waiting_share` is that of the closed-loop users' time which they spent in requests."""
    signs = []
    if generator.cores >= _BUSY_GENERATOR:
        signs.append(f"it used {generator.cores:.0%} of a core")
    elif generator.full_at:
        return [
            f"The load generator held its limit of {generator.full_at:,} requests open, so later "
            "ones waited there and the server never saw the whole rate."
        ]
    if waiting_share is not None and waiting_share < _WAITING_SHARE:
        signs.append(f"its users spent only {waiting_share:.0%} of their time in requests")
    if late.get("p99", 0) > max(_LATE_MS, _LATE_SHARE * latency.get("p99", 0)):
        signs.append(f"it sent one request in 100 at least {late['p99']:,.0f} ms late")
    if generator.unsent:
        signs.append(f"it never sent {generator.unsent:,} requests that were due")
    if not signs:
        return []
    return [
        f"The load generator was a bottleneck: {', and '.join(signs)}. The server may be faster "
        "than this shows. Send the load from another machine, or from several Locust workers."
    ]
