"""The blocking client."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, Unpack

import grpc
from numpy.typing import ArrayLike
from tritonclient.grpc import service_pb2

from slipway import calls, completions, pages, protocol, songs, wire
from slipway.calls import Arrays, Call
from slipway.composing import Composing, Trace
from slipway.connection import READY_POLL_SECONDS, Connection
from slipway.errors import InvalidRequest, SlipwayError, TurnedAway, Unavailable
from slipway.resending import Answer, Attempts, OneVersion
from slipway.results import Completion, Decision, ModelStatus, Page, Ranked, Song
from slipway.sampling import Prompt, Sampling
from slipway.schema import Tasks
from slipway.signature import Signature
from slipway.wire import Activity, Floats, Request, Tensors


class Caller(ABC):
    """The task methods, over any way of running a call."""

    def embed(
        self, model: str, texts: Iterable[str], *, truncate: bool = False, prompt: str | None = None
    ) -> Floats:
        """One vector a text, shape [n, d]. `prompt` names one of the checkpoint's prompts."""
        return self._run(calls.embed(model, texts, truncate, prompt))

    def rerank(
        self, model: str, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> list[Ranked]:
        """Every document's index and score, best first."""
        return self._run(calls.rerank(model, query, documents, truncate))

    def classify(
        self, model: str, texts: Iterable[str], *, truncate: bool = False
    ) -> list[Decision]:
        """One decision a text."""
        return self._run(calls.classify(model, texts, truncate))

    def decide(
        self, model: str, texts: Iterable[str], tasks: Tasks, *, truncate: bool = False
    ) -> list[dict[str, Decision]]:
        """For each text, a decision by task. `tasks` gives each one's labels, or `TaskOptions`."""
        return self._run(calls.decide(model, texts, tasks, truncate))

    def ocr(
        self,
        model: str,
        images: Iterable[pages.File],
        *,
        first_page: int = 1,
        max_pages: int | None = None,
    ) -> list[Page]:
        """The pages of images and PDFs, each a path or a file's bytes, in order."""
        return self._run(pages.ocr(model, images, first_page, max_pages))

    def generate(self, model: str, prompt: Prompt, **sampling: Unpack[Sampling]) -> Completion:
        """The continuation of a string, or the reply to a list of messages."""
        return self._run(completions.generate(model, prompt, sampling, stream=False))

    def logprobs(
        self, model: str, prompts: Iterable[Prompt], *, last: int = 1, stepwise: bool = False
    ) -> list[Floats]:
        """For each prompt, the next token's log-probabilities after each of its `last` tokens.

        With `stepwise` they are computed a token at a time, as in generation.
        """
        return self._run(completions.logprobs(model, prompts, last, stepwise))

    def music(
        self,
        model: str,
        *,
        lyrics: str = "",
        tags: str = "",
        codes: ArrayLike | None = None,
        **options: Unpack[Composing],
    ) -> Song:
        """A song for `lyrics` and comma-separated `tags`; or the sound of an earlier one's `codes`.

        The client's timeout counts for each second of it, and for 30 more.
        """
        return self._run(
            songs.music(model, dict(options, lyrics=lyrics, tags=tags, codes=codes), False)
        )

    def trace_music(
        self, model: str, asked: Iterable[Mapping[str, Any]], kind: Trace
    ) -> list[Tensors]:
        """For checks: the response to each set of `music`'s arguments, with its `trace`."""
        return self._run(songs.trace(model, asked, kind))

    def infer(self, model: str, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """A `tensor` model's outputs by name. No array is converted to another type."""
        return self._run(calls.infer(model, inputs))

    @abstractmethod
    def _run[T](self, call: Call[T]) -> T: ...


class Client(Connection, Caller):
    """Calls a Triton server over gRPC. Threads may share one."""

    _grpc = grpc

    def _prepare(self) -> None:
        self._stub  # noqa: B018  # now, or threads could each make a channel of their own

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def stream(
        self, model: str, prompt: Prompt, **sampling: Unpack[Sampling]
    ) -> Generator[str, None, None]:
        """`generate`'s text, a piece at a time. Closing the iterator cancels the work."""
        call = completions.generate(model, prompt, sampling, stream=True)
        with closing(self._responses(call)) as responses:
            for response in responses:
                if piece := completions.piece(response):
                    yield piece

    def stream_music(
        self,
        model: str,
        *,
        lyrics: str = "",
        tags: str = "",
        codes: ArrayLike | None = None,
        **options: Unpack[Composing],
    ) -> Generator[Song, None, None]:
        """`music` in pieces, as frames and windows are done. Closing the iterator cancels it."""
        call = songs.music(model, dict(options, lyrics=lyrics, tags=tags, codes=codes), True)
        with closing(self._responses(call)) as responses:
            for response in responses:
                yield songs.join([response])

    def wait_ready(self, timeout: float = 60.0) -> None:
        """Return once the server has loaded its models, or raise `Unavailable`."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            with suppress(Unavailable), self._typed_errors():
                request = service_pb2.ServerReadyRequest()
                if self._stub.ServerReady(request, **self._settings(left)).ready:
                    return
            time.sleep(READY_POLL_SECONDS)
        raise self._not_ready(timeout)

    def status(self) -> list[ModelStatus]:
        """The models that the server has loaded."""
        # Statistics list the models too, and unlike the repository index they are not locked.
        with self._typed_errors():
            request = service_pb2.ModelStatisticsRequest()
            listed = self._stub.ModelStatistics(request, **self._settings()).model_stats
        models = []
        for model in listed:
            with suppress(InvalidRequest, TurnedAway):  # unloaded since, or not on this replica
                models.append(protocol.model_status(model, self._config(model.name)))
        return models

    def activity(self, model: str) -> Activity | None:
        """Live rates, from the model's own process. None if one of Triton's backends runs it."""
        if call := protocol.activity_call(model, self._config(model)):
            try:
                self._exchange(call, call.requests)
            except InvalidRequest as refusal:
                return protocol.activity(refusal)
        return None

    def signature(self, model: str) -> Signature:
        """A `tensor` model's inputs, their ranges, and its outputs."""
        if found := self._fetch_signature(model):
            return found
        raise protocol.no_signature(model)

    def _fetch_signature(self, model: str) -> Signature | None:
        self._signatures[model] = protocol.signature(self._config(model))
        return self._signatures[model]

    def _config(self, model: str) -> protocol.Message:
        request, attempts = service_pb2.ModelConfigRequest(name=model), self._attempts()
        return self._retry(
            attempts,
            lambda: self._stub.ModelConfig(request, **self._settings(attempts.seconds_left)).config,
        )

    def _retry[T](self, attempts: Attempts, attempt: Callable[[], T]) -> T:
        while True:
            try:
                with self._typed_errors(attempts.timeout):
                    return attempt()
            except SlipwayError as error:
                time.sleep(attempts.pause_after(error))

    def _run[T](self, call: Call[T]) -> T:
        try:
            if self._is_in_doubt(call) and (signature := self._fetch_signature(call.model)):
                signature.check(call.requests[0].inputs)
            responses = self._exchange(call, call.requests)
            return call.merge(responses + self._exchange(call, call.follow_up(responses)))
        except InvalidRequest as refusal:
            raise self._explained(call, refusal) from None

    def _responses(self, call: Call[Any]) -> Generator[Tensors, None, None]:
        """Tried again only until the first comes, since the caller has seen that."""

        def begin() -> tuple[Tensors, Iterator[Tensors]]:
            stream = self._open_stream(call, call.requests[0], attempts)
            opened.callback(stream.cancel)
            return next(responses := _decoded(stream)), responses

        attempts = self._attempts(call.patience)
        try:
            with ExitStack() as opened, self._typed_errors(attempts.timeout):
                first, rest = self._retry(attempts, begin)
                yield first
                yield from rest
        except InvalidRequest as refusal:
            raise self._explained(call, refusal) from None

    def _explained(self, call: Call[Any], refusal: InvalidRequest) -> SlipwayError:
        with suppress(SlipwayError):
            return protocol.explain(call, refusal, self.status())
        return refusal

    def _exchange(self, call: Call[Any], requests: Sequence[Request]) -> list[Tensors]:
        answers = OneVersion(requests)
        while needed := answers.needed():
            latest: deque[Any] = deque(maxlen=2 * calls.IN_FLIGHT)
            try:
                start = partial(self._start, call, len(needed) == 1, latest.append)
                answers.take(list(pipeline(start, needed)))
            finally:
                for rpc in latest:  # any that is still in flight is for a call that failed
                    rpc.cancel()
        return answers.tensors()

    def _start(
        self, call: Call[Any], is_alone: bool, on_sent: Callable[[Any], None], request: Request
    ) -> Callable[[], Answer]:
        """Send a request. What this returns waits for its answer, and retries if need be."""

        def send() -> Callable[[], Answer]:
            if wire.CONTRACTS[call.task].streams:
                on_sent(stream := self._open_stream(call, request, attempts))
                return lambda: Answer("", [*_decoded(stream)][-1])
            message, settings = (
                protocol.encode(call, request),
                self._settings(attempts.seconds_left),
            )
            if is_alone:  # a gRPC future starts a thread, which it should not wait for
                return lambda: protocol.answer(self._infer(message, **settings))
            on_sent(future := self._infer.future(message, **settings))
            return lambda: protocol.answer(future.result())

        attempts = self._attempts(call.patience)
        sent = [send()]
        return lambda: self._retry(attempts, lambda: (sent.pop() if sent else send())())


def _decoded(stream: Any) -> Iterator[Tensors]:
    last = None
    for message in stream:
        yield (last := protocol.decode_streamed(message))
    protocol.check_ended(last)


def pipeline[T](
    start: Callable[[Request], Callable[[], T]], requests: Iterable[Request]
) -> Iterator[T]:
    """Each request's result in order, with a few in flight so that the server never runs dry."""
    in_flight: deque[Callable[[], T]] = deque()
    for request in requests:
        if len(in_flight) == calls.IN_FLIGHT:
            yield in_flight.popleft()()
        in_flight.append(start(request))
    for result in in_flight:
        yield result()
