"""What every task promises, on the real Triton, against the makers' libraries."""

import asyncio
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from checkpoints import MAX_TOKENS
from harness import slipway
from slipway import AsyncClient, Client, InvalidRequest, wire

QUERY = "word?"
AWKWARD = ["", " ", "a\x00b\x00", "🚢👩‍👩‍👧", "船台 سفينة जहाज", "[SEP] </s> <pad> [PAD]", "x\r\ny"]


@dataclass(frozen=True)
class Case:
    task: str
    items: str
    # The client method's arguments between the model and the items.
    leading: tuple
    # A result as one row an item.
    as_rows: Callable
    reference: Callable

    def call(self, client, model, texts, **options):
        return getattr(client, self.task)(model, *self.leading, texts, **options)


def classifier_reference(activation):
    def reference(folder, texts):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        tokenize = transformers.AutoTokenizer.from_pretrained(folder)
        with torch.no_grad():
            batch = tokenize(texts, truncation=True, padding=True, return_tensors="pt")
            return activation(model(**batch).logits).numpy()

    return reference


def score_rows(decisions):
    return [list(decision.scores.values()) for decision in decisions]


CASES = {
    "embed": Case(
        "embed", "texts", (), np.asarray, lambda at, texts: SentenceTransformer(at).encode(texts)
    ),
    "rerank": Case(
        "rerank",
        "documents",
        (QUERY,),
        lambda ranking: [r.score for r in sorted(ranking, key=lambda r: r.index)],
        lambda at, texts: CrossEncoder(at).predict([(QUERY, text) for text in texts]),
    ),
    "classify": Case(
        "classify", "texts", (), score_rows, classifier_reference(torch.nn.Softmax(-1))
    ),
    "tags": Case("classify", "texts", (), score_rows, classifier_reference(torch.sigmoid)),
}


@pytest.fixture(params=CASES)
def model(request):
    return request.param


@pytest.fixture
def case(model):
    return CASES[model]


@pytest.fixture
def agrees(case, model, sources):
    def check(result, texts):
        wanted = case.reference(str(sources[model]), texts)
        np.testing.assert_allclose(case.as_rows(result), wanted, atol=2e-5)
        assert np.ptp(wanted, axis=0).max() > 0.01, "the texts must differ for this to show much"

    return check


def varied(count):
    rng = random.Random(count)
    return ["".join(rng.choices("abcdefgh .", k=rng.randint(1, 80))) for _ in range(count)]


def test_every_task_has_a_case():
    assert {case.task for case in CASES.values()} == set(wire.CONTRACTS)


def test_awkward_texts_get_the_reference_answers(case, client, model, agrees):
    agrees(case.call(client, model, AWKWARD), AWKWARD)


def test_many_items_keep_their_order(case, client, model, agrees):
    texts = varied(wire.MAX_ITEMS + 500)
    agrees(case.call(client, model, iter(texts)), texts)


def test_async_client_agrees(case, server, model, agrees):
    texts = varied(1500)

    async def run():
        async with AsyncClient(server.address) as client:
            await client.wait_ready()
            with pytest.raises(InvalidRequest, match="Unknown model 'absent'; the server has"):
                await case.call(client, "absent", texts)
            return await case.call(client, model, texts)

    agrees(asyncio.run(run()), texts)


def test_no_items_give_an_empty_result(case, client, model):
    assert len(case.call(client, model, [])) == 0


def test_an_overlong_item_is_named_or_truncated(case, client, model, agrees):
    texts = [*varied(700), "word " * 200]
    message = rf"{case.items}\[700\] has [\d,]+ tokens.*; the limit is {MAX_TOKENS}\."
    with pytest.raises(InvalidRequest, match=message):
        case.call(client, model, texts)
    agrees(case.call(client, model, texts, truncate=True), texts)


def test_bad_requests_fail_alone_among_concurrent_callers(case, server, model, agrees):
    texts = varied(200)

    def ask(text):
        with pytest.raises(InvalidRequest):
            case.call(client, model, [text, "word " * 200])
        return case.as_rows(case.call(client, model, [text]))[0]

    with Client(server.address) as client, ThreadPoolExecutor(16) as callers:
        alone = list(callers.map(ask, texts))
        together = case.call(client, model, texts)
    agrees(together, texts)
    np.testing.assert_allclose(alone, case.as_rows(together), atol=2e-5)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["fine", "a\ud800"], r"\[1\] is not valid UTF-8: character 1 .* U\+D800"),
        (["fine", None], r"\[1\] is of type NoneType"),
        (["x" * (wire.MAX_TEXT_BYTES + 1)], r"\[0\] has 1,048,577 bytes; the limit is 1,048,576"),
        ("one string", " is of type str; pass a list"),
        ({"no", "order"}, " is of type set; pass a list"),
    ],
)
def test_bad_items_are_named(case, client, model, texts, message):
    with pytest.raises(InvalidRequest, match=case.items + message):
        case.call(client, model, texts)


def test_the_wrong_task_is_named(case, client):
    other = next(task for task in wire.CONTRACTS if task != case.task)
    with pytest.raises(InvalidRequest, match=f"'{other}' serves {other}, not {case.task}"):
        case.call(client, other, ["text"])


def test_verify_passes(server, repository, model):
    done = slipway("verify", model, "--repo", repository, "--address", server.address)
    assert f"{model} passed" in done.stdout


def test_load_runs(server, model):
    done = slipway(
        "load", model, "--seconds", 1, "--items", 300, "--users", 2, "--address", server.address
    )
    assert "requests/s" in done.stdout
