"""The gate can fail."""

import numpy as np
import pytest

from harness import QUICK, refusal, snapshot
from slipway import Decision, Ranked, SlipwayError
from slipway_build import gate, launcher
from slipway_build.graphs import heads
from slipway_build.tasks import Samples, classify, embed, rerank


def test_a_wrong_pooling_is_never_published(build, sources, own_repository, monkeypatch):
    before, pool = snapshot(own_repository), heads.pool
    monkeypatch.setattr(heads, "pool", lambda mode, *tensors: pool("cls", *tensors))
    with pytest.raises(SlipwayError, match=r"(?s)No candidate passed.*1 - cosine is"):
        build(sources["embed"], "--repo", own_repository, *QUICK)
    assert snapshot(own_repository) == before


def test_verify_finds_a_corrupted_weight(own_repository):
    weights = np.memmap(own_repository / "embed" / "1" / "encoder.onnx.data", np.float32)
    weights[-100] += 5
    weights.flush()
    with launcher.serve(own_repository) as server:
        message = refusal("verify", "embed", "--repo", own_repository, "--address", server.address)
    assert "embed failed the gate" in message


def test_a_missing_normalisation_fails_though_every_cosine_is_one():
    comparison = embed.compare(np.array([[3.0, 4.0]]), [[0.6, 0.8]], embed.LIMIT)
    assert comparison.errors.max() < 1e-9
    assert "length is off" in comparison.failure


def test_a_clear_choice_must_hold_but_a_tie_may_flip():
    answer = [Decision("b", ["b"], {"a": 0.499, "b": 0.501})]
    assert not classify.compare(answer, [{"a": 0.505, "b": 0.495}], classify.LIMIT).failure
    flipped = classify.compare(answer, [{"a": 0.515, "b": 0.485}], classify.LIMIT)
    assert flipped.errors.max() < classify.LIMIT
    assert "chose 'b'" in flipped.failure


def test_a_clear_order_must_hold_where_probabilities_are_saturated():
    answer = [Ranked(1, -9.0), Ranked(0, -9.1)]
    assert not rerank.compare(answer, [(-9.0, False), (-9.1, False)], rerank.LIMIT).failure
    swapped = rerank.compare(answer, [(-8.0, False), (-9.0, False)], rerank.LIMIT)
    assert swapped.errors.max() < rerank.LIMIT
    assert "changed places" in swapped.failure


def test_calibration_and_gate_share_no_sample():
    samples = Samples.split(["a", "a", "b", "c", "b", "d"])
    assert (samples.gate, samples.calibration) == (["a", "c"], ["b", "d"])


def test_borderline_probes_are_less_sure_than_the_samples(repository):
    probes = gate.read(repository / "classify" / "1" / gate.FILE_NAME)
    (borderline,) = [probe for probe in probes if "borderline" in probe.label]

    def doubt(probe):
        return np.mean([max(p * (1 - p) for p in scores.values()) for scores in probe.expected])

    assert doubt(borderline) > doubt(probes[0])
