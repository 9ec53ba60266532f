"""Tokenising, packing, scheduling and sharing cores, with no engine."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import checkpoints
from slipway import SlipwayError
from slipway.wire import Request
from slipway_backend import unused_memory
from slipway_backend.cores import CoreShare, Threads
from slipway_backend.manifest import Manifest
from slipway_backend.tasks import Resources, embed
from slipway_backend.text.batcher import OUTPUT, Batcher
from slipway_backend.text.packing import Layout, tile_tensors
from slipway_backend.text.routing import needs_exact_graph
from slipway_backend.text.scheduler import EXACT_GRAPH, MAIN_GRAPH, Job, Scheduler
from slipway_backend.text.tokenizing import Item, Tokenizer, TokenizerSettings
from slipway_build.text.tile_shapes import tile_profiles

LAYOUT = Layout(packed=True, pad_id=0, max_width=300)


def job(lengths, token=1, cancelled=lambda: False):
    items = [Item([token] * length, [0] * length) for length in lengths]
    graphs = [EXACT_GRAPH if length < 16 else MAIN_GRAPH for length in lengths]
    return Job(
        items, graphs, np.zeros((len(items), 1), np.float32), lambda rows: {"rows": rows}, cancelled
    )


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_pairs_are_truncated_as_transformers_does(model_type, side):
    theirs = checkpoints.tokenizer(model_type)
    theirs.truncation_side = side
    settings = TokenizerSettings(
        max_tokens=21, truncation_side=side, token_types=True, special_ids=[]
    )
    ours = Tokenizer(theirs.backend_tokenizer.to_str().encode(), settings)
    lengths = [0, 1, 8, 9, 10, 20, 21, 22, 23, 70]
    pairs = [(("abcdefg" * 10)[:a], ("1234567" * 10)[:b]) for a in lengths for b in lengths]
    wanted = theirs(pairs, truncation=True, max_length=21, return_token_type_ids=True)
    items = ours.encode(Request({}, {"truncate": True}), "documents", pairs)
    assert [item.token_ids for item in items] == wanted["input_ids"]
    assert [item.token_types for item in items] == wanted["token_type_ids"]


@given(
    st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=40), min_size=1, max_size=6),
    st.booleans(),
    st.integers(1, 3),
    st.sampled_from([8, 16]),
)
def test_every_text_runs_once_whole_and_on_its_graph(requests, packed, idle_streams, width_step):
    layout = LAYOUT.model_copy(update={"packed": packed, "width_step": width_step})
    scheduler, jobs, seen = Scheduler(layout), [job(lengths) for lengths in requests], []
    for queued in jobs:
        scheduler.add(queued)
    while scheduler.waiting_tokens:
        tile = scheduler.next_tile(idle_streams)
        tensors = tile_tensors([[j.items[i] for j, i in row] for row in tile.rows], layout)
        assert tensors["segments"].shape[1] <= layout.max_width
        assert tensors["segments"].size <= layout.tile_tokens
        shapes = {name: array.shape for name, array in tensors.items()}
        assert any(all(p[n].holds(shapes[n]) for n in shapes) for p in tile_profiles(layout))
        assert packed or tensors["segments"].max() == 1
        places = [place for row in tile.rows for place in row]
        for (owner, index), (start, _, end) in zip(places, tensors["spans"], strict=False):
            assert owner.graphs[index] == tile.graph
            assert tensors["positions"].flat[start:end].tolist() == [*range(owner.length(index))]
            seen.append((jobs.index(owner), index))
    assert sorted(seen) == [
        (j, i) for j, lengths in enumerate(requests) for i in range(len(lengths))
    ]


def test_mixed_lengths_pack_with_little_padding():
    lengths = np.random.default_rng(0).lognormal(3.7, 0.7, 600).clip(3, 300).astype(int).tolist()
    scheduler, size = Scheduler(LAYOUT), 0
    scheduler.add(job(lengths))
    while scheduler.waiting_tokens:
        rows = [[j.items[i] for j, i in row] for row in scheduler.next_tile(1).rows]
        size += tile_tensors(rows, LAYOUT)["segments"].size
    assert size < 1.06 * sum(lengths)


def test_a_query_overtakes_bulk_but_cannot_starve_it():
    scheduler, bulk = Scheduler(LAYOUT), job([200] * 50)
    scheduler.add(bulk)
    scheduler.add(query := job([20]))
    scheduler.next_tile(1)
    assert not query.waiting
    for _ in range(40):
        scheduler.add(job([64] * 16))
        scheduler.next_tile(1)
    assert not bulk.waiting


@pytest.mark.parametrize(
    ("item", "is_exact"),
    [
        (Item([*range(40)], []), False),
        (Item([*range(15)], []), True),
        (Item([*range(40), *[7] * 200], []), True),
        (Item([*range(40)], [], spells_special_tokens=True), True),
    ],
)
def test_routing(item, is_exact):
    assert needs_exact_graph(item) == is_exact


class FirstToken:
    """A graph that answers with each text's first token; 13 raises, and 14 gives NaN."""

    def __init__(self):
        self.go = threading.Event()
        self.seen = set()

    def run(self, inputs):
        self.go.wait()
        tokens = inputs["token_ids"].flat[inputs["spans"][:, 0]]
        self.seen.update(tokens.tolist())
        if 13 in tokens:
            raise RuntimeError("engine fault")
        return {OUTPUT: np.where(tokens == 14, np.nan, tokens)[:, None]}


@pytest.fixture
def graph():
    return FirstToken()


@pytest.fixture
def batcher(graph, tmp_path):
    resources = Resources(tmp_path, {}, {MAIN_GRAPH: graph}, Threads(1, 1, 1), tmp_path)
    with closing(Batcher(resources, LAYOUT)) as running:
        yield running
        graph.go.set()


def test_a_fault_ends_its_request_and_the_next_is_served(batcher, graph):
    graph.go.set()
    for token, error in ((13, RuntimeError), (14, SlipwayError)):
        batcher.add(faulty := job([200] * 20, token))
        with pytest.raises(error):
            faulty.answer.result()
    batcher.add(sound := job([20], 5))
    assert sound.answer.result()["rows"].tolist() == [[5]]


def test_work_that_nobody_waits_for_is_dropped(batcher, graph):
    batcher.add(job([256] * 4, 5))
    batcher.add(abandoned := job([256] * 4, 6, cancelled=lambda: True))
    abandoned.checked_at -= 60
    graph.go.set()
    with pytest.raises(SlipwayError, match="stopped waiting"):
        abandoned.answer.result()
    assert 6 not in graph.seen


@given(st.integers(1, 256), st.none() | st.integers(1, 300), st.integers(1, 8))
def test_threads_fit_the_cores(cores, streams, narrowest):
    threads = Threads.fit(streams, cores, narrowest=narrowest)
    assert streams or threads.per_stream >= min(narrowest, cores)
    assert cores / 2 <= threads.streams * threads.per_stream <= cores


def test_models_together_never_pass_the_cores(tmp_path):
    busy, peaks = [], []

    def stream(threads, index):
        with closing(CoreShare(tmp_path, threads, index)) as share:
            for _ in range(30):
                with share.hold():
                    busy.append(threads.per_stream)
                    peaks.append(sum(busy))
                    time.sleep(0.001)
                    busy.remove(threads.per_stream)

    models = [Threads(4, 4, 1), Threads(4, 2, 2), Threads(4, 1, 4)]
    with ThreadPoolExecutor(7) as pool:
        for done in [pool.submit(stream, t, i) for t in models for i in range(t.streams)]:
            done.result()
    assert max(peaks) == 4


def test_an_engines_first_run_is_alone(repository, tmp_path):
    """Two first runs at once can deadlock inside pybind11."""
    folder, starts, ends = repository / "embed" / "1", [], []

    class Slow:
        def run(self, inputs):
            starts.append(time.monotonic())
            time.sleep(0.05)
            ends.append(time.monotonic())
            return {OUTPUT: np.ones((len(inputs["spans"]), 24))}

    settings = Manifest.read(folder).deployment.settings
    embed.load(
        Resources(folder, settings, {MAIN_GRAPH: Slow()}, Threads(2, 2, 1), tmp_path)
    ).close()
    assert starts[1] >= ends[0]


def test_released_weights_leave_memory_and_come_back(tmp_path):
    def resident():
        maps = psutil.Process().memory_maps()
        return sum(mapped.rss for mapped in maps if mapped.path.endswith("read.npy"))

    for name in ("read.npy", "changed.npy"):
        np.save(tmp_path / name, np.ones(1 << 20))
    read, changed = np.load(tmp_path / "read.npy", "r"), np.load(tmp_path / "changed.npy", "c")
    changed += read
    assert resident() >= read.nbytes
    unused_memory.release(tmp_path.resolve())
    assert resident() == 0
    assert (read.sum(), changed.sum()) == (1 << 20, 2 << 20)
