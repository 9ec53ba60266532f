"""`ocr`: the lines of text on each page of images and PDFs."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

import cv2
import numpy as np

from slipway import wire
from slipway.errors import InvalidRequest, Overloaded
from slipway.wire import Request, Tensors
from slipway_backend.ocr import documents, pipeline, tiles
from slipway_backend.ocr.batcher import Job, PageBatcher
from slipway_backend.ocr.documents import Document
from slipway_backend.ocr.recognition import WIDTHS
from slipway_backend.ocr.steps import DET, ORIENT, PIXELS, REC, Run, Settings, Steps
from slipway_backend.tasks import Cancelled, Resources

MOST_ROWS = 32
# On a CPU only narrow crops gain from a batch, and each size of batch is one more shape.
_CPU_BATCH_SIZES, _CPU_BATCH_WIDTH = (1, 4), 352
# The queue holds about a minute's work for two cores. A page counts by its pixels, within bounds.
_QUEUE_PIXELS, _PAGE_WORK = 400_000_000, (50_000, 2_000_000)
_QUEUE_BYTES = 256 << 20


class Ocr:
    def __init__(self, resources: Resources, settings: Settings) -> None:
        cv2.setNumThreads(0)  # the streams have the cores
        self._resources, self._settings = resources, settings
        self._lock = threading.Lock()
        # Of requests that are not yet answered: their number, work and bytes.
        self._backlog = np.zeros(3, np.int64)
        if resources.needs_warm_up:
            self._warm_up()
        self._batcher = PageBatcher(
            self._run,
            self._batch_sizes,
            resources.core_locks,
            resources.threads,
            can_widen=lambda run: (
                run.graph in resources.wide_runners and run.size in tiles.PAGE_SHAPES
            ),
        )
        self.meter = self._batcher.meter
        self.meter.queue_fill = self._queue_fill

    def submit(self, request: Request, cancelled: Cancelled) -> Future[Tensors]:
        self._check_room()
        opened = _open(request)
        pages = [(index, d, number) for index, d in opened.items() for number in d.pixel_counts]
        answer: Future[Tensors] = Future()
        if not pages:
            answer.set_result(_respond([], []))
            return answer
        job = Job(deque((d.pixel_counts[n], self._read(d, n)) for _, d, n in pages), cancelled)
        work = np.clip([count for count, _ in job.unopened], *_PAGE_WORK).sum()
        load = np.array([1, work, sum(len(document.content) for document in opened.values())])
        places = [(index, number, document.page_count) for index, document, number in pages]
        with self._lock:
            self._backlog += load
        job.answer.add_done_callback(partial(self._settle, answer, places, load))
        self._batcher.add(job)
        return answer

    def close(self) -> None:
        self._batcher.close()

    def _queue_fill(self) -> float:
        limits = (self._settings.queue_requests, _QUEUE_PIXELS, _QUEUE_BYTES)
        return float((self._backlog / limits).max())

    def _check_room(self) -> None:
        if self._queue_fill() >= 1:
            requests, work, size = self._backlog.tolist()
            raise Overloaded(
                f"{wire.QUEUE_FULL}: {requests:,} requests of {work // _PAGE_WORK[1]:,} full pages "
                f"and {size >> 20:,} MiB are waiting; the limits are "
                f"{self._settings.queue_requests:,}, {_QUEUE_PIXELS // _PAGE_WORK[1]} and "
                f"{_QUEUE_BYTES >> 20}. Try again later."
            )

    def _read(self, document: Document, number: int) -> Steps[pipeline.Page]:
        return (yield from pipeline.read(document.page(number), self._settings))

    def _settle(
        self,
        answer: Future[Tensors],
        places: list[tuple[int, int, int]],
        load: "np.ndarray[tuple[int], np.dtype[np.int64]]",
        done: Future[list[pipeline.Page]],
    ) -> None:
        with self._lock:
            self._backlog -= load
        try:
            answer.set_result(_respond(places, done.result()))
        except Exception as error:
            answer.set_exception(error)

    def _run(self, graph: str, inputs: Tensors, wide: bool) -> Tensors:
        return (self._resources.wide_runners if wide else self._resources.runners)[graph].run(
            inputs
        )

    def _batch_sizes(self, run: Run) -> Sequence[int]:
        if run.graph != DET and self._resources.on_gpu:
            return range(1, MOST_ROWS + 1)
        return _CPU_BATCH_SIZES if run.graph != DET and run.size[1] <= _CPU_BATCH_WIDTH else (1,)

    def _warm_up(self) -> None:
        """Engines lay out their weights on a first run. No stream is running yet: see TextTask."""
        settings = self._settings
        sizes = {
            DET: min(tiles.SHAPES),
            REC: (settings.line_height, WIDTHS[4]),
            ORIENT: settings.orient_size,
        }
        for runners in (self._resources.runners, self._resources.wide_runners):
            for graph, runner in runners.items():
                runner.run({PIXELS: np.zeros((1, *(sizes[graph] or ()), 3), np.uint8)})


def _open(request: Request) -> dict[int, Document]:
    """By each file's place in the caller's list."""
    files, options = request.inputs["images"], request.options
    first_index, first_page = int(options.get("first_index", 0)), int(options.get("first_page", 1))
    most = int(options.get("max_pages", wire.MAX_PAGES + 1))
    wire.check_counts(first_page=first_page, max_pages=most)
    if not 0 <= first_index < 1 << 30:
        raise InvalidRequest(f"first_index is {first_index}; it must be from 0 to {1 << 30:,}.")
    if (size := sum(map(len, files))) > wire.MAX_FILE_BYTES:
        raise InvalidRequest(
            f"images come to {size:,} bytes; the limit is {wire.MAX_FILE_BYTES:,} a request."
        )
    wanted = range(first_page, first_page + min(most, wire.MAX_PAGES + 1))
    opened, pages = {}, 0
    for index, content in enumerate(files, first_index):
        opened[index] = documents.open_pages(f"images[{index}]", content, wanted)
        if (pages := pages + len(opened[index].pixel_counts)) > wire.MAX_PAGES:
            raise InvalidRequest(
                f"images have over {wire.MAX_PAGES} pages, the limit for a request. Send fewer "
                "files, or ask for some of their pages with first_page and max_pages."
            )
    return opened


def _respond(places: list[tuple[int, int, int]], pages: list[pipeline.Page]) -> Tensors:
    lines = [line for page in pages for line in page.lines]
    facts = [
        (*place, page.width, page.height, page.rotation, len(page.lines))
        for place, page in zip(places, pages, strict=True)
    ]
    return {
        "pages": np.array(facts, np.int32).reshape(-1, 7),
        "texts": wire.bytes_tensor([line.text.encode() for line in lines]),
        "scores": np.array([line.score for line in lines], np.float32),
        "boxes": np.round([line.box for line in lines]).astype(np.int32).reshape(-1, 4, 2),
    }


def load(resources: Resources) -> Ocr:
    return Ocr(resources, Settings(**resources.settings))
