"""What every task promises, on the real Triton, against the makers' libraries."""

import asyncio
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import gliner2
import numpy as np
import pytest
import torch
import transformers
import tritonclient.grpc as triton
from sentence_transformers import CrossEncoder, SentenceTransformer
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from checkpoints import MAX_TOKENS
from harness import SPLIT_TASKS, slipway
from onnx_graphs import answers, assert_same, words_inputs
from slipway import AsyncClient, Client, InvalidRequest, wire

LABELS = ["word", "zzz?"]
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
    trailing: tuple = ()
    max_tokens: int = MAX_TOKENS

    def call(self, client, model, texts, **options):
        return getattr(client, self.task)(model, *self.leading, texts, *self.trailing, **options)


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


def task_rows(answers):
    return [
        [p for decision in answer.values() for p in decision.scores.values()] for answer in answers
    ]


def gliner2_reference(folder, texts):
    """Every "word" is one token, so the library's cut between words can be ours."""
    model = gliner2.AutoExtractor.from_pretrained(folder)
    every = {
        "team": {"labels": LABELS, "multi_label": True, "cls_threshold": 0, "class_act": "softmax"}
    }
    schema = model.create_schema().classification("team", LABELS)
    room = 512 - len(model.processor.transform_record("", schema, 0).input_ids)
    found = model.batch_classify_text(texts, every, 64, format_results=False, max_len=room)
    return [[p for _, p in result["team"]] for result in found]


def nli_reference(folder, texts):
    pipeline = transformers.pipeline("zero-shot-classification", folder)
    found = pipeline([[text] for text in texts], candidate_labels=LABELS)
    return [[r["scores"][r["labels"].index(label)] for label in LABELS] for r in found]


CASES = {
    "decide": Case("decide", "texts", (), task_rows, gliner2_reference, ({"team": LABELS},), 512),
    "nli": Case("decide", "texts", (), task_rows, nli_reference, ({"team": LABELS},)),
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


def in_both_layouts(names):
    return [*names, *(f"{name}-split" for name in names if name in SPLIT_TASKS)]


every_model = pytest.mark.parametrize(
    "model", in_both_layouts([*CASES, "tensor", "ocr", "generate", "music"])
)
tensor_models = pytest.mark.parametrize("model", in_both_layouts(["tensor"]))


@pytest.fixture(params=in_both_layouts(CASES))
def model(request):
    return request.param


@pytest.fixture
def case(model):
    return CASES[model.removesuffix("-split")]


@pytest.fixture
def agrees(case, model, sources):
    def check(result, texts):
        wanted = case.reference(str(sources[model.removesuffix("-split")]), texts)
        np.testing.assert_allclose(case.as_rows(result), wanted, atol=2e-5)
        assert np.ptp(wanted, axis=0).max() > 0.01, "the texts must differ for this to show much"

    return check


def varied(count):
    rng = random.Random(count)
    return ["".join(rng.choices("abcdefgh .", k=rng.randint(1, 70))) for _ in range(count)]


def test_every_task_has_a_case():
    """Those of `ocr`, `generate` and `music` are in files of their own."""
    assert {"tensor", "ocr", "generate", "music", *(case.task for case in CASES.values())} == set(
        wire.CONTRACTS
    )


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
    texts = [*varied(700), "word " * 600]
    message = rf"{case.items}\[700\] has [\d,]+ tokens.*; the limit is {case.max_tokens}\."
    with pytest.raises(InvalidRequest, match=message):
        case.call(client, model, texts)
    agrees(case.call(client, model, texts, truncate=True), texts)


def test_bad_requests_fail_alone_among_concurrent_callers(case, server, model, agrees):
    texts = varied(200)

    def ask(text):
        with pytest.raises(InvalidRequest):
            case.call(client, model, [text, "word " * 600])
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


@every_model
def test_verify_passes(server, repository, model):
    done = slipway("verify", model, "--repo", repository, "--address", server.address)
    assert f"{model} passed" in done.stdout


@every_model
def test_load_runs(server, model):
    items = {"tensor": 8, "ocr": 1, "generate": 1, "music": 1}.get(
        model.removesuffix("-split"), 300
    )
    done = slipway(
        "load",
        model,
        "--seconds",
        1 + 2 * (items == 1),
        "--items",
        items,
        "--users",
        2,
        "--address",
        server.address,
    )
    assert "requests/s" in done.stdout


@tensor_models
def test_arrays_get_the_source_answers_from_both_clients(client, server, sources, model):
    async def run(inputs):
        async with AsyncClient(server.address) as other:
            return await other.infer(model, inputs)

    for shape in [(1, 2), (3, 7), (16, 24)]:
        inputs = words_inputs(*shape)
        wanted = answers(sources["tensor"], inputs)
        assert_same(client.infer(model, inputs), wanted)
        assert_same(asyncio.run(run(inputs)), wanted)


@tensor_models
def test_arrays_in_any_memory_order(client, sources, model):
    inputs = words_inputs(4, 6)
    odd = {"mask": np.asfortranarray(inputs["mask"]), "ids": inputs["ids"].astype(">i8")}
    assert_same(client.infer(model, odd), answers(sources["tensor"], inputs))


@tensor_models
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"idz": [1]}, r"Unknown input 'idz'; the model takes 'ids': int64 \[1..16, 2..24\]"),
        ({"mask": None}, "Input 'mask' is missing; the model takes"),
        ({"mask": np.ones((2, 4))}, r"'mask' is float64; the model takes float32 \[1..16, 2..24\]"),
        ({"ids": np.ones(4, int)}, r"'ids' has rank 1, with shape \[4\]; the model takes"),
        (words_inputs(17, 4), r"'ids' has shape \[17, 4\]; the model takes"),
        (words_inputs(2, 25), r"'ids' has shape \[2, 25\]; the model takes"),
        (words_inputs(0, 4), r"'ids' has shape \[0, 4\]; the model takes"),
        ({"ids": np.ones((2, 5), int)}, "Axis 1 of 'mask' is 4; it must equal axis 1 of 'ids'"),
        ({"ids": np.ones((1, 4), int)}, "Axis 0 of 'mask' is 2; it must equal axis 0 of 'ids'"),
        ({"ids": np.full((2, 4), 50)}, "'ids' holds 50; it indexes a table of 50 entries"),
        ({"ids": [["a"]]}, "'ids' is <U1; it must hold numbers or booleans"),
    ],
)
def test_bad_arrays_are_refused_with_what_was_expected(client, model, change, message):
    inputs = {name: a for name, a in (words_inputs(2, 4) | change).items() if a is not None}
    with pytest.raises(InvalidRequest, match=message):
        client.infer(model, inputs)


@tensor_models
def test_the_server_refuses_for_stock_clients_too(server, model):
    """Among concurrent callers, whose rows add up to more than one batch may hold."""

    def ask(shape):
        tensors = []
        for name, array in words_inputs(*shape).items():
            tensors.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            tensors[-1].set_data_from_numpy(array)
        try:
            return len(stock.infer(model, tensors).as_numpy("scores"))
        except InferenceServerException as error:
            return str(error)

    with triton.InferenceServerClient(server.address) as stock, ThreadPoolExecutor(16) as callers:
        found = list(callers.map(ask, [(13, 24), (1, 25), (17, 24), (1, 1)] * 20))
    assert set(found[::4]) == {13}
    assert all("2..24]" in message for message in found[1::2])
    assert all("16" in message for message in found[2::4])


@tensor_models
def test_concurrent_callers_each_get_their_own_rows(client, sources, model):
    calls = [words_inputs(1 + seed % 5, 4 + seed % 2, seed) for seed in range(300)]
    with ThreadPoolExecutor(16) as callers:
        found = list(callers.map(lambda inputs: client.infer(model, inputs), calls))
    for inputs, outputs in zip(calls, found, strict=True):
        assert_same(outputs, answers(sources["tensor"], inputs))
