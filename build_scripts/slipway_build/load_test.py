"""A closed-loop load test on Locust. Importing this patches the process for gevent."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import gevent
import numpy as np
from locust.env import Environment

from slipway import Client
from slipway.locust import SlipwayUser
from slipway_build.tasks import Arguments

_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Outcome:
    users: int
    seconds: float
    answered: int
    # By the name of the error.
    failed: dict[str, int]
    requests_per_second: float
    items_per_second: float
    # Of answered requests, by percentile.
    latency_ms: dict[str, float]
    # Time spent in requests over time passed. Near `users` if the users really were concurrent.
    mean_in_flight: float


def run(
    connect: Callable[[], Client],
    model: str,
    method: str,
    calls: Sequence[Arguments],
    items_a_call: int,
    users: int,
    seconds: float,
    on_progress: Callable[[float], None],
) -> Outcome:
    fields = {"model": model, "method": method, "calls": calls, "connect": staticmethod(connect)}
    environment = Environment(user_classes=[type("ModelUser", (SlipwayUser,), fields)])
    # Locust's own statistics round to whole milliseconds, which is most of a short request.
    latencies: list[float] = []
    failed: Counter[str] = Counter()
    busy_ms = 0.0

    def record(response_time: float, exception: Exception | None, **_: object) -> None:
        nonlocal busy_ms
        busy_ms += response_time
        if exception:
            failed[type(exception).__name__] += 1
        else:
            latencies.append(response_time)

    environment.events.request.add_listener(record)
    runner = environment.create_local_runner()
    started = time.perf_counter()
    try:
        runner.start(users, spawn_rate=users)
        while (elapsed := time.perf_counter() - started) < seconds:
            on_progress(elapsed)
            gevent.sleep(min(0.25, seconds - elapsed))
        environment.events.request.remove_listener(record)
    finally:
        # Users finish the request that they are in.
        environment.stop_timeout = 60
        runner.quit()
    return Outcome(
        users=users,
        seconds=elapsed,
        answered=len(latencies),
        failed=dict(failed),
        requests_per_second=len(latencies) / elapsed,
        items_per_second=len(latencies) * items_a_call / elapsed,
        latency_ms={f"p{p}": float(np.percentile(latencies, p)) for p in _PERCENTILES if latencies},
        mean_in_flight=busy_ms / 1000 / elapsed,
    )
