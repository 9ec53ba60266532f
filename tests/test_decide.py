"""`decide` on the real Triton: the makers' results, its refusals, its command, its windows."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from enum import Enum

import gliner2
import numpy as np
import pytest
import transformers
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

import checkpoints
from harness import QUICK, refusal, slipway
from slipway import Client, InvalidRequest, SlipwayError
from slipway_backend import engines
from slipway_backend.manifest import Manifest
from slipway_build import gate, launcher, local
from slipway_build.repository import Repository

# From a few tokens to past 128 and 256, where distances share buckets.
TEXTS = ["", "Refund me!", "Écrivez à a.b@x.org 船台", *("word xyz, " * n for n in (12, 30, 45))]
COLOURS = ["red", "green", "blue", "dark grey", "Ñ"]
SCHEMAS = [
    {"team": ["billing", "support"], "urgent": ["yes", "no"], "only": ["one"]},
    {"tags": {"labels": COLOURS, "multi_label": True}},
    {"tags": {"labels": COLOURS, "multi_label": True, "cls_threshold": 0.1, "top_k": 3}},
    {"tags": {"labels": COLOURS, "multi_label": True, "cls_threshold": 1}},
    {
        "tags": {
            "labels": COLOURS,
            "multi_label": True,
            "class_act": "softmax",
            "cls_threshold": 0.2,
        }
    },
    {"one": {"labels": COLOURS, "class_act": "sigmoid", "top_k": 2}},
    {"harm": {"safe": "fine", "unsafe": "not fine"}},
    {"when": {"labels": ["now", "later"], "prompt": "When?", "examples": [("Fire!", "now")]}},
]


def assert_results(found, wanted, tolerance=2e-5):
    """`wanted` is what gliner2 gives with confidences: a label, or a list of them, by task."""
    for decisions, results in zip(found, wanted, strict=True):
        assert list(decisions) == list(results)
        for decision, result in zip(decisions.values(), results.values(), strict=True):
            chosen = result if isinstance(result, list) else [result]
            assert decision.labels == [entry["label"] for entry in chosen]
            assert decision.label == max(chosen, key=lambda entry: entry["confidence"])["label"]
            for entry in chosen:
                assert abs(decision.scores[entry["label"]] - entry["confidence"]) < tolerance


@pytest.fixture(scope="module")
def package(sources):
    model = gliner2.AutoExtractor.from_pretrained(str(sources["decide"]))
    return lambda texts, tasks: model.batch_classify_text(texts, tasks, include_confidence=True)


@pytest.mark.parametrize("tasks", SCHEMAS)
def test_results_are_the_packages(client, package, tasks):
    assert_results(client.decide("decide", TEXTS, tasks), package(TEXTS, tasks))


def test_the_checkpoint_is_far_from_uniform(client):
    found = client.decide("decide", TEXTS, {"colour": COLOURS})
    assert max(max(answer["colour"].scores.values()) for answer in found) > 0.5
    assert len({answer["colour"].label for answer in found}) > 1


def test_callers_with_different_schemas_share_a_batch(repository, package, monkeypatch):
    folder, tiles = Repository(repository).require("decide"), []
    runner = engines.get("openvino").RequestRunner
    run = runner.run
    rng = random.Random(0)
    calls = [([rng.choice(TEXTS[:3])], rng.choice(SCHEMAS)) for _ in range(200)]
    with local.load(folder, Manifest.read(folder).deployment) as caller:
        monkeypatch.setattr(runner, "run", lambda self, tile: tiles.append(tile) or run(self, tile))
        with ThreadPoolExecutor(32) as callers:
            found = list(callers.map(lambda call: caller.decide("decide", *call), calls))
    for call, answer in zip(calls, found, strict=True):
        assert_results(answer, package(*call))
    # A row starts with its first task's name.
    assert any(len({*map(tuple, tile["token_ids"][:, :8])}) > 1 for tile in tiles)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (COLOURS, {}),
        (["alone"], {}),
        ({"labels": COLOURS, "multi_label": True}, {"multi_label": True}),
        ({"labels": COLOURS, "prompt": "{0.x} is {}"}, {"hypothesis_template": "{{0.x}} is {}"}),
        ({"r": "a red one", "g": "a {} one"}, {"candidate_labels": ["a red one", "a {} one"]}),
    ],
)
def test_nli_scores_are_the_pipelines(client, sources, task, options):
    pipeline = transformers.pipeline("zero-shot-classification", str(sources["nli"]))
    labels = task.get("labels") if isinstance(task, dict) else task
    options = {"candidate_labels": labels, **options}
    found = client.decide("nli", TEXTS[1:], {"other": ["x", "y"], "task": task}, truncate=True)
    for answer, wanted in zip(found, pipeline(TEXTS[1:], **options), strict=True):
        scores = dict(zip(wanted["labels"], wanted["scores"], strict=True))
        ordered = [scores[label] for label in options["candidate_labels"]]
        np.testing.assert_allclose(list(answer["task"].scores.values()), ordered, atol=2e-5)


def test_labels_may_come_in_any_ordered_collection(client):
    wanted = client.decide("decide", ["text"], {"t": COLOURS})
    kinds = Enum("Kinds", {label: label for label in COLOURS}, type=str)
    for labels in (np.array(COLOURS), dict.fromkeys(COLOURS).keys(), kinds):
        assert client.decide("decide", ["text"], {"t": labels}) == wanted
    with pytest.raises(InvalidRequest, match="it must be a list"):
        client.decide("decide", ["text"], {"t": set(COLOURS)})


def many(count):
    return [f"{index}" for index in range(count)]


BAD_TASKS = [
    ({}, "tasks is {}; it must give each task's labels"),
    (["a", "b"], "tasks is .*; it must give each task's labels"),
    ({"t": []}, r"tasks\['t'\] has no labels"),
    ({"t": {"label": ["a"]}}, "unknown option 'label'"),
    ({"t": {"a": None}}, "The description of the label 'a' .* must be a string"),
    ({"t": "a,b"}, "has labels 'a,b'; it must be a list"),
    ({"t": ["a", "b", "a"]}, "repeats the label 'a'"),
    ({"t": ["a", " "]}, r"A label of tasks\['t'\] is blank"),
    ({"t": ["a", 2]}, "is of type int; it must be a string"),
    ({"t": ["a\ud800"]}, "is not valid UTF-8"),
    ({"": ["a"]}, "A task's name is blank"),
    ({"t": many(200), "u": many(57)}, "257 labels in all; the limit is 256"),
    *(
        ({"t": {"labels": ["a"], "threshold": value}}, "has threshold .*; it must be from 0 to 1")
        for value in (-0.1, 1.5, float("nan"), "0.5", True)
    ),
    ({"t": {"labels": ["a"], "top_k": 0}}, "has top_k 0; it must be a whole number from 1"),
    ({"t": {"labels": ["a"], "multi_label": "no"}}, "it must be true or false"),
    ({"t": {"labels": ["a"], "multilabel": True}}, "unknown option 'multilabel'; the options are"),
    (
        {"t": {"labels": ["a"], "threshold": 0.1, "cls_threshold": 0.2}},
        "has both threshold and cls_threshold",
    ),
    ({"t": {"labels": ["a"], "examples": ["ab"]}}, r"a list of \[text, label\] pairs"),
    ({"t": {"labels": ["a"], "prompt": "x" * 300_000}}, "over 262,144 bytes"),
    ({"x": {"labels": ["a"], "prompt": "y"}, "x: y": ["b"]}, r"collides with tasks\['x: y'\]"),
]


def stock_call(server, model, written, texts=(b"text",)):
    inputs = [
        triton.InferInput(name, [len(items)], "BYTES").set_data_from_numpy(np.array(items, object))
        for name, items in {"texts": texts, "tasks": [written]}.items()
    ]
    with triton.InferenceServerClient(server.address) as stock:
        return stock.infer(model, inputs)


@pytest.mark.parametrize(("tasks", "message"), BAD_TASKS, ids=range(len(BAD_TASKS)))
def test_bad_tasks_are_refused_by_the_client_and_by_the_server(client, server, tasks, message):
    with pytest.raises(InvalidRequest, match=message):
        client.decide("decide", ["text"], tasks)
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
        stock_call(server, "decide", json.dumps(tasks).encode())
    assert stock_call(server, "decide", b'{"t": ["a", "b"]}').as_numpy("chosen").sum() == 1


@pytest.mark.parametrize(
    ("model", "written", "message"),
    [
        ("decide", b'{"t": ["a"], "t": ["b"]}', "tasks repeats the name 't'"),
        ("decide", b'{"t": ["\xff"]}', "tasks is not JSON in UTF-8"),
        ("decide", b"[" * 100_000, "tasks nests over 32 levels deep"),
        (
            "decide",
            json.dumps({"t": many(200)}).encode(),
            r"tasks take \d+ tokens; the limit is 512",
        ),
        ("nli", b'{"t": {"labels": ["a"], "prompt": "Why?"}}', "needs one {} where the label goes"),
        ("nli", b'{"t": {"labels": ["a"], "examples": [["x", "a"]]}}', "has examples"),
        ("nli", json.dumps({"t": ["word " * 90]}).encode(), "The hypothesis .* has 10. tokens"),
    ],
    ids=range(7),
)
def test_what_only_the_server_can_refuse(server, model, written, message):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
        stock_call(server, model, written)


def test_nli_pairs_are_bounded_and_the_client_stays_within_them(client, server):
    tasks = {"t": many(100)}
    with pytest.raises(InferenceServerException, match="5,000 pairs; the limit is 4,096"):
        stock_call(server, "nli", json.dumps(tasks).encode(), [b""] * 50)
    assert len(client.decide("nli", [""] * 50, tasks)) == 50


def test_the_command_gives_the_clients_answers(client, server, tmp_path):
    (tmp_path / "tasks.json").write_text(json.dumps(SCHEMAS[-1]), "utf-8-sig")
    flags = ["--task", 'team=a, "b, c"', "--multi", "tags=x,y,z", "--threshold", 0, "--top-k", 2]
    call = ["decide", "decide", "--address", server.address]
    done = slipway(*call, *flags, "--tasks", tmp_path / "tasks.json", "--json", input="one\ntwo\n")
    tags = {"labels": ["x", "y", "z"], "multi_label": True, "threshold": 0, "top_k": 2}
    tasks = {**SCHEMAS[-1], "team": ["a", "b, c"], "tags": tags}
    wanted = client.decide("decide", ["one", "two"], tasks)
    for line, decisions in zip(done.stdout.splitlines(), wanted, strict=True):
        for name, printed in json.loads(line)["tasks"].items():
            assert printed["labels"] == decisions[name].labels
            assert printed["scores"] == pytest.approx(decisions[name].scores, abs=1e-5)
    assert slipway(*call, "hi", "--task", "\x1b[2J=a,b").stdout.startswith(" [2J: ")
    for bad, message in [
        ([], "Give tasks"),
        (["--task", "t=a", "b"], "has one label"),
        (["--task", "a,b"], "NAME=LABEL,LABEL"),
        (["--task", "t=a,b", "--multi", "t=b"], "Two tasks are named 't'"),
        (["--task", "t=a,b", "--threshold", 0.2], "apply to --multi"),
        (["--task", "t=a,b", "word " * 600], "Text 2 has 6"),
    ]:
        assert message in refusal(*call, "text", *bad)


def test_windows_hold_the_contract_and_the_smallest_runs(build, sources, package, tmp_path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter")
    build(sources["decide"], "--repo", tmp_path, "--engine", "litert")
    folder = Repository(tmp_path).require("decide")
    for size in (128, 256, 512):
        graph = interpreter.Interpreter(model_path=str(folder / f"window{size}.tflite"))
        signature = graph.get_signature_runner()
        tensors = signature.get_input_details() | signature.get_output_details()
        assert {name: (t["shape"].tolist(), t["dtype"]) for name, t in tensors.items()} == {
            "inputs_embeds": ([1, size, checkpoints.WIDTH], np.float32),
            "attention_mask": ([1, size], np.float32),
            "label_routing": ([1, 32, size], np.float32),
            "logits": ([1, 1, 1, 32], np.float32),
        }
        halves = [t["shape"] for t in graph.get_tensor_details() if t["dtype"] == np.float16]
        assert len(halves) >= 12
        assert size not in np.concatenate(halves), "only weights may be fp16"

    runner, sizes = engines.get("litert").SignatureRunner, []
    run = runner.run

    def watched(self, window):
        sizes.append(window["attention_mask"].shape[1])
        return run(self, window)

    deployment = Manifest.read(folder).deployment
    with pytest.MonkeyPatch.context() as patch, local.load(folder, deployment) as caller:
        patch.setattr(runner, "run", watched)
        for tokens in (128, 129, 256, 257, 512):
            caller.decide("decide", ["word " * (tokens - 13)], {"a": ["word", "a"]})
    assert sizes == [128, 256, 256, 512, 512]

    with launcher.serve(tmp_path) as server, Client(server.address) as client:
        for tasks in [SCHEMAS[0], {"t": many(32)}]:
            found = client.decide("decide", TEXTS, tasks)
            assert_results(found, package(TEXTS, tasks), tolerance=0.01)
        with pytest.raises(InvalidRequest, match="33 labels in all; this model's windows hold 32"):
            client.decide("decide", ["text"], {"t": many(33)})


def test_the_gate_asks_about_close_calls(repository):
    def doubt(label):
        probes = gate.read(Repository(repository).require("nli") / gate.FILE_NAME)
        answers = [a for probe in probes if label in probe.label for a in probe.expected]
        return np.median([min(scores.values()) for answer in answers for scores in answer.values()])

    assert doubt("close calls") > max(0.45, doubt("mixed batch"))


def test_own_samples_and_a_longer_limit(build, sources, package, tmp_path):
    rows = [{"text": "a", "tasks": SCHEMAS[2]}, {"text": "b"}, {"text": "c " * 200}]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = ["--samples", tmp_path / "own.jsonl", "--max-tokens", 1300, *QUICK]
    build(sources["decide"], "--repo", tmp_path / "models", *options)
    folder, texts = Repository(tmp_path / "models").require("decide"), ["word xyz, " * 170]
    with local.load(folder, Manifest.read(folder).deployment) as caller:
        assert_results(caller.decide("decide", texts, SCHEMAS[0]), package(texts, SCHEMAS[0]))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("classify", ["--task", "decide"], "is neither"),
        ("nli", ["--engine", "litert"], "litert runs only GLiNER2 checkpoints"),
        ("decide", ["--engine", "litert", "--max-tokens", 600], "widest window holds 512"),
        ("decide", ["--max-tokens", 8], "too few for a task and a text"),
    ],
)
def test_builds_that_cannot_work_say_why(build, sources, tmp_path, source, options, message):
    with pytest.raises(SlipwayError, match=message):
        build(sources[source], "--repo", tmp_path, *options)


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(build, sources, tmp_path, file):
    """With no vocabulary, the reference reads every word as unknown too, and the gate passes."""
    folder = shutil.copytree(sources["decide"], tmp_path / "source")
    (folder / file).unlink()
    with pytest.raises(SlipwayError, match=f"lacks its .*{file}"):
        build(folder, "--repo", tmp_path / "models", *QUICK)


def test_an_encoders_own_code_is_not_run(build, sources, tmp_path):
    folder = shutil.copytree(sources["decide"], tmp_path / "source")
    file = folder / "encoder_config" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": {"AutoModel": "m.M"}}))
    with pytest.raises(SlipwayError, match="runs no checkpoint's code"):
        build(folder, "--repo", tmp_path / "models")


@pytest.mark.hub
def test_published_deberta_weights_route_real_tickets(build, tmp_path):
    options = ["--name", "router", "--max-tokens", 256, *QUICK]
    build(checkpoints.PUBLISHED_DEBERTA, "--repo", tmp_path, *options)
    folder = Repository(tmp_path).require("router")
    manifest = Manifest.read(folder)
    assert (manifest.graph, manifest.served_verdict.error < 1e-4) == ("tuned deberta-v2", True)
    texts = ["The striker scored twice in the final.", "Simmer the onions in butter."]
    with local.load(folder, manifest.deployment) as caller:
        found = caller.decide("router", texts, {"topic": ["cooking", "sport", "politics"]})
    assert [answer["topic"].label for answer in found] == ["sport", "cooking"]
