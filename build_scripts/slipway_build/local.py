"""The client's task methods on a model in this process, with no server."""

import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from slipway.calls import Call
from slipway.client import Caller, pipeline
from slipway.wire import Request, Tensors
from slipway_backend.engines import Runner
from slipway_backend.manifest import Deployment
from slipway_backend.tasks import Model


class LocalCaller(Caller):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._lock = threading.Lock()

    def _run[T](self, call: Call[T]) -> T:
        responses = list(pipeline(self._submit, call.requests))
        return call.merge([*responses, *pipeline(self._submit, call.follow_up(responses))])

    def _submit(self, request: Request) -> Callable[[], Tensors]:
        with self._lock:  # as Triton does, hand over one request at a time
            return self._model.submit(request).result


@contextmanager
def load(
    folder: Path, deployment: Deployment, runners: Mapping[str, Runner] | None = None
) -> Iterator[LocalCaller]:
    """`runners` take the place of its graphs."""
    with (
        tempfile.TemporaryDirectory(prefix="slipway-cores-") as locks,
        closing(Model(folder, deployment, Path(locks), runners)) as model,
    ):
        yield LocalCaller(model)
