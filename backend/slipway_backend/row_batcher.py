"""Runs queued arrays through a graph: small requests together, and large ones in pieces."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from slipway.wire import Tensors
from slipway_backend import rows
from slipway_backend.cores import Threads
from slipway_backend.meter import Abandoned
from slipway_backend.streams import CANCEL_CHECK_SECONDS, Streams

# Work shorter than this is not worth sharing with another stream.
_MIN_RUN_SECONDS = 0.002


@dataclass(eq=False)
class Job:
    inputs: Tensors
    # 1 if the inputs cannot be cut.
    rows: int
    cancelled: Callable[[], bool]
    answer: Future[Tensors] = field(default_factory=Future)
    queued_at: float = field(default_factory=time.monotonic)
    checked_at: float = field(default_factory=time.monotonic)
    taken: int = 0
    finished: int = 0
    # By their first row.
    outputs: dict[int, Tensors] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.bytes = sum(array.nbytes for array in self.inputs.values())
        self.row_shapes = {name: array.shape[1:] for name, array in self.inputs.items()}


class Piece(NamedTuple):
    job: Job
    start: int
    stop: int

    def inputs(self) -> Tensors:
        is_whole = self.stop - self.start == self.job.rows
        return self.job.inputs if is_whole else rows.cut(self.job.inputs, self.start, self.stop)


class Run(NamedTuple):
    pieces: list[Piece]
    is_wide: bool = False


class RowBatcher(Streams[Run]):
    """First come, first served. Only rows of one shape share a run, so nothing is padded."""

    def __init__(
        self,
        run: Callable[[Tensors, bool], Tensors],
        max_rows: int,
        run_bytes: int,
        core_locks: Path,
        threads: Threads,
        can_widen: bool = False,
    ) -> None:
        """A run takes up to `max_rows` and `run_bytes` of inputs, and at least one row.

        With `can_widen`, `run` is told when a row has the model to itself.
        """
        self._can_widen = can_widen
        self._run, self._max_rows, self._run_bytes = run, max_rows, run_bytes
        self._jobs: deque[Job] = deque()
        self._seconds_a_byte = math.inf
        self.waiting_bytes = 0
        super().__init__(core_locks, threads)

    @property
    def waiting_requests(self) -> int:
        return len(self._jobs)

    def add(self, job: Job) -> None:
        with self._changed:
            self._jobs.append(job)
            self.waiting_bytes += job.bytes
            self._changed.notify()

    def _has_work(self) -> bool:
        return bool(self._jobs)

    def _take(self, idle_streams: int) -> Run:
        lead = self._jobs[0]
        alike = [job for job in self._jobs if job.row_shapes == lead.row_shapes]
        row_bytes = max(1, lead.bytes // lead.rows)
        streams, most = len(self._streams), min(self._max_rows, self._run_bytes // row_bytes)
        # Shares shrink as the queue does, so that the streams finish together. A request that they
        # can take between them is cut evenly instead.
        waiting = sum(job.rows - job.taken for job in alike)
        share = math.ceil(max(waiting, lead.rows * (lead.rows <= most * streams)) / streams)
        worthwhile = int(_MIN_RUN_SECONDS / self._seconds_a_byte / row_bytes)
        room = max(1, min(max(share, worthwhile), most))
        pieces = []
        for job in alike:
            if not job.taken:
                self.meter.start(job.queued_at)
            stop = min(job.rows, job.taken + room)
            pieces.append(Piece(job, job.taken, stop))
            room, job.taken = room - (stop - job.taken), stop
            if job.taken == job.rows:
                self._remove(job)
            if not room:
                break
        self.meter.run(sum(piece.stop - piece.start for piece in pieces), most)
        is_alone = idle_streams == len(self._streams) and not self._jobs and len(pieces) == 1
        return Run(pieces, self._can_widen and is_alone)

    def _is_wide(self, work: Run) -> bool:
        return work.is_wide

    def _compute(self, work: Run) -> None:
        pieces = work.pieces
        inputs = [piece.inputs() for piece in pieces]
        started = time.perf_counter()
        try:
            outputs = rows.run_together(lambda joined: self._run(joined, work.is_wide), inputs)
        except Exception as error:
            if len(pieces) == 1:
                self._fail(pieces[0].job, error)
                return
            # One request's values may be at fault, and it must fail alone.
            for piece in pieces:
                self._compute(Run([piece]))
            return
        size = sum(array.nbytes for piece in inputs for array in piece.values())
        self._seconds_a_byte = (time.perf_counter() - started) / max(1, size)
        for piece, output in zip(pieces, outputs, strict=True):
            piece.job.outputs[piece.start] = output

    def _finish(self, work: Run) -> None:
        for job, start, stop in work.pieces:
            with self._changed:
                job.finished += stop - start
                is_complete = job.finished == job.rows and not job.answer.done()
            if is_complete:
                self._settle(job)
        self._drop_cancelled()

    def _settle(self, job: Job) -> None:
        try:
            job.answer.set_result(rows.join([job.outputs[row] for row in sorted(job.outputs)]))
        except Exception as error:
            self._fail(job, error)

    def _drop_cancelled(self) -> None:
        """Look at the jobs that would run next, until one is still wanted."""
        while True:
            with self._changed:
                job = self._jobs[0] if self._jobs else None
                if not job or time.monotonic() - job.checked_at < CANCEL_CHECK_SECONDS:
                    return
                job.checked_at = time.monotonic()
            if not job.cancelled():
                return
            self._fail(job, Abandoned())

    def _fail(self, job: Job, error: Exception) -> None:
        with self._changed:
            if job in self._jobs:
                self._remove(job)
        with suppress(InvalidStateError):  # it has failed already
            job.answer.set_exception(error)

    def _remove(self, job: Job) -> None:
        self._jobs.remove(job)
        self.waiting_bytes -= job.bytes
