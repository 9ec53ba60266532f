"""Runs one load for a time, on Locust's runner."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from locust.env import Environment
from locust.exception import StopUser

from slipway import Client, traffic
from slipway.locust import SlipwayUser, Timing
from slipway.soundness import Arguments
from slipway_build.interruptions import noted
from slipway_build.load.outcome import Generator, Load, Outcome, Tally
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
    generator, faults = Generator(), list[Exception]()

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
            rate = self.rate or 0
            for sent, offset in enumerate(traffic.arrivals(rate)):
                if offset >= seconds:
                    break
                if time.perf_counter() > start + seconds + _GRACE_SECONDS:
                    generator.unsent = max(1, round(rate * seconds) - sent)
                    break
                if sent - len(tally) >= self.max_in_flight:
                    generator.full_at = self.max_in_flight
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
    runner = environment.create_local_runner()
    # Raised as usual, they would end whichever greenlet was running.
    with noted() as interruptions:
        start, cpu_at_start = time.perf_counter(), time.process_time()
        runner.spawn_users({StageUser.__name__: load.users or 1})
        while not (interruptions or faults) and not runner.user_greenlets.join(_POLL_SECONDS):
            on_progress(now := time.perf_counter() - start)
            if now < seconds or not generator.cores:
                generator.cores = (time.process_time() - cpu_at_start) / now
        cut_at = time.perf_counter() - start if interruptions else None
        environment.events.request.remove_listener(record)
        environment.stop_timeout = 0
        runner.quit()
    if faults:
        raise faults[0]
    try:
        with connect() as client:
            for failure in [] if cut_at else workload.replay(client):
                tally.fail(failure)
    except KeyboardInterrupt:
        cut_at = seconds
    return tally.outcome(generator, cut_at)
