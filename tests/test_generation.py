"""Scheduling, the cache, sampling and text, with no server."""

import random
from collections import Counter
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import decoders
from decoders import SWITCH, VOCABULARY
from slipway import SlipwayError
from slipway_backend.cores import Threads
from slipway_backend.decoder.step import BLOCK
from slipway_backend.generate.blocks import Blocks, keys_of
from slipway_backend.generate.guesses import Guesser
from slipway_backend.generate.sampler import Sampler
from slipway_backend.generate.scheduler import Scheduler, Sequence
from slipway_backend.generate.transcript import Transcript


class Greedy:
    def __init__(self, count):
        self.count, self.ids = count, []

    def take(self, logits):
        self.ids.append(int(logits[-1].argmax()))
        return self.ids[-1] if len(self.ids) < self.count else None

    def result(self):
        return self.ids


class Counting:
    """A runner that notes each step's tokens by sequence."""

    def __init__(self, runner):
        self.architecture, self._runner = runner.architecture, runner
        self.steps = []

    def run(self, inputs):
        self.steps.append(np.diff(inputs["starts"]).tolist())
        return self._runner.run(inputs)


@pytest.fixture
def start(tmp_path):
    def started(kind, blocks, engine="openvino", streams=1):
        model, threads = decoders.save(tmp_path, kind), Threads(2, streams, 1)
        runner = Counting(decoders.runner(tmp_path, engine, "f32", threads, blocks))
        return model, runner, closing(Scheduler(runner, blocks, 24, tmp_path, threads))

    return started


def queue(scheduler, prompt, count, cancelled=lambda: False):
    sequence = Sequence([*prompt], len(prompt) + count, Greedy(count), cancelled, len(prompt) - 1)
    scheduler.add(sequence)
    return sequence.answer


@pytest.mark.parametrize(
    ("kind", "engine", "streams"),
    [
        ("mistral", "openvino", 2),
        ("phi3", "openvino", 1),
        ("phi3", "torch", 2),
        ("deepseek_v2", "torch", 1),
    ],
)
def test_a_crowd_in_a_small_cache_each_gets_its_own_continuation(start, kind, engine, streams):
    """Prompts share beginnings, and some pass LongRoPE's switch as they are continued."""
    (model, runner, opened), rng = start(kind, 8, engine, streams), random.Random(0)
    stems = [rng.choices(range(VOCABULARY), k=3 * BLOCK) for _ in range(2)]
    lengths = [1, BLOCK, BLOCK + 1, SWITCH - 3, SWITCH, 2 * BLOCK, 2 * BLOCK + 9] * 4
    asked = [(rng.choice(stems)[:length], rng.randint(1, 12)) for length in lengths]
    with opened as scheduler:
        answers = [queue(scheduler, *one) for one in asked]
    for (prompt, count), answer in zip(asked, answers, strict=True):
        assert answer.result(0) == decoders.continuation(model, prompt, count)
    assert max(map(sum, runner.steps)) == 24 and max(map(len, runner.steps)) > 1


@pytest.mark.parametrize(
    ("kind", "engine"), [("mistral", "openvino"), ("phi3", "openvino"), ("llama", "torch")]
)
@pytest.mark.parametrize("share_right", [0.6, 1])
def test_guesses_save_steps_and_change_no_token(start, kind, engine, share_right):
    (model, runner, opened), rng = start(kind, 12, engine), random.Random(0)
    prompts = [rng.choices(range(VOCABULARY), k=length) for length in (3, SWITCH - 9, BLOCK - 2)]
    wanted = [decoders.continuation(model, prompt, 40) for prompt in prompts]

    class Informed(Guesser):
        def __init__(self, reply):
            self.rest = [token if rng.random() < share_right else 1 for token in reply]

        def add(self, token):
            del self.rest[0]

        def guesses(self):
            return ((0.9 ** (1 + ahead), token) for ahead, token in enumerate(self.rest))

    with opened as scheduler:
        sequences = [
            Sequence([*p], len(p) + 40, Greedy(40), bool, len(p) - 1, guesser=Informed(reply))
            for p, reply in zip(prompts, wanted, strict=True)
        ]
        list(map(scheduler.add, sequences))
    assert [sequence.answer.result(0) for sequence in sequences] == wanted
    assert len(runner.steps) < 36 and max(map(sum, runner.steps)) <= 24


def test_a_guess_is_what_followed_the_longest_match():
    guesser = Guesser([1, 2, 3, 4, 0xD800, 9, 3, 5, 1, 2])
    guesser.add(3)
    chances, tokens = zip(*islice(guesser.guesses(), 3), strict=True)
    assert tokens == (4, 0xD800, 9) and 1 > chances[0] > chances[1] > chances[2] > 0
    assert next(Guesser([1, 2]).guesses())[0] == 0


def test_a_known_beginning_is_not_computed_again(start):
    (model, runner, opened), prompt = start("llama", 8), list(range(2 * BLOCK - 5))
    with opened as scheduler:
        reply = queue(scheduler, prompt, 9).result(60)
        runner.steps.clear()
        again = queue(scheduler, [*prompt, *reply, 7], 1).result(60)
    assert runner.steps == [[5]]
    assert again == decoders.continuation(model, [*prompt, *reply, 7], 1)


def test_a_cancelled_sequence_makes_room_for_one_that_waits(start):
    _, runner, opened = start("llama", 4)
    with opened as scheduler:
        long, short = queue(scheduler, [1], 4 * BLOCK - 1, lambda: True), queue(scheduler, [2], 2)
        assert len(short.result(60)) == 2
    assert isinstance(long.exception(0), SlipwayError) and len(runner.steps) < 2 * BLOCK


@given(
    st.lists(st.tuples(st.lists(st.booleans(), min_size=1, max_size=4), st.booleans()), max_size=40)
)
def test_a_block_is_shared_only_with_the_same_content_and_all_return(script):
    blocks, content, lent = Blocks(6), {}, []
    for letters, releases in script:
        if releases and lent:
            blocks.give_back(lent.pop(0))
        keys = list(keys_of([int(x) for x in letters for _ in range(BLOCK)], b""))
        if not (given_ := blocks.lend(len(keys) + 1, keys)):
            continue
        own, known = given_
        assert [content[block] for block in own[:known]] == keys[:known]
        assert {*own[known:]}.isdisjoint(block for other in lent for block in other)
        content |= dict(zip(own, [*keys, None], strict=True))
        for block, key in zip(own[known:], keys[known:], strict=False):
            blocks.publish(block, key)
        lent.append(own)
    for own in lent:
        blocks.give_back(own)
    assert sorted(blocks.lend(6, [])[0]) == list(range(6))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7},
        {"top_k": 5},
        {"top_p": 0.6, "temperature": 0.5},
        {"top_p": 0.999, "temperature": 1.3},
        {"top_k": 12, "top_p": 0.7, "repetition_penalty": 1.8},
    ],
)
def test_draws_follow_the_distribution_of_transformers(options):
    logits = np.random.default_rng(0).normal(0, 3, 2000).astype(np.float32)
    seen, scores = logits.argsort()[-6::2].tolist(), torch.tensor(logits)[None]
    for name, kind in {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }.items():
        scores = kind(options[name])(torch.tensor([seen]), scores) if name in options else scores
    wanted = scores.softmax(1)[0].numpy()
    drawn = Counter(Sampler(seen, seed=seed, **options).choose(logits) for seed in range(3000))
    assert all(wanted[token] > 0 for token in drawn)
    np.testing.assert_allclose([drawn[token] / 3000 for token in range(2000)], wanted, atol=0.025)


def test_logits_that_are_not_finite_fail():
    with pytest.raises(FloatingPointError):
        Sampler([], temperature=0).choose(np.array([1, np.nan], np.float32))


BYTEWISE = decoders.tokenizer()
texts = st.text("ab 船🚢é\n", max_size=14)


@given(texts, texts, st.lists(texts.filter(lambda stop: 0 < len(stop) < 4), max_size=2))
def test_pieces_join_to_the_text_before_its_first_stop(prompt, text, stops):
    transcript, pieces = Transcript(BYTEWISE, BYTEWISE.encode(prompt).ids, stops), []
    for token in BYTEWISE.encode(text).ids:
        pieces.append(transcript.add(token))
        if transcript.is_stopped:
            break
    # The stop that is complete first ends it.
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert "".join(pieces) + transcript.finish() == text[: min(ends)[1] if ends else None]
    assert transcript.is_stopped == bool(ends)
