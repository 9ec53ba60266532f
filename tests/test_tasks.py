"""What is particular to one task."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from checkpoints import MAX_TOKENS, PROMPTS
from slipway import InvalidRequest, wire

TEXTS = ["word", "a b c d", "zzz 123!", "the quick brown fox", "?", "q" * 50]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_prompts_are_applied_and_left_out_of_pooling(client, sources, prompt):
    wanted = SentenceTransformer(str(sources["embed"])).encode(TEXTS, prompt_name=prompt)
    np.testing.assert_allclose(client.embed("embed", TEXTS, prompt=prompt), wanted, atol=2e-5)
    assert not np.allclose(client.embed("embed", TEXTS), wanted, atol=1e-3)


def test_an_unknown_prompt_lists_the_known_ones(client):
    with pytest.raises(InvalidRequest, match=r"Unknown prompt 'né\"'; this model has .*query"):
        client.embed("embed", TEXTS, prompt='né"')


def test_embeddings_are_a_writable_float32_matrix(client):
    vectors = client.embed("embed", TEXTS)
    assert (vectors.dtype, vectors.shape, vectors.flags.writeable) == (np.float32, (6, 24), True)
    assert client.embed("embed", []).shape == (0, 24)


def test_the_length_limit_is_exact(client):
    client.embed("embed", ["word " * (MAX_TOKENS - 2)])
    with pytest.raises(InvalidRequest, match=f"has {MAX_TOKENS + 1} tokens"):
        client.embed("embed", ["word " * (MAX_TOKENS - 1)])


def test_a_ranking_is_best_first(client):
    scores = [ranked.score for ranked in client.rerank("rerank", "word", TEXTS)]
    assert scores == sorted(scores, reverse=True)


def test_the_largest_query_and_document_can_be_truncated(client):
    huge = "word " * (wire.MAX_TEXT_BYTES // 5)
    assert client.rerank("rerank", huge, [huge], truncate=True) == client.rerank(
        "rerank", "word " * 200, ["word " * 200], truncate=True
    )


def test_a_single_label_decision_is_the_likeliest(client):
    for decision in client.classify("classify", TEXTS):
        assert list(decision.scores) == ["no", "maybe", "sí"]
        assert (
            [decision.label] == decision.labels == [max(decision.scores, key=decision.scores.get)]
        )


def test_a_multi_label_decision_has_every_label_from_one_half(client):
    decisions = client.classify("tags", TEXTS)
    for decision in decisions:
        ordered = sorted(decision.scores, key=decision.scores.get, reverse=True)
        assert decision.labels == [label for label in ordered if decision.scores[label] >= 0.5]
    assert any(len(decision.labels) != 1 for decision in decisions)
