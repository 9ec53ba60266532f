"""`tensor`: named arrays through the source's own graph."""

from concurrent.futures import Future

import numpy as np

from slipway.errors import InvalidRequest, Overloaded, SlipwayError
from slipway.signature import Signature
from slipway.wire import DTYPES, MAX_TENSOR_BYTES, QUEUE_FULL, Request, Tensors
from slipway_backend import rows
from slipway_backend.manifest import Record
from slipway_backend.row_batcher import Job, RowBatcher
from slipway_backend.tasks import Cancelled, Resources

GRAPH = "model"
# On a CPU, more than a few images a run gains nothing, and their activations leave the cache.
_CPU_RUN_BYTES = 5 << 19
_QUEUE_BYTES = 256 << 20


class Settings(Record):
    signature: Signature
    # Whether zeros are valid inputs, which a warm-up can then use.
    takes_zeros: bool
    # New requests are refused while this many wait.
    queue_requests: int


class TensorTask:
    def __init__(self, resources: Resources, settings: Settings) -> None:
        self._signature = settings.signature
        self._queue_requests = settings.queue_requests
        self._runner, self._wide = resources.runners[GRAPH], resources.wide_runners.get(GRAPH)
        run_bytes = MAX_TENSOR_BYTES if resources.on_gpu else _CPU_RUN_BYTES
        self._batcher = RowBatcher(
            self._run,
            self._signature.max_rows,
            run_bytes,
            resources.core_locks,
            resources.threads,
            can_widen=self._wide is not None,
        )
        self.meter = self._batcher.meter
        self.meter.queue_fill = self._queue_fill
        if settings.takes_zeros:
            self._warm_up(resources.threads.streams)

    def submit(self, request: Request, cancelled: Cancelled) -> Future[Tensors]:
        self._signature.check(request.inputs)
        if self._queue_fill() >= 1:
            waiting, size = self._batcher.waiting_requests, self._batcher.waiting_bytes
            raise Overloaded(
                f"{QUEUE_FULL}: {waiting:,} requests of {size >> 20:,} MiB are waiting; the limits "
                f"are {self._queue_requests:,} and {_QUEUE_BYTES >> 20} MiB. Try again later."
            )
        return self._queue(request.inputs, cancelled)

    def close(self) -> None:
        self._batcher.close()

    def _queue_fill(self) -> float:
        waiting, size = self._batcher.waiting_requests, self._batcher.waiting_bytes
        return max(waiting / self._queue_requests, size / _QUEUE_BYTES)

    def _queue(self, inputs: Tensors, cancelled: Cancelled) -> Future[Tensors]:
        job = Job(inputs, rows.count(inputs) if self._signature.batched else 1, cancelled)
        self._batcher.add(job)
        return job.answer

    def _run(self, inputs: Tensors, wide: bool) -> Tensors:
        try:
            outputs = (self._wide if wide and self._wide else self._runner).run(inputs)
        except InvalidRequest:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
            raise SlipwayError(
                f"The model's graph failed on {shapes}. It may take only some values, or only some "
                "sizes in its range, such as multiples of 32. The server's log has the details."
            ) from error
        return {spec.name: np.atleast_1d(outputs[spec.name]) for spec in self._signature.outputs}

    def _warm_up(self, streams: int) -> None:
        """Engines lay out their weights on a first run, which no caller should wait for."""
        zeros: Tensors = {
            spec.name: np.zeros(self._signature.ranges[spec.name].opt, DTYPES[spec.datatype])
            for spec in self._signature.inputs
        }
        zeros = rows.cut(zeros, 0, 1) if self._signature.batched else zeros
        # No stream is running yet: see TextTask.
        for wide in {False, self._wide is not None}:
            self._run(zeros, wide)
        for answer in [self._queue(zeros, lambda: False) for _ in range(2 * streams)]:
            answer.result()


def load(resources: Resources) -> TensorTask:
    return TensorTask(resources, Settings(**resources.settings))
