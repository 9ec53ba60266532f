"""Runs one load for a time, on Locust's runner."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import takewhile
from typing import Any

from locust.env import Environment
from locust.exception import StopUser

from slipway import Client, traffic
from slipway.locust import SlipwayUser, Timing
from slipway.soundness import Arguments
from slipway_build.load.outcome import Load, Outcome, Tally
from slipway_build.load.workload import Workload

# How long after the end a generator that is behind may go on sending.
_GRACE_SECONDS = 1
_POLL_SECONDS = 0.1
# The clients' own timeout ends the wait for the last answers long before this.
_DRAIN_SECONDS = 1e7


def run(
    connect: Callable[[], Client],
    workload: Workload,
    load: Load,
    seconds: float,
    on_progress: Callable[[float], None],
) -> Outcome:
    """Every request that is begun in time is waited for, so that the slowest are counted too.

    Each user's calls share a client, so gevent must not have patched the process.
    """
    tally = Tally(load, seconds, workload.items)
    offsets = takewhile(lambda offset: offset < seconds, traffic.arrivals(load.rate or 1))
    unsent, faults = 0, list[Exception]()

    class StageUser(SlipwayUser):
        model, rate = workload.model.name, load.rate

        def on_start(self) -> None:
            self.connect = cache(connect)  # type: ignore[method-assign]
            super().on_start()

        def next_call(self) -> tuple[str, Arguments]:
            if not self.rate and time.perf_counter() > start + seconds:
                raise StopUser
            return workload.next_call()

        def due_times(self) -> Iterator[float]:
            nonlocal unsent
            for offset in offsets:
                if time.perf_counter() > start + seconds + _GRACE_SECONDS:
                    unsent += 1
                else:
                    yield start + offset
            raise StopUser

        def check(self, method: str, arguments: Arguments, answer: Any) -> None:
            workload.check(method, arguments, answer)

    def record(timing: Timing, exception: Exception | None, **_: object) -> None:
        first = timing.first and timing.first - start
        tally.add(timing.due - start, timing.sent - start, first, timing.done - start, exception)

    environment = Environment(user_classes=[StageUser], stop_timeout=_DRAIN_SECONDS)
    environment.events.request.add_listener(record)
    environment.events.user_error.add_listener(lambda exception, **_: faults.append(exception))
    runner, users, cut_at = environment.create_local_runner(), load.users or 1, None
    start, cpu_at_start = time.perf_counter(), time.process_time()
    cpu, elapsed = 0.0, _POLL_SECONDS
    try:
        runner.spawn_users({StageUser.__name__: users})
        while not runner.user_greenlets.join(_POLL_SECONDS) and not faults:
            if (now := time.perf_counter() - start) <= seconds + _POLL_SECONDS:
                cpu, elapsed = time.process_time() - cpu_at_start, now
            on_progress(now)
    except KeyboardInterrupt:
        cut_at = time.perf_counter() - start
    finally:
        environment.events.request.remove_listener(record)
        environment.stop_timeout = 0
        runner.quit()
    if faults:
        raise faults[0]
    if cut_at is None:
        with connect() as client:
            for failure in workload.replay(client):
                tally.fail(failure)
    return tally.outcome(cpu / elapsed, unsent, cut_at)
