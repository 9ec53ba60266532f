"""The asyncio client."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any, Unpack

import grpc.aio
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
        models = []
        with self._typed_errors():
            listing = service_pb2.ModelStatisticsRequest()
            for model in (
                await self._stub.ModelStatistics(listing, **self._settings())
            ).model_stats:
                request = service_pb2.ModelConfigRequest(name=model.name, version=model.version)
                response = await self._stub.ModelConfig(request, **self._settings())
                models.append(protocol.model_status(model, response.config))
        return models

    async def signature(self, model: str) -> Signature:
        """A `tensor` model's inputs, their ranges, and its outputs."""
        if found := await self._fetch_signature(model):
            return found
        raise protocol.no_signature(model)

    async def _fetch_signature(self, model: str) -> Signature | None:
        with self._typed_errors():
            request = service_pb2.ModelConfigRequest(name=model)
            response = await self._stub.ModelConfig(request, **self._settings())
        self._signatures[model] = protocol.signature(response.config)
        return self._signatures[model]

    async def _run[T](self, call: Call[T]) -> T:
        try:
            if self._is_in_doubt(call) and (signature := await self._fetch_signature(call.model)):
                signature.check(call.requests[0].inputs)
            with self._typed_errors(call.patience):
                responses = await self._exchange(call, call.requests)
                return call.merge(responses + await self._exchange(call, call.follow_up(responses)))
        except InvalidRequest as refusal:
            raise await self._explained(call, refusal) from None

    async def _responses(self, call: Call[Any]) -> AsyncGenerator[Tensors, None]:
        stream, last = self._open_stream(call, call.requests[0]), None
        try:
            with self._typed_errors(call.patience):
                async for message in stream:
                    yield (last := protocol.decode_streamed(message))
            protocol.check_ended(last)
        except InvalidRequest as refusal:
            raise await self._explained(call, refusal) from None
        finally:
            stream.cancel()

    async def _explained(self, call: Call[Any], refusal: InvalidRequest) -> SlipwayError:
        with suppress(SlipwayError):
            return protocol.explain(call, refusal, await self.status())
        return refusal

    async def _exchange[T](self, call: Call[T], requests: Sequence[Request]) -> list[Tensors]:
        responses, streams = [], wire.CONTRACTS[call.task].streams
        in_flight: deque[Any] = deque()
        try:
            for request in requests:
                if len(in_flight) == calls.IN_FLIGHT:
                    responses.append(await _answer(in_flight.popleft(), streams))
                if streams:
                    in_flight.append(self._open_stream(call, request))
                else:
                    in_flight.append(
                        self._infer(protocol.encode(call, request), **self._settings())
                    )
            while in_flight:
                responses.append(await _answer(in_flight.popleft(), streams))
        finally:
            for abandoned in in_flight:
                abandoned.cancel()
        return responses


async def _answer(pending: Any, streams: bool) -> Tensors:
    if not streams:
        return protocol.decode(await pending)
    responses = [protocol.decode_streamed(message) async for message in pending]
    return protocol.check_ended(responses[-1] if responses else None)
