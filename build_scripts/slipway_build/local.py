"""The client's task methods on a model in this process, with no server."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from slipway.calls import Call
from slipway.client import Caller, pipeline
from slipway_backend.manifest import Deployment
from slipway_backend.tasks import Model

T = TypeVar("T")


class LocalCaller(Caller):
    def __init__(self, model: Model) -> None:
        self._model = model

    def _run(self, call: Call[T]) -> T:
        return call.merge(list(pipeline(self._model.submit, call.requests)))


@contextmanager
def load(folder: Path, deployment: Deployment) -> Iterator[LocalCaller]:
    with (
        tempfile.TemporaryDirectory(prefix="slipway-cores-") as locks,
        closing(Model(folder, deployment, Path(locks))) as model,
    ):
        yield LocalCaller(model)
