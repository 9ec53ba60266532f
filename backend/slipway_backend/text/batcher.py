"""Runs queued texts through the engine, a tile at a time on each stream."""

import time
from collections.abc import Iterator
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import replace

import numpy as np

from slipway.errors import SlipwayError
from slipway.wire import Floats
from slipway_backend.meter import Abandoned
from slipway_backend.streams import CANCEL_CHECK_SECONDS, Streams
from slipway_backend.tasks import Resources
from slipway_backend.text.packing import Layout, item_answers, tile_tensors
from slipway_backend.text.scheduler import Job, Scheduler, Tile

OUTPUT = "output"
# If this file exists, the graphs take its rows as an input instead of holding the table. Engines
# copy a table into memory for each graph, while a mapped file costs only the rows in use.
WORD_TABLE_FILE = "word_vectors.npy"
WORD_VECTORS = "word_vectors"


class Batcher(Streams[Tile]):
    def __init__(self, resources: Resources, layout: Layout) -> None:
        self._runners, self._wide_runners = resources.runners, resources.wide_runners
        self._layout = layout
        table = resources.folder / WORD_TABLE_FILE
        self._word_table = np.asarray(np.load(table, mmap_mode="r")) if table.exists() else None
        self._scheduler = Scheduler(layout)
        super().__init__(resources.core_locks, resources.threads)

    @property
    def waiting_tokens(self) -> int:
        return self._scheduler.waiting_tokens

    def add(self, job: Job) -> None:
        if not job.items:
            self._settle(job)
            return
        with self._changed:
            self._scheduler.add(job)
            self._changed.notify()

    def _has_work(self) -> bool:
        return self._scheduler.waiting_tokens > 0

    def _take(self, idle_streams: int) -> Tile:
        tile = self._scheduler.next_tile(idle_streams)
        self._measure(tile)
        is_alone = idle_streams == len(self._streams) and not self._has_work()
        return replace(tile, is_wide=True) if is_alone and self._wide_runners else tile

    def _measure(self, tile: Tile) -> None:
        tokens = 0
        for job, item in (place for row in tile.rows for place in row):
            tokens += job.length(item)
            if not job.has_started:
                job.has_started = True
                self.meter.start(job.queued_at)
        self.meter.add("input_tokens", tokens)
        self.meter.run(tokens, self._layout.tile_tokens)

    def _is_wide(self, tile: Tile) -> bool:
        return tile.is_wide

    def _compute(self, tile: Tile) -> None:
        places = [place for row in tile.rows for place in row]
        try:
            for (job, item), row in zip(places, self._run(tile), strict=True):
                job.rows[item] = row
        except Exception as error:
            for job in {place.job for place in places}:
                self._fail(job, error)

    def _finish(self, tile: Tile) -> None:
        finished = []
        with self._changed:
            for job, _ in (place for row in tile.rows for place in row):
                job.unfinished -= 1
                if not job.unfinished:
                    finished.append(job)
        for job in finished:
            self._settle(job)
        self._drop_cancelled()

    def _run(self, tile: Tile) -> Iterator[Floats]:
        items = [[job.items[item] for job, item in row] for row in tile.rows]
        inputs = tile_tensors(items, self._layout)
        if self._word_table is not None:
            inputs[WORD_VECTORS] = self._word_table.take(inputs["token_ids"], axis=0)
        runner = (self._wide_runners if tile.is_wide else self._runners)[tile.graph]
        return item_answers(items, runner.run(inputs)[OUTPUT])

    def _drop_cancelled(self) -> None:
        while True:
            now = time.monotonic()
            with self._changed:
                window = self._scheduler.window()
                stale = [job for job in window if now - job.checked_at > CANCEL_CHECK_SECONDS]
                for job in stale:
                    job.checked_at = now
            gone = [job for job in stale if job.cancelled()]
            if not gone:
                return
            for job in gone:
                self._fail(job, Abandoned())

    def _settle(self, job: Job) -> None:
        if not np.isfinite(job.rows).all():
            self._fail(job, SlipwayError("The model gave a value that is not finite."))
            return
        with suppress(InvalidStateError):  # it has failed already
            job.answer.set_result(job.respond(job.rows))

    def _fail(self, job: Job, error: Exception) -> None:
        with self._changed:
            self._scheduler.drop(job)
        with suppress(InvalidStateError):
            job.answer.set_exception(error)
