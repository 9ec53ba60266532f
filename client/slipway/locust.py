"""Locust users that call a Slipway model over gRPC. Needs the [load] extra."""

import time
from collections.abc import Mapping, Sequence, Sized
from itertools import count
from typing import Any, ClassVar

import gevent.threadpool
import locust

from slipway import Client, SlipwayError
from slipway.connection import DEFAULT_ADDRESS


class SlipwayUser(locust.User):
    """Sends `calls` to `model` in turn, each as soon as the last is answered.

    A subclass sets `model`, `method` (the name of a `Client` method) and `calls` (that method's
    keyword arguments), or writes its own tasks around `call`.
    """

    abstract = True
    host = DEFAULT_ADDRESS
    model: str
    method: str
    calls: Sequence[Mapping[str, Any]]
    # Shared, so that users do not all send the same input at the same moment.
    _turns: ClassVar["count[int]"] = count()

    def connect(self) -> Client:
        # A retry would hide a refusal in the latency of a success.
        return Client(str(self.host), retries=0)

    def on_start(self) -> None:
        self.client = self.connect()
        # gRPC blocks outside gevent's sight, so on greenlets alone the users would take turns.
        self._thread = gevent.threadpool.ThreadPool(1)

    def on_stop(self) -> None:
        self.client.close()
        self._thread.kill()

    @locust.task
    def send_next(self) -> None:
        self.call(self.method, self.model, **self.calls[next(self._turns) % len(self.calls)])

    def call(self, method: str, model: str, **arguments: Any) -> Any:
        """Run a client method and report it to Locust. Returns None if it failed."""

        def timed() -> tuple[Any, SlipwayError | None, float]:
            start = time.perf_counter()
            try:
                result, failure = getattr(self.client, method)(model, **arguments), None
            except SlipwayError as error:
                result, failure = None, error
            return result, failure, time.perf_counter() - start

        result, failure, seconds = self._thread.apply(timed)
        self.environment.events.request.fire(
            request_type=method,
            name=model,
            response_time=seconds * 1000,
            response_length=len(result) if isinstance(result, Sized) else 0,
            exception=failure,
        )
        return result
