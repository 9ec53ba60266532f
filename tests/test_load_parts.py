"""A load test's arrivals, search, figures and answer checks."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slipway import Completion, Overloaded, Ranked, Song, Unavailable, soundness, traffic
from slipway.soundness import WrongAnswer
from slipway_build.load import agreement
from slipway_build.load.outcome import Generator, Load, Tally
from slipway_build.load.search import Search
from slipway_build.load.workload import Inputs, Workload

SECONDS = 10


def simulated(rate, latency, error=None, generator=None):
    """A run of 100 requests, whose latency is a function of when each was due."""
    tally = Tally(Load(rate=rate), SECONDS, 1)
    for due in np.linspace(0, SECONDS, 100, endpoint=False):
        tally.add(due, due, None, due + latency(due), error)
    return tally.outcome(generator or Generator())


@given(st.integers(1, 500))
def test_each_second_has_its_arrivals(rate):
    times = list(islice(traffic.arrivals(rate), 3 * rate))
    assert times == sorted(times)
    assert np.bincount(np.array(times, int)).tolist() == [rate] * 3


def test_arrivals_slower_than_one_a_second():
    assert [time // 4 for time in islice(traffic.arrivals(0.25), 3)] == [0, 1, 2]


def test_messages_are_tagged_at_their_beginning():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    one, other = traffic.uncached(chat), traffic.uncached(chat)
    assert one[0]["content"][:8] != other[0]["content"][:8]
    assert one[0]["content"].endswith(": Be brief.")
    assert one[1:] == chat[1:]
    assert chat[0]["content"] == "Be brief."


@given(st.floats(7, 90_000))
def test_the_search_comes_within_six_percent(capacity):
    def stage(rate):
        return simulated(rate, lambda _: 0.01, Overloaded() if rate > capacity else None)

    search = Search(100)
    search.run(stage, 0.01, SECONDS)
    assert capacity / 1.06 <= search.max_rate <= capacity
    assert len(search.stages) <= 16
    assert "at least" not in search.verdict()


def test_a_growing_queue_misses_a_loose_objective():
    search = Search(1e6)
    search.run(lambda r: simulated(r, lambda due: 0.01 + due * max(0, r / 100 - 1)), 0.01, SECONDS)
    assert 95 <= search.max_rate <= 103


def test_a_lost_server_is_no_capacity():
    search = Search(100)
    search.run(lambda r: simulated(r, lambda _: 0.01, Unavailable() if r > 90 else None), 0.01, 10)
    assert search.best
    assert search.max_rate is None


def test_a_busy_generator_gives_only_a_lower_bound():
    def stage(rate):
        is_busy = rate > 1000
        return simulated(rate, lambda _: 0.01 + is_busy, generator=Generator(cores=0.5 + is_busy))

    search = Search(100)
    search.run(stage, 0.01, SECONDS)
    assert not search.best.warnings
    assert "150% of a core" in search.beyond.warnings[0]
    assert "at least" in search.verdict()


def test_users_that_are_seldom_waiting_are_a_bottleneck():
    tally = Tally(Load(users=2), SECONDS, 1)
    tally.add(0, 0, None, SECONDS, None)
    assert "only 50% of their time" in tally.outcome(Generator()).warnings[0]


def other_scores(decision):
    best = decision.label
    worst = min(decision.scores, key=decision.scores.get)
    return replace(decision, scores={**dict.fromkeys(decision.scores, 0.0), worst: 1.0}, label=best)


SPOILERS = {
    "embed": [lambda a: -a, lambda a: 2 * a, lambda a: a[:1], lambda a: a * np.nan],
    "rerank": [lambda a: [Ranked(r.index, 1 - (r.score > 0.5) * 9) for r in a], lambda a: a[:1]],
    "classify": [lambda a: [other_scores(decision) for decision in a], lambda a: a[:1]],
    "decide": [lambda a: [{q: other_scores(d) for q, d in one.items()} for one in a]],
    "tensor": [lambda a: {name: -array for name, array in a.items()}, lambda a: {}],
    "ocr": [lambda a: [replace(page, text="") for page in a], lambda a: a[:1]],
}


@pytest.mark.parametrize("task", SPOILERS)
def test_each_check_passes_a_true_answer_and_fails_a_wrong_one(client, task):
    workload = Workload(client, task, Inputs(items=2))
    method, arguments = workload.next_call()
    for _ in range(2):
        workload.check(method, arguments, answer := getattr(client, method)(task, **arguments))
    for spoil in SPOILERS[task]:
        with pytest.raises(WrongAnswer):
            workload.check(method, arguments, spoil(answer))


def test_songs_and_completions_must_be_whole():
    asked = {"seconds": 0.08, "ignore_eos": True}
    song = Song(np.ones((2, 7680), np.float32), 48_000, np.ones((8, 2), np.int32), 1, "length")
    soundness.check("stream_music", asked, [song])
    for audio in (song.audio[:, 1:], song.audio * 0, song.audio * np.nan):
        with pytest.raises(WrongAnswer, match="The audio"):
            soundness.check("music", asked, replace(song, audio=audio))
    with pytest.raises(WrongAnswer, match="not as long as was asked"):
        soundness.check("stream_music", asked, [song, song])
    stopped = Completion("a", [5], "stop", 1)
    soundness.check("generate", {"max_tokens": 2}, stopped)
    with pytest.raises(WrongAnswer, match="short of max_tokens"):
        soundness.check("generate", {"max_tokens": 2, "ignore_eos": True}, stopped)


def test_a_replay_allows_only_a_near_tie(client):
    arguments = {"prompt": "word", "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    true = client.generate("generate", **arguments)
    (logprobs,) = client.logprobs("generate", ["word"])[0]
    order = np.argsort(-logprobs).tolist()
    gaps = logprobs.max() - logprobs
    assert gaps[order[1]] < 1 < gaps[order[-1]]

    def check(**changes):
        agreement.check_replay(client, "generate", arguments, replace(true, **changes))

    check()
    check(token_ids=[order[1]] * 4)
    for changes in ({"token_ids": [order[-1]] * 4}, {"text": "another text"}):
        with pytest.raises(WrongAnswer):
            check(**changes)
