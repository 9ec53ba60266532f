"""The asyncio client."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, Unpack

import grpc.aio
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


class AsyncClient(Connection):
    """`Client` for asyncio. It belongs to the event loop that first uses it."""

    _grpc = grpc.aio

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def embed(
        self, model: str, texts: Iterable[str], *, truncate: bool = False, prompt: str | None = None
    ) -> Floats:
        """One vector a text, shape [n, d]. `prompt` names one of the checkpoint's prompts."""
        return await self._run(calls.embed(model, texts, truncate, prompt))

    async def rerank(
        self, model: str, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> list[Ranked]:
        """Every document's index and score, best first."""
        return await self._run(calls.rerank(model, query, documents, truncate))

    async def classify(
        self, model: str, texts: Iterable[str], *, truncate: bool = False
    ) -> list[Decision]:
        """One decision a text."""
        return await self._run(calls.classify(model, texts, truncate))

    async def decide(
        self, model: str, texts: Iterable[str], tasks: Tasks, *, truncate: bool = False
    ) -> list[dict[str, Decision]]:
        """For each text, a decision by task. `tasks` gives each one's labels, or `TaskOptions`."""
        return await self._run(calls.decide(model, texts, tasks, truncate))

    async def ocr(
        self,
        model: str,
        images: Iterable[pages.File],
        *,
        first_page: int = 1,
        max_pages: int | None = None,
    ) -> list[Page]:
        """The pages of images and PDFs, each a path or a file's bytes, in order."""
        return await self._run(pages.ocr(model, images, first_page, max_pages))

    async def generate(
        self, model: str, prompt: Prompt, **sampling: Unpack[Sampling]
    ) -> Completion:
        """The continuation of a string, or the reply to a list of messages."""
        return await self._run(completions.generate(model, prompt, sampling, stream=False))

    async def logprobs(
        self, model: str, prompts: Iterable[Prompt], *, last: int = 1, stepwise: bool = False
    ) -> list[Floats]:
        """For each prompt, the next token's log-probabilities after each of its `last` tokens.

        With `stepwise` they are computed a token at a time, as in generation.
        """
        return await self._run(completions.logprobs(model, prompts, last, stepwise))

    async def trace_music(
        self, model: str, asked: Iterable[Mapping[str, Any]], kind: Trace
    ) -> list[Tensors]:
        """For checks: the response to each set of `music`'s arguments, with its `trace`."""
        return await self._run(songs.trace(model, asked, kind))

    async def infer(self, model: str, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """A `tensor` model's outputs by name. No array is converted to another type."""
        return await self._run(calls.infer(model, inputs))

    async def stream(
        self, model: str, prompt: Prompt, **sampling: Unpack[Sampling]
    ) -> AsyncGenerator[str, None]:
        """`generate`'s text, a piece at a time. Closing the iterator cancels the work."""
        call = completions.generate(model, prompt, sampling, stream=True)
        async with aclosing(self._responses(call)) as responses:
            async for response in responses:
                if piece := completions.piece(response):
                    yield piece

    async def music(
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
        return await self._run(
            songs.music(model, dict(options, lyrics=lyrics, tags=tags, codes=codes), False)
        )

    async def stream_music(
        self,
        model: str,
        *,
        lyrics: str = "",
        tags: str = "",
        codes: ArrayLike | None = None,
        **options: Unpack[Composing],
    ) -> AsyncGenerator[Song, None]:
        """`music` in pieces, as frames and windows are done. Closing the iterator cancels it."""
        call = songs.music(model, dict(options, lyrics=lyrics, tags=tags, codes=codes), True)
        async with aclosing(self._responses(call)) as responses:
            async for response in responses:
                yield songs.join([response])

    async def wait_ready(self, timeout: float = 60.0) -> None:
        """Return once the server has loaded its models, or raise `Unavailable`."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            with suppress(Unavailable), self._typed_errors():
                request = service_pb2.ServerReadyRequest()
                if (await self._stub.ServerReady(request, **self._settings(left))).ready:
                    return
            await asyncio.sleep(READY_POLL_SECONDS)
        raise self._not_ready(timeout)

    async def status(self) -> list[ModelStatus]:
        """The models that the server has loaded."""
        with self._typed_errors():
            request = service_pb2.ModelStatisticsRequest()
            listed = (await self._stub.ModelStatistics(request, **self._settings())).model_stats
        models = []
        for model in listed:
            with suppress(InvalidRequest, TurnedAway):
                models.append(protocol.model_status(model, await self._config(model.name)))
        return models

    async def activity(self, model: str) -> Activity | None:
        """Live rates, from the model's own process. None if one of Triton's backends runs it."""
        if call := protocol.activity_call(model, await self._config(model)):
            try:
                await self._exchange(call, call.requests)
            except InvalidRequest as refusal:
                return protocol.activity(refusal)
        return None

    async def signature(self, model: str) -> Signature:
        """A `tensor` model's inputs, their ranges, and its outputs."""
        if found := await self._fetch_signature(model):
            return found
        raise protocol.no_signature(model)

    async def _fetch_signature(self, model: str) -> Signature | None:
        self._signatures[model] = protocol.signature(await self._config(model))
        return self._signatures[model]

    async def _config(self, model: str) -> protocol.Message:
        request, attempts = service_pb2.ModelConfigRequest(name=model), self._attempts()
        response = await self._retry(
            attempts,
            lambda: self._stub.ModelConfig(request, **self._settings(attempts.seconds_left)),
        )
        return response.config

    async def _retry[T](self, attempts: Attempts, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                with self._typed_errors(attempts.timeout):
                    return await attempt()
            except SlipwayError as error:
                await asyncio.sleep(attempts.pause_after(error))

    async def _run[T](self, call: Call[T]) -> T:
        try:
            if self._is_in_doubt(call) and (signature := await self._fetch_signature(call.model)):
                signature.check(call.requests[0].inputs)
            responses = await self._exchange(call, call.requests)
            return call.merge(responses + await self._exchange(call, call.follow_up(responses)))
        except InvalidRequest as refusal:
            raise await self._explained(call, refusal) from None

    async def _responses(self, call: Call[Any]) -> AsyncGenerator[Tensors, None]:
        """Tried again only until the first comes, since the caller has seen that."""

        async def begin() -> tuple[Tensors, AsyncGenerator[Tensors, None]]:
            responses = _decoded(self._open_stream(call, call.requests[0], attempts))
            return await anext(responses), responses

        attempts = self._attempts(call.patience)
        try:
            first, rest = await self._retry(attempts, begin)
            async with aclosing(rest):
                yield first
                with self._typed_errors(attempts.timeout):
                    async for response in rest:
                        yield response
        except InvalidRequest as refusal:
            raise await self._explained(call, refusal) from None

    async def _explained(self, call: Call[Any], refusal: InvalidRequest) -> SlipwayError:
        with suppress(SlipwayError):
            return protocol.explain(call, refusal, await self.status())
        return refusal

    async def _exchange(self, call: Call[Any], requests: Sequence[Request]) -> list[Tensors]:
        answers = OneVersion(requests)
        while needed := answers.needed():
            answers.take(await self._pipeline(call, needed))
        return answers.tensors()

    async def _pipeline(self, call: Call[Any], requests: Sequence[Request]) -> list[Answer]:
        if len(requests) == 1:
            return [await self._answer(call, requests[0])]
        answers = []
        in_flight: deque[asyncio.Task[Answer]] = deque()
        try:
            for request in requests:
                if len(in_flight) == calls.IN_FLIGHT:
                    answers.append(await in_flight.popleft())
                in_flight.append(asyncio.create_task(self._answer(call, request)))
            while in_flight:
                answers.append(await in_flight.popleft())
        finally:
            for abandoned in in_flight:
                abandoned.cancel()
            await asyncio.gather(*in_flight, return_exceptions=True)
        return answers

    async def _answer(self, call: Call[Any], request: Request) -> Answer:
        async def attempt() -> Answer:
            if wire.CONTRACTS[call.task].streams:
                stream = self._open_stream(call, request, attempts)
                return Answer("", [response async for response in _decoded(stream)][-1])
            settings = self._settings(attempts.seconds_left)
            return protocol.answer(await self._infer(protocol.encode(call, request), **settings))

        attempts = self._attempts(call.patience)
        return await self._retry(attempts, attempt)


async def _decoded(stream: Any) -> AsyncGenerator[Tensors, None]:
    last = None
    try:
        async for message in stream:
            yield (last := protocol.decode_streamed(message))
        protocol.check_ended(last)
    finally:
        stream.cancel()
