"""The shape of every text-encoder task: tokenise, queue, and name the graph's rows."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from concurrent.futures import Future
from typing import Generic, TypeVar

import numpy as np

from slipway.errors import Overloaded
from slipway.wire import QUEUE_FULL, Floats, Request, Tensors
from slipway_backend.manifest import Record
from slipway_backend.tasks import Cancelled, Resources
from slipway_backend.text.batcher import Batcher
from slipway_backend.text.packing import Layout
from slipway_backend.text.routing import needs_exact_graph
from slipway_backend.text.scheduler import EXACT_GRAPH, MAIN_GRAPH, Job
from slipway_backend.text.tokenizing import Item, Tokenizer, TokenizerSettings

_WARM_UP_TOKENS = 32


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
        self._has_exact_graph = EXACT_GRAPH in resources.runners
        self._batcher = Batcher(resources, settings.layout, self.outputs)
        if resources.needs_warm_up:
            self._warm_up(resources.runners, resources.threads.streams)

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
        items = self.items(request)
        return self._queue(items, [self._graph_for(item) for item in items], cancelled)

    def close(self) -> None:
        self._batcher.close()

    def _queue(self, items: list[Item], graphs: list[str], cancelled: Cancelled) -> Future[Tensors]:
        rows = np.zeros((len(items), self.settings.output_size), np.float32)
        job = Job(items, graphs, rows, cancelled)
        self._batcher.add(job)
        return job.answer

    def _graph_for(self, item: Item) -> str:
        return EXACT_GRAPH if self._has_exact_graph and needs_exact_graph(item) else MAIN_GRAPH

    def _warm_up(self, graphs: Collection[str], streams: int) -> None:
        """Engines lay out their weights on a first run, which no caller should wait for."""
        length = min(_WARM_UP_TOKENS, self.settings.tokenizer.max_tokens)
        item = Item([0] * length, [0] * length)
        # One run alone comes first: two threads that both make a pybind11 module's first use of
        # numpy can deadlock, as OpenVINO's do.
        for count in (1, 4 * streams):
            for graph in graphs:
                self._queue([item] * count, [graph] * count, lambda: False).result()
