"""Locust users that call a Slipway model over gRPC. Needs the [load] extra."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar

import gevent.monkey
import gevent.pool
import gevent.threadpool
import locust
from locust.env import Environment
from locust.exception import RescheduleTaskImmediately

from slipway import Client, Overloaded, SlipwayError, soundness, traffic
from slipway.connection import DEFAULT_ADDRESS
from slipway.soundness import Arguments, WrongAnswer

__all__ = ["SlipwayUser", "Timing", "WrongAnswer"]

# gevent's timers are good to a millisecond or so, and a thread sleeps the rest more exactly.
_LEAD_SECONDS = 0.002
_sleep = gevent.monkey.get_original("time", "sleep")


@dataclass
class Timing:
    """Of one call, by `time.perf_counter`. Request listeners get it as `timing`."""

    due: float
    sent: float
    # When a stream's first piece came.
    first: float | None = None
    done: float = 0.0


class SlipwayUser(locust.User):
    """Sends `calls` to `model` in turn: each as soon as the last is answered, or at a `rate`.

    A subclass sets `model`, `method` (the name of a `Client` method) and `calls` (that method's
    keyword arguments), or writes `next_call`, or writes its own tasks around `call`.
    """

    abstract = True
    host = DEFAULT_ADDRESS
    model: str
    method: str
    calls: Sequence[Mapping[str, Any]]
    # Calls a second from each user, whether or not earlier ones have been answered.
    rate: float | None = None
    # Of each user. A call that is due beyond these waits, and the wait counts in its latency.
    max_in_flight = 1000
    # Whether each prompt of `calls` gets a random beginning, so that none is in the prefix cache.
    vary_prompts = True
    # Shared, so that users do not all send the same input at the same moment.
    _turns: ClassVar["count[int]"] = count()

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        # gRPC blocks outside gevent's sight, so on greenlets alone the users would take turns.
        self._threads = gevent.threadpool.ThreadPool(self.max_in_flight)
        self._in_flight = gevent.pool.Pool(self.max_in_flight)
        self._due = self.due_times()

    def connect(self) -> Client:
        # A retry would hide a refusal in the latency of a success.
        return Client(str(self.host), retries=0)

    def on_start(self) -> None:
        if self.rate and not 0 < self.rate <= traffic.MAX_RATE:
            raise ValueError(f"rate is {self.rate}; it must be from 0 to {traffic.MAX_RATE:,}.")
        self.client = self.connect()
        # Under gevent a client's own threads are greenlets, so calls at once cannot share one.
        self._clients, self._idle = {self.client}, [self.client]

    def on_stop(self) -> None:
        try:
            self._in_flight.join(self.environment.stop_timeout or 0)
        finally:
            self._in_flight.kill()
            for client in [*self._clients]:
                client.close()  # which cancels its calls, and so frees their threads
            self._threads.kill()

    def next_call(self) -> tuple[str, Arguments]:
        """A method's name and its keyword arguments."""
        if len(self.tasks) > 1 and not hasattr(self, "calls"):
            # A subclass with tasks of its own inherits `send_next` too, and has nothing for it.
            raise RescheduleTaskImmediately
        arguments = self.calls[next(self._turns) % len(self.calls)]
        if self.vary_prompts and self.method in ("generate", "stream"):
            arguments = {**arguments, "prompt": traffic.uncached(arguments["prompt"])}
        return self.method, arguments

    def due_times(self) -> Iterator[float]:
        """When calls are due if there is a `rate`, by `time.perf_counter`."""
        start = time.perf_counter()
        for offset in traffic.arrivals(self.rate or 0):
            yield start + offset

    def check(self, method: str, arguments: Arguments, answer: Any) -> None:
        """Raise `WrongAnswer` to fail a call. It runs on the call's thread, and is not timed."""
        soundness.check(method, arguments, answer)

    @locust.task
    def send_next(self) -> None:
        method, arguments = self.next_call()
        if not self.rate:
            self._call(method, self.model, arguments)
            return
        due = next(self._due)
        if (wait := due - _LEAD_SECONDS - time.perf_counter()) > 0:
            gevent.sleep(wait)
        self._in_flight.spawn(self._call_aside, method, arguments, due)
        gevent.sleep()
        # Past `wait_time`, which would make every call late.
        raise RescheduleTaskImmediately

    def call(self, method: str, model: str, **arguments: Any) -> Any:
        """Run a client method, check its answer and report it to Locust. None if it failed.

        A stream is read to its end, and its pieces are returned as a list.
        """
        return self._call(method, model, arguments)

    def on_thread[T](self, work: Callable[[Client], T]) -> T:
        """Use a client without holding up the other users, and without a report to Locust."""

        def run() -> tuple[Any, Exception | None]:
            try:
                client = self._idle.pop()
            except IndexError:
                self._clients.add(client := self.connect())
            try:
                return work(client), None
            except Exception as error:  # the pool would print it
                return None, error
            finally:
                self._idle.append(client)

        result: T
        result, error = self._threads.apply(run)
        if error:
            raise error
        return result

    def _call_aside(self, method: str, arguments: Arguments, due: float) -> None:
        try:
            self._call(method, self.model, arguments, due)
        except Exception as error:  # as Locust does for a task
            report = self.environment.events.user_error
            report.fire(user_instance=self, exception=error, tb=error.__traceback__)

    def _call(self, method: str, model: str, arguments: Arguments, due: float | None = None) -> Any:
        def timed(client: Client) -> tuple[Any, SlipwayError | None, Timing]:
            if due and (early := due - time.perf_counter()) > 0:
                _sleep(early)
            now = time.perf_counter()
            timing = Timing(due or now, now)
            try:
                answer = _answer(getattr(client, method), model, arguments, timing)
                self.check(method, arguments, answer)
            except SlipwayError as failure:
                return None, failure, timing
            return answer, None, timing

        answer, failure, timing = self.on_thread(timed)
        self._report(method, model, answer, failure, timing)
        return answer

    def _report(
        self, method: str, model: str, answer: Any, failure: SlipwayError | None, timing: Timing
    ) -> None:
        name = model
        milliseconds: float | None = (timing.done - timing.due) * 1000
        if isinstance(failure, Overloaded):
            # Refusals are quick, and would flatter the percentiles. Their words hold figures, and
            # Locust would list each apart.
            name, milliseconds = f"{model} (overloaded)", None
            failure = Overloaded("The model's queue was full.")
        if timing.first and not failure:
            # As an event it would count as a second request in Locust's totals.
            row = self.environment.stats.get(f"{model} (first token)", method)
            row.log(round((timing.first - timing.due) * 1000), 0)
        self.environment.events.request.fire(
            request_type=method,
            name=name,
            response_time=milliseconds,
            response_length=len(answer) if isinstance(answer, Sized) else 0,
            response=answer,
            context=self.context(),
            exception=failure,
            timing=timing,
        )


def _answer(method: Callable[..., Any], model: str, arguments: Arguments, timing: Timing) -> Any:
    try:
        answer = method(model, **arguments)
        if not isinstance(answer, Iterator):
            return answer
        pieces = []
        for piece in answer:
            timing.first = timing.first or time.perf_counter()
            pieces.append(piece)
        return pieces
    finally:
        timing.done = time.perf_counter()
