"""Decides which waiting texts run next. It has no threads and touches no tensors."""

import time
from bisect import insort
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from slipway.wire import Floats, Tensors
from slipway_backend.text.packing import Layout, choose_rows
from slipway_backend.text.tokenizing import Item

MAIN_GRAPH = "encoder"
# With int8, some texts run on the unquantised graph (see routing).
EXACT_GRAPH = "exact_encoder"
# The exact graph has little work, and smaller tiles save the memory of its buffers and kernels.
_SHARE_OF_TILE = {MAIN_GRAPH: 1, EXACT_GRAPH: 3 / 8}
# Below this, a run's fixed cost outweighs sharing the work with an idle stream.
_MIN_SHARE_TOKENS = 32
# Gaps are filled from the most urgent requests that together hold this many tiles.
_WINDOW_TILES = 6


@dataclass(eq=False)
class Job:
    """One request's texts, on their way through the model."""

    items: list[Item]
    # The graph that each item runs on.
    graphs: list[str]
    # One row an item, filled in as tiles finish.
    rows: Floats
    respond: Callable[[Floats], Tensors]
    cancelled: Callable[[], bool]
    answer: Future[Tensors] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.monotonic)
    has_started: bool = False
    checked_at: float = field(default_factory=time.monotonic)
    # Indices of the items that no tile has taken, shortest first.
    waiting: list[int] = field(default_factory=list)
    waiting_tokens: int = 0
    unfinished: int = 0
    due: int = 0

    def length(self, index: int) -> int:
        return len(self.items[index].token_ids)


class Place(NamedTuple):
    job: Job
    item: int


@dataclass(frozen=True)
class Tile:
    graph: str
    rows: list[list[Place]]
    # Whether it runs on the cores of several streams.
    is_wide: bool = False


class Scheduler:
    """Fair queueing over tokens: a job is due once its own size has been served since it came.

    So a query overtakes a bulk request, and nothing is overtaken for ever. Jobs of up to a tile
    count alike, or each tiny one would jump the queue and run in a tiny tile.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._jobs: list[Job] = []
        self._served_tokens = 0
        self.waiting_tokens = 0

    def add(self, job: Job) -> None:
        job.waiting = sorted(range(len(job.items)), key=job.length)
        job.waiting_tokens = sum(map(job.length, job.waiting))
        job.unfinished = len(job.items)
        job.due = self._served_tokens + max(job.waiting_tokens, self._layout.tile_tokens)
        self.waiting_tokens += job.waiting_tokens
        insort(self._jobs, job, key=lambda queued: queued.due)

    def drop(self, job: Job) -> None:
        if job.waiting:
            self._jobs.remove(job)
            self.waiting_tokens -= job.waiting_tokens
            job.waiting, job.waiting_tokens = [], 0

    def window(self) -> list[Job]:
        """The jobs that the next tile may draw on, most urgent first."""
        tokens = 0
        for count, job in enumerate(self._jobs, 1):
            tokens += job.waiting_tokens
            if tokens >= _WINDOW_TILES * self._layout.tile_tokens:
                return self._jobs[:count]
        return self._jobs[:]

    def next_tile(self, idle_streams: int) -> Tile:
        """Take a tile, leaving a share of a short queue to each of the other idle streams."""
        window = self.window()
        lead = Place(window[0], window[0].waiting[-1])
        graph = lead.job.graphs[lead.item]
        places = [
            Place(job, index)
            for job in reversed(window)  # among equal lengths, the last is taken first
            for index in job.waiting
            if job.graphs[index] == graph
        ]
        places.sort(key=_length)
        budget = int(_SHARE_OF_TILE[graph] * self._layout.tile_tokens)
        if idle_streams > 1:
            budget = min(budget, max(_MIN_SHARE_TOKENS, self.waiting_tokens // idle_streams))
        chosen = choose_rows(list(map(_length, places)), places.index(lead), budget, self._layout)
        rows = [[places[index] for index in row] for row in chosen]
        for row in rows:
            for place in row:
                self._take(place)
        return Tile(graph, rows)

    def _take(self, place: Place) -> None:
        job, tokens = place.job, _length(place)
        job.waiting.remove(place.item)
        job.waiting_tokens -= tokens
        self.waiting_tokens -= tokens
        self._served_tokens += tokens
        if not job.waiting:
            self._jobs.remove(job)


def _length(place: Place) -> int:
    return place.job.length(place.item)
