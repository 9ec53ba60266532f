"""Runs pages' steps on the streams. Runs of one graph and size share a batch, across pages."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slipway.wire import Tensors
from slipway_backend.cores import Threads
from slipway_backend.meter import Abandoned
from slipway_backend.ocr.steps import PIXELS, Run, Steps
from slipway_backend.streams import CANCEL_CHECK_SECONDS, Streams

_OPEN_PAGES_A_STREAM, _OPEN_PIXELS_A_STREAM = 8, 17_000_000
# While there is other work, a batch with room to spare waits this long for company.
_PATIENCE_SECONDS = 0.05


@dataclass(eq=False)
class Job:
    # Each page's pixel count, and its steps, which have not begun.
    unopened: deque[tuple[int, Steps[Any]]]
    cancelled: Callable[[], bool]
    # The pages' results, in order.
    answer: Future[list[Any]] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.monotonic)
    results: dict[int, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.page_count = len(self.unopened)


@dataclass(eq=False)
class _Page:
    job: Job
    place: int
    pixel_count: int
    steps: Steps[Any]
    # Of its present step: the runs that no stream has taken, by their place, and all outputs.
    untaken: dict[int, Run] = field(default_factory=dict)
    outputs: Any = None
    unfinished: int = 0
    asked_at: float = 0


class _Batch(NamedTuple):
    runs: list[tuple[_Page, int, Run]]
    is_wide: bool


class PageBatcher(Streams[_Page | _Batch]):
    """The oldest open page goes first. Jobs take turns to open one, so a long one blocks nobody."""

    def __init__(
        self,
        run: Callable[[str, Tensors, bool], Tensors],
        batch_sizes: Callable[[Run], Sequence[int]],
        core_locks: Path,
        threads: Threads,
        can_widen: Callable[[Run], bool],
    ) -> None:
        """`run` takes a graph's name, its inputs, and whether it has the model to itself.

        `batch_sizes` gives those that such a run may be in, rising from 1.
        """
        self._run, self._batch_sizes, self._can_widen = run, batch_sizes, can_widen
        self._jobs: deque[Job] = deque()
        self._open: list[_Page] = []
        # Pages whose runs are all back.
        self._ready: deque[_Page] = deque()
        super().__init__(core_locks, threads)

    def add(self, job: Job) -> None:
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()

    def _has_work(self) -> bool:
        return bool(self._ready) or self._can_open() or any(page.untaken for page in self._open)

    def _can_open(self) -> bool:
        if not self._jobs or len(self._open) >= _OPEN_PAGES_A_STREAM * len(self._streams):
            return False
        held = sum(page.pixel_count for page in self._open)
        room = _OPEN_PIXELS_A_STREAM * len(self._streams)
        return not held or held + self._jobs[0].unopened[0][0] <= room

    def _take(self, idle_streams: int) -> _Page | _Batch:
        if self._ready:
            return self._ready.popleft()
        waiting = [page for page in self._open if page.untaken]
        for page in waiting:
            lead = next(iter(page.untaken.values()))
            is_full = len(self._alike(lead)) == self._batch_sizes(lead)[-1]
            if is_full or time.monotonic() - page.asked_at > _PATIENCE_SECONDS:
                return self._batch(lead, idle_streams)
        if self._can_open():
            return self._open_page()
        return self._batch(next(iter(waiting[0].untaken.values())), idle_streams)

    def _untaken(self) -> Iterator[tuple[_Page, int, Run]]:
        return ((page, *entry) for page in self._open for entry in page.untaken.items())

    def _alike(self, lead: Run) -> list[tuple[_Page, int, Run]]:
        alike = (entry for entry in self._untaken() if entry[2][:2] == lead[:2])
        return list(islice(alike, self._batch_sizes(lead)[-1]))

    def _batch(self, lead: Run, idle_streams: int) -> _Batch:
        alike = self._alike(lead)
        runs = alike[: max(size for size in self._batch_sizes(lead) if size <= len(alike))]
        for page, place, _ in runs:
            del page.untaken[place]
        self.meter.run(len(runs), self._batch_sizes(lead)[-1])
        is_alone = idle_streams == len(self._streams) and not self._has_work()
        return _Batch(runs, is_alone and self._can_widen(lead))

    def _open_page(self) -> _Page:
        job = self._jobs.popleft()
        if len(job.unopened) == job.page_count:
            self.meter.start(job.queued_at)
        self._open.append(_Page(job, job.page_count - len(job.unopened), *job.unopened.popleft()))
        if job.unopened:
            self._jobs.append(job)
        return self._open[-1]

    def _is_wide(self, work: _Page | _Batch) -> bool:
        return isinstance(work, _Batch) and work.is_wide

    def _compute(self, work: _Page | _Batch) -> None:
        pages = [work] if isinstance(work, _Page) else [page for page, *_ in work.runs]
        try:
            if isinstance(work, _Page):
                self._advance(work)
            else:
                self._run_batch(work)
        except Exception as error:
            # What a caller sent can fail only its own page's step, never a batch.
            for page in pages:
                self._fail(page.job, error)

    def _advance(self, page: _Page) -> None:
        job = page.job
        if time.monotonic() - job.queued_at > CANCEL_CHECK_SECONDS and job.cancelled():
            raise Abandoned
        try:
            runs = page.steps.send(page.outputs)
        except StopIteration as stop:
            page.outputs, job.results[page.place] = None, stop.value
            return
        page.outputs, page.unfinished = list(runs), len(runs)
        page.asked_at = time.monotonic()

    def _run_batch(self, batch: _Batch) -> None:
        pixels = np.stack([run.pixels() for *_, run in batch.runs])
        outputs = self._run(batch.runs[0][2].graph, {PIXELS: pixels}, batch.is_wide)
        for row, (page, place, _) in enumerate(batch.runs):
            page.outputs[place] = {name: array[row] for name, array in outputs.items()}

    def _finish(self, work: _Page | _Batch) -> None:
        with self._changed:
            if isinstance(work, _Batch):
                for page, *_ in work.runs:
                    page.unfinished -= 1
                    if not page.unfinished and page in self._open:
                        self._ready.append(page)
            elif work.place not in work.job.results:
                # Longest first, so that the streams finish together.
                runs = enumerate(work.outputs if work in self._open else [])
                work.untaken = dict(sorted(runs, key=lambda entry: -entry[1].size[1]))
            elif work in self._open:
                self._open.remove(work)
        if isinstance(work, _Page) and len(results := work.job.results) == work.job.page_count:
            with suppress(InvalidStateError):  # another stream saw it too
                work.job.answer.set_result([results[place] for place in sorted(results)])

    def _fail(self, job: Job, error: Exception) -> None:
        with self._changed:
            self._jobs = deque(other for other in self._jobs if other is not job)
            self._open = [page for page in self._open if page.job is not job]
            self._ready = deque(page for page in self._ready if page.job is not job)
        with suppress(InvalidStateError):  # it has failed already
            job.answer.set_exception(error)
