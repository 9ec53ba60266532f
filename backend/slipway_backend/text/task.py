"""The shape of every text-encoder task: tokenise, queue, and name the graph's rows."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Generic, TypeVar

import numpy as np

from slipway.errors import Overloaded
from slipway.wire import QUEUE_FULL, Floats, Request, Tensors
from slipway_backend.manifest import Record
from slipway_backend.tasks import Cancelled, Resources
from slipway_backend.text.batcher import SHORT_TOKENS, Batcher
from slipway_backend.text.packing import Layout
from slipway_backend.text.scheduler import Job
from slipway_backend.text.tokenizing import Item, Tokenizer, TokenizerSettings


class EncoderSettings(Record):
    tokenizer: TokenizerSettings
    layout: Layout
    output_size: int
    # New requests are refused while this many tokens wait.
    queue_tokens: int


S = TypeVar("S", bound=EncoderSettings)


class TextTask(ABC, Generic[S]):
    def __init__(self, resources: Resources, settings: S) -> None:
        self.settings = settings
        self.tokenizer = Tokenizer(resources.folder, settings.tokenizer)
        self._batcher = Batcher(resources, settings.layout, self.outputs)
        self._warm_up(resources.threads.streams)

    @abstractmethod
    def items(self, request: Request) -> list[Item]:
        """Validate and tokenise a request."""

    @abstractmethod
    def outputs(self, rows: Floats) -> Tensors:
        """The response, given the graph's output [items, output_size]."""

    def submit(self, request: Request, cancelled: Cancelled) -> Future[Tensors]:
        waiting, limit = self._batcher.waiting_tokens, self.settings.queue_tokens
        if waiting >= limit:
            raise Overloaded(
                f"{QUEUE_FULL}: {waiting:,} tokens are waiting; the limit is {limit:,}. "
                "Try again later."
            )
        return self._queue(self.items(request), cancelled)

    def close(self) -> None:
        self._batcher.close()

    def _queue(self, items: list[Item], cancelled: Cancelled) -> Future[Tensors]:
        job = Job(items, np.zeros((len(items), self.settings.output_size), np.float32), cancelled)
        self._batcher.add(job)
        return job.answer

    def _warm_up(self, streams: int) -> None:
        """Engines lay out their weights on a first run, which no caller should wait for."""
        token = self.settings.layout.pad_id ^ 1  # any token but padding
        for length in (SHORT_TOKENS // 2, SHORT_TOKENS * 2):
            length = min(length, self.settings.tokenizer.max_tokens)
            items = [Item([token] * length, [0] * length)] * (8 * streams)
            self._queue(items, lambda: False).result()
