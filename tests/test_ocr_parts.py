"""The pipeline's pieces that need no weights: reading order, long lines and the batcher."""

import random
import threading
from collections import deque
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway import SlipwayError
from slipway.wire import MAX_PAGE_PIXELS
from slipway_backend.cores import Threads
from slipway_backend.ocr import layout, recognition
from slipway_backend.ocr.batcher import Job, PageBatcher
from slipway_backend.ocr.steps import CLASSES, PIXELS, SCORES, SPACES, Run, Settings


def box(x, y, width, height=20):
    return np.array([[x, y], [x + width, y], [x + width, y + height], [x, y + height]], float)


def column(x, y, rows, width=400):
    return [box(x, y + 28 * row, width - 9 * (row % 3)) for row in range(rows)]


def table(y, cells, rows=5):
    return [box(x, y + 28 * row, width) for row in range(rows) for x, width in cells]


LAYOUTS = {
    "three columns": [*column(0, 0, 9, 300), *column(330, 0, 9, 300), *column(660, 0, 4, 300)],
    "columns out of step": [*column(0, 0, 9), *column(430, 13, 9)],
    "columns around a wide line": [
        *(*column(0, 0, 4), *column(430, 0, 4), box(100, 120, 600)),
        *(*column(0, 150, 4), *column(430, 150, 4)),
    ],
    "a header and a footer": [
        box(700, 0, 130),
        *column(0, 90, 5),
        *column(430, 90, 5),
        box(0, 320, 30),
    ],
    "a title over two of three columns": [
        box(150, 0, 500),
        *column(0, 40, 9, 300),
        *column(330, 40, 9, 300),
        *column(680, 40, 9, 300),
    ],
    "a heading on each column": [
        box(0, 0, 90),
        *column(0, 80, 5),
        box(430, 0, 90),
        *column(430, 80, 5),
    ],
    "a narrow title over headings": [
        *(
            box(300, -50, 200),
            box(0, 0, 90),
            *column(0, 28, 5),
            box(430, 0, 90),
            *column(430, 28, 5),
        ),
    ],
    "two stories": [
        *(*column(0, 0, 4), *column(430, 0, 4), box(0, 130, 120)),
        *(*column(0, 170, 4), *column(430, 170, 4)),
    ],
    "a price list": table(0, [(0, 300), (700, 60)]),
    "a form": table(0, [(0, 80), (200, 500)]),
    "a table with two long cells": table(0, [(0, 250), (300, 250), (600, 50)]),
    "prose, then a table": [*column(0, 0, 3, 800), *table(90, [(0, 90), (200, 90), (400, 90)])],
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("angle", [0, -0.06, 0.2])
def test_reading_order(name, angle):
    skew = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    places = random.Random(0).sample(range(len(LAYOUTS[name])), len(LAYOUTS[name]))
    order = layout.order([(LAYOUTS[name][place] @ skew, "a few words") for place in places])
    assert [places[index] for index in order] == sorted(places)


def test_long_cells_of_few_words_are_a_table():
    cells = zip(
        table(0, [(0, 200), (260, 300)]), ["Two Words", "name@example.com"] * 5, strict=True
    )
    assert layout.order(list(cells)) == list(range(10))


def read_with(recognise, image, alphabet):
    settings = Settings(
        alphabet=alphabet,
        line_height=48,
        threshold=0.3,
        box_threshold=0.5,
        unclip_ratio=1.5,
        orient_size=None,
        queue_requests=1,
    )
    steps = recognition.Reader(image, settings).glance(box(10, 0, image.shape[1] - 20, 40), 1)
    outputs = [recognise(run.pixels()) for run in next(steps)]
    with pytest.raises(StopIteration) as stop:
        steps.send([{**output, SCORES: np.ones(len(output[CLASSES]))} for output in outputs])
    return stop.value.value.text


def shades(pixels):
    """A recogniser of bars, whose shade is their class."""
    row = pixels[24, :, 0].reshape(-1, 8)
    return {CLASSES: np.where(np.ptp(row, axis=1) < 10, (row[:, 4].astype(int) + 20) // 80, 0)}


def bars(classes):
    row = np.repeat(np.ravel([(0, 80 * n) for n in classes]), 32)
    return np.pad(row, 48).astype(np.uint8)[None, :, None].repeat(40, 0).repeat(3, 2)


@given(st.integers(1, 150))
def test_windows_of_a_long_line_join_with_nothing_lost_or_doubled(count):
    classes = random.Random(count).choices((1, 2, 3), k=count)
    assert read_with(shades, bars(classes), ["", *"abc"]) == "".join(" abc"[n] for n in classes)


def test_text_that_runs_from_the_right_comes_in_its_own_order():
    assert read_with(shades, bars([1, 2, 3]), ["", *"גבא"]) == "אבג"


@pytest.mark.parametrize(("chance", "text"), [(0.2, "ab"), (0.4, "a b")])
def test_a_space_that_is_spread_over_its_gap_is_kept(chance, text):
    outputs = {CLASSES: np.array([1, 0, 0, 2]), SPACES: np.array([0, chance, chance, 0])}
    assert read_with(lambda pixels: outputs, bars([1]), ["", *"ab "]) == text


def doubling(values):
    """A page that asks for its values doubled, twice over. A negative one is its fault."""
    for _ in range(2):
        if min(values) < 0:
            raise ValueError("negative")
        outputs = yield [Run("g", (1, 1 + v % 2), lambda v=v: np.full(1, v)) for v in values]
        values = [int(output["y"][0]) for output in outputs]
    return values


def batcher_of(run, locks, streams=2):
    return closing(PageBatcher(run, lambda run: (1, 4), locks, Threads(2, streams, 1), bool))


def queue(batcher, pages, cancelled=lambda: False, pixels=1):
    job = Job(deque((pixels, doubling(values)) for values in pages), cancelled)
    batcher.add(job)
    return job


@pytest.fixture(scope="module")
def locks(tmp_path_factory):
    return tmp_path_factory.mktemp("locks")


values = st.lists(st.integers(-1, 30), min_size=1, max_size=6)


@given(
    st.lists(st.lists(values, min_size=1, max_size=4), max_size=12),
    st.sampled_from([1, MAX_PAGE_PIXELS]),
)
def test_pages_return_to_their_callers_and_a_bad_one_fails_only_its_own(locks, requests, pixels):
    with batcher_of(lambda graph, inputs, wide: {"y": inputs[PIXELS] * 2}, locks) as batcher:
        jobs = [queue(batcher, pages, pixels=pixels) for pages in requests]
        for pages, job in zip(requests, jobs, strict=True):
            if min(map(min, pages)) < 0:
                assert isinstance(job.answer.exception(10), ValueError)
            else:
                assert job.answer.result(10) == [[4 * v for v in page] for page in pages]


def test_waiting_pages_share_batches_and_a_cancelled_one_is_dropped(locks):
    started, go, batches = threading.Event(), threading.Event(), []

    def run(graph, inputs, wide):
        started.set()
        go.wait()
        batches.append(inputs[PIXELS].ravel().tolist())
        return {"y": inputs[PIXELS]}

    with batcher_of(run, locks, streams=1) as batcher:
        queue(batcher, [[1]])
        started.wait()
        gone = queue(batcher, [[99]], cancelled=lambda: True)
        gone.queued_at -= 1
        for value in (2, 4, 6, 8):
            queue(batcher, [[value]])
        go.set()
    assert isinstance(gone.answer.exception(0), SlipwayError)
    assert [2, 4, 6, 8] in batches and not any(99 in batch for batch in batches)
