"""Keeps slow reading off Triton's thread, behind which requests would queue without bound."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from slipway import wire
from slipway.errors import InvalidRequest, Overloaded
from slipway.wire import Request, Tensors
from slipway_backend.meter import Abandoned
from slipway_backend.tasks import Cancelled, Emit, Model

# Tokenising takes up to a second a mebibyte, even of a text that is then truncated or refused.
_QUICK_BYTES = 64 << 10
_QUEUE_BYTES, _QUEUE_REQUESTS = 32 << 20, 1024
# More than any task takes. Such a request must not fill the queue for others.
_MOST_BYTES = 2 * wire.MAX_REQUEST_BYTES


class Intake:
    """A short request is submitted at once. A long one waits its turn, as do those behind it."""

    def __init__(self, model: Model, reads_text: bool) -> None:
        self._model, self._reads_text = model, reads_text
        self._reader, self._lock = ThreadPoolExecutor(1), threading.Lock()
        self._requests = self._bytes = 0

    def submit(self, request: Request, cancelled: Cancelled, emit: Emit) -> Future[Tensors]:
        texts = (a for a in request.inputs.values() if self._reads_text and a.dtype == object)
        size = sum(sum(map(len, array)) for array in texts)
        if size > _MOST_BYTES:
            raise InvalidRequest(
                f"The texts come to {size:,} bytes; the limit is {wire.MAX_REQUEST_BYTES:,} a "
                f"request, and {wire.MAX_TEXT_BYTES:,} a text."
            )
        if size < _QUICK_BYTES and not self._requests:
            return self._model.submit(request, cancelled, emit)
        with self._lock:
            if self._bytes >= _QUEUE_BYTES or self._requests >= _QUEUE_REQUESTS:
                raise Overloaded(
                    f"{wire.QUEUE_FULL}: {self._requests:,} requests of {self._bytes >> 20:,} MiB "
                    f"wait to be tokenised; the limits are {_QUEUE_REQUESTS:,} and "
                    f"{_QUEUE_BYTES >> 20} MiB. Try again later."
                )
            self._requests, self._bytes = self._requests + 1, self._bytes + size
        answer: Future[Tensors] = Future()
        self._reader.submit(self._read, answer, size, request, cancelled, emit)
        return answer

    def close(self) -> None:
        self._reader.shutdown()

    def _read(
        self, answer: Future[Tensors], size: int, request: Request, cancelled: Cancelled, emit: Emit
    ) -> None:
        try:
            if cancelled():
                raise Abandoned
            self._model.submit(request, cancelled, emit).add_done_callback(partial(_pass, answer))
        except Exception as error:
            answer.set_exception(error)
        with self._lock:
            self._requests, self._bytes = self._requests - 1, self._bytes - size


def _pass(answer: Future[Tensors], done: Future[Tensors]) -> None:
    if error := done.exception():
        answer.set_exception(error)
    else:
        answer.set_result(done.result())
