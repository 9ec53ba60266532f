"""Joining and cutting requests of arrays, with no engine."""

import threading
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway import SlipwayError
from slipway_backend.cores import Threads
from slipway_backend.row_batcher import Job, RowBatcher

TWO_STREAMS = Threads(2, 2, 1)


def queue(batcher, array, cancelled=lambda: False):
    job = Job({"x": array}, len(array), cancelled)
    batcher.add(job)
    return job.answer


@pytest.fixture(scope="module")
def locks(tmp_path_factory):
    return tmp_path_factory.mktemp("locks")


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 2), st.booleans()), max_size=30))
def test_rows_return_to_their_callers_and_a_bad_request_fails_alone(locks, requests):
    sizes = []

    def run(inputs, wide):
        sizes.append(len(inputs["x"]))
        if (inputs["x"] < 0).any():
            raise ValueError("negative")
        return {"y": inputs["x"] * 2}

    arrays = [
        (np.arange(rows * width).reshape(rows, width) + 100 * index + 1) * (-1 if is_bad else 1)
        for index, (rows, width, is_bad) in enumerate(requests)
    ]
    with closing(RowBatcher(run, 5, 1 << 20, locks, TWO_STREAMS)) as batcher:
        answers = [queue(batcher, array) for array in arrays]
    for array, answer in zip(arrays, answers, strict=True):
        if array.min() < 0:
            assert isinstance(answer.exception(), ValueError)
        else:
            np.testing.assert_array_equal(answer.result()["y"], array * 2)
    assert max(sizes, default=0) <= 5
    assert batcher.waiting_bytes == 0


def test_only_a_lone_item_runs_wide_and_cancelled_work_is_dropped(locks):
    runs, started, release = [], threading.Event(), threading.Event()

    def run(inputs, wide):
        runs.append((inputs["x"].item(), wide))
        started.set()
        release.wait()
        return inputs

    with closing(RowBatcher(run, 1, 1 << 20, locks, TWO_STREAMS, can_widen=True)) as batcher:
        queue(batcher, np.array([0]))
        started.wait()
        queue(batcher, np.array([1]))
        gone = queue(batcher, np.array([2]), cancelled=lambda: True)
        assert not release.wait(0.3)
        assert runs == [(0, True)], "a wide run holds both cores"
        release.set()
    assert runs == [(0, True), (1, False)]
    assert isinstance(gone.exception(), SlipwayError)
