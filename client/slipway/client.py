"""The blocking client."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, Protocol, Unpack

import grpc
from numpy.typing import ArrayLike
from tritonclient.grpc import service_pb2

from slipway import calls, completions, pages, protocol, songs, wire
from slipway.calls import Arrays, Call
from slipway.composing import Composing, Trace
from slipway.connection import READY_POLL_SECONDS, Connection
from slipway.errors import InvalidRequest, SlipwayError, Unavailable
from slipway.results import Completion, Decision, ModelStatus, Page, Ranked, Song
from slipway.sampling import Prompt, Sampling
from slipway.schema import Tasks
from slipway.signature import Signature
from slipway.wire import Floats, Request, Tensors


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
        models = []
        with self._typed_errors():
            # Statistics list the models too, and unlike the repository index they are not locked.
            listing = service_pb2.ModelStatisticsRequest()
            for model in self._stub.ModelStatistics(listing, **self._settings()).model_stats:
                request = service_pb2.ModelConfigRequest(name=model.name, version=model.version)
                response = self._stub.ModelConfig(request, **self._settings())
                models.append(protocol.model_status(model, response.config))
        return models

    def signature(self, model: str) -> Signature:
        """A `tensor` model's inputs, their ranges, and its outputs."""
        if found := self._fetch_signature(model):
            return found
        raise protocol.no_signature(model)

    def _fetch_signature(self, model: str) -> Signature | None:
        with self._typed_errors():
            request = service_pb2.ModelConfigRequest(name=model)
            response = self._stub.ModelConfig(request, **self._settings())
        self._signatures[model] = protocol.signature(response.config)
        return self._signatures[model]

    def _run[T](self, call: Call[T]) -> T:
        try:
            if self._is_in_doubt(call) and (signature := self._fetch_signature(call.model)):
                signature.check(call.requests[0].inputs)
            with self._typed_errors(call.patience):
                responses = self._exchange(call, call.requests)
                return call.merge(responses + self._exchange(call, call.follow_up(responses)))
        except InvalidRequest as refusal:
            raise self._explained(call, refusal) from None

    def _responses(self, call: Call[Any]) -> Generator[Tensors, None, None]:
        stream, last = self._open_stream(call, call.requests[0]), None
        try:
            with self._typed_errors(call.patience):
                for message in stream:
                    yield (last := protocol.decode_streamed(message))
            protocol.check_ended(last)
        except InvalidRequest as refusal:
            raise self._explained(call, refusal) from None
        finally:
            stream.cancel()

    def _explained(self, call: Call[Any], refusal: InvalidRequest) -> SlipwayError:
        with suppress(SlipwayError):
            return protocol.explain(call, refusal, self.status())
        return refusal

    def _exchange[T](self, call: Call[T], requests: Sequence[Request]) -> list[Tensors]:
        if wire.CONTRACTS[call.task].streams:
            return list(pipeline(lambda one: _Whole(self._open_stream(call, one)), requests))
        infer, settings = self._infer, self._settings()
        if len(requests) == 1:
            # A gRPC future starts a thread, which a lone request should not wait for.
            return [protocol.decode(infer(protocol.encode(call, requests[0]), **settings))]
        responses = pipeline(
            lambda request: infer.future(protocol.encode(call, request), **settings), requests
        )
        return [protocol.decode(response) for response in responses]


class Pending[T](Protocol):
    def result(self) -> T: ...


class _Whole:
    """The one response to a request that is not streamed, on a model that could."""

    def __init__(self, responses: Any) -> None:
        self._responses = responses

    def result(self) -> Tensors:
        try:
            return protocol.check_ended([None, *map(protocol.decode_streamed, self._responses)][-1])
        finally:
            self._responses.cancel()


def pipeline[T](start: Callable[[Request], Pending[T]], requests: Iterable[Request]) -> Iterator[T]:
    """Each request's result in order, with a few in flight so that the server never runs dry."""
    in_flight: deque[Pending[T]] = deque()
    for request in requests:
        if len(in_flight) == calls.IN_FLIGHT:
            yield in_flight.popleft().result()
        in_flight.append(start(request))
    for pending in in_flight:
        yield pending.result()
