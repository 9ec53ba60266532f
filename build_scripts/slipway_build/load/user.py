"""A Locust user that needs only a model's name. Importing this patches the process for gevent."""

from pathlib import Path
from typing import Any, ClassVar

import gevent
import gevent.lock
from locust.exception import RescheduleTask

from slipway import Client, SlipwayError
from slipway.locust import SlipwayUser
from slipway.soundness import Arguments
from slipway_build.load.workload import Inputs, Workload

_PAUSE_SECONDS = 1


class ModelUser(SlipwayUser):
    """Asks the server for `model`'s task, then sends and checks what `slipway load` would."""

    abstract = True
    samples: str | Path | None = None
    column: str | None = None
    items = 1
    max_tokens: int | None = None
    # Whether an answer must agree with the one that its input got before.
    compare = True

    workload: Workload | None = None
    # Made by the first user that needs each, and kept until the test stops.
    _workloads: ClassVar[dict[object, Workload]] = {}
    _making: ClassVar = gevent.lock.Semaphore()

    def next_call(self) -> tuple[str, Arguments]:
        self.workload = self.workload or self._shared_workload()
        return self.workload.next_call()

    def check(self, method: str, arguments: Arguments, answer: Any) -> None:
        if self.workload:
            self.workload.check(method, arguments, answer)
        else:
            super().check(method, arguments, answer)

    def _shared_workload(self) -> Workload:
        def make(client: Client) -> Workload:
            workload = Workload(client, self.model, inputs, self.compare)
            workload.warm_up(client)
            return workload

        samples = Path(self.samples) if self.samples else None
        inputs = Inputs(samples, self.column, self.items, self.max_tokens)
        key, events = (self.host, self.model, inputs, self.compare), self.environment.events
        with self._making:
            if key not in self._workloads:
                try:
                    self._workloads[key] = self.on_thread(make)
                except (SlipwayError, OSError) as failure:
                    # Among Locust's failures, and tried again: the server may yet be starting.
                    events.request.fire(
                        request_type="prepare",
                        name=self.model,
                        response_time=None,
                        response_length=0,
                        context=self.context(),
                        exception=failure,
                    )
                    gevent.sleep(_PAUSE_SECONDS)
                    raise RescheduleTask from None
                events.test_stop.add_listener(lambda **_: self._workloads.pop(key, None))
            return self._workloads[key]
