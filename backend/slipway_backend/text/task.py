"""The shape of every text-encoder task: tokenise, queue, and name the graph's rows."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from slipway.errors import Overloaded
from slipway.wire import QUEUE_FULL, Floats, Request, Tensors
from slipway_backend.manifest import Record
from slipway_backend.tasks import Cancelled, Resources
from slipway_backend.text.batcher import Batcher
from slipway_backend.text.packing import Layout
from slipway_backend.text.routing import needs_exact_graph
from slipway_backend.text.scheduler import EXACT_GRAPH, MAIN_GRAPH, Job
from slipway_backend.text.tokenizing import TOKENIZER_FILE, Item, Tokenizer, TokenizerSettings

_WARM_UP_TOKENS = 32


class EncoderSettings(Record):
    tokenizer: TokenizerSettings
    layout: Layout
    output_size: int
    # New requests are refused while this many tokens wait.
    queue_tokens: int


class Reading(NamedTuple):
    """A request, checked and tokenised."""

    items: list[Item]
    # Makes the response of the graph's answers, [items, size].
    respond: Callable[[Floats], Tensors]
    # If it is not the settings' `output_size`.
    size: int | None = None


class TextTask[S: EncoderSettings](ABC):
    # Whether the graph answers for marked tokens, not for whole texts.
    has_markers = False

    def __init__(self, resources: Resources, settings: S) -> None:
        self.settings = settings
        if resources.on_gpu:  # the cores are idle, and one alone could not keep the card fed
            os.environ["TOKENIZERS_PARALLELISM"] = "true"
        self.tokenizer = Tokenizer(
            (resources.folder / TOKENIZER_FILE).read_bytes(), settings.tokenizer
        )
        self._has_exact_graph = EXACT_GRAPH in resources.runners
        self._batcher = Batcher(resources, settings.layout)
        self.meter = self._batcher.meter
        self.meter.queue_fill = lambda: self._batcher.waiting_tokens / settings.queue_tokens
        if resources.needs_warm_up:
            self._warm_up(resources.runners, resources.threads.streams)

    @abstractmethod
    def read(self, request: Request) -> Reading: ...

    def submit(self, request: Request, cancelled: Cancelled) -> Future[Tensors]:
        waiting, limit = self._batcher.waiting_tokens, self.settings.queue_tokens
        if waiting >= limit:
            raise Overloaded(
                f"{QUEUE_FULL}: {waiting:,} tokens are waiting; the limit is {limit:,}. "
                "Try again later."
            )
        reading = self.read(request)
        return self._queue(reading, list(map(self._graph_for, reading.items)), cancelled)

    def close(self) -> None:
        self._batcher.close()

    def _queue(self, reading: Reading, graphs: list[str], cancelled: Cancelled) -> Future[Tensors]:
        items, respond, size = reading
        rows = np.zeros((len(items), size or self.settings.output_size), np.float32)
        job = Job(items, graphs, rows, respond, cancelled)
        self._batcher.add(job)
        return job.answer

    def _graph_for(self, item: Item) -> str:
        return EXACT_GRAPH if self._has_exact_graph and needs_exact_graph(item) else MAIN_GRAPH

    def _warm_up(self, graphs: Collection[str], streams: int) -> None:
        """Engines lay out their weights on a first run, which no caller should wait for."""
        length = min(_WARM_UP_TOKENS, self.settings.tokenizer.max_tokens)
        item = Item([0] * length, [0] * length, markers=(0,) * self.has_markers)
        # One run alone comes first: two threads that both make a pybind11 module's first use of
        # numpy can deadlock, as OpenVINO's do.
        for count in (1, 4 * streams):
            for graph in graphs:
                reading = Reading([item] * count, lambda rows: {})
                self._queue(reading, [graph] * count, lambda: False).result()
