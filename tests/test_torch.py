"""The torch engine. What is marked `gpu` needs a card but no Triton, and runs with --noconftest."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import checkpoints
import decoders
import songs
from encoders import CASES
from slipway import SlipwayError
from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_backend.decoder import groups
from slipway_backend.decoder.step import Chunk, Step
from slipway_backend.manifest import Deployment, Manifest
from slipway_backend.networks import replays
from slipway_backend.networks.traced import Call, Traced
from slipway_backend.networks.traced_on_torch import TracedRunner
from slipway_backend.networks.weights_file import DESCRIPTION_KEY
from slipway_build import gate, local, tasks, workspace
from slipway_build.build import unserved
from slipway_build.recipe import Recipe
from slipway_build.repository import Repository
from slipway_build.source import Source

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
on_card = [pytest.mark.gpu, needs_card]
on_both = pytest.mark.parametrize(
    "gpu", [pytest.param(None, id="cpu"), pytest.param(0, id="card", marks=on_card)]
)
# Tracing is slow, so without a card there is one of each kind.
ON_CPU = [
    *("embed tuned roberta", "embed stock modernbert", "embed tuned mpnet"),
    *("decide tuned deberta-v2", "rerank tuned xlm-roberta"),
]


def verdicts(case, work, gpu, precisions):
    """Tiles are a GPU's, on either device."""
    source = Source("checkpoint", CASES[case](work / "checkpoint"), None)
    task = tasks.get(name := tasks.detect(source))
    checkpoint = task.load(source, Recipe(source="checkpoint", target="gpu", engine="torch"))
    samples = tasks.Samples.split(task.read_samples(task.BUNDLED_SAMPLES))
    probes = checkpoint.probes(samples.gate[::8], "samples")
    for choice, variant in checkpoint.export(
        work, [tasks.Choice("torch", own) for own in precisions]
    ).items():
        assert not isinstance(variant, str), variant
        settings = checkpoint.settings() | variant.settings
        fields = {"graphs": variant.graphs, "f32_graphs": {}, "settings": settings, "gpu": gpu}
        with local.load(work, Deployment(task=name, **choice._asdict(), **fields)) as caller:
            yield gate.run(caller, "model", name, probes, checkpoint.limit)


@pytest.mark.parametrize(
    ("case", "gpu"),
    [*((case, None) for case in ON_CPU), *(pytest.param(case, 0, marks=on_card) for case in CASES)],
)
def test_encoders_match_their_reference(case, gpu, tmp_path, monkeypatch):
    def run_on_no_device_too(runner, inputs):
        if gpu is None and runner not in seen:
            seen.add(runner)
            # As on a card, a tensor left on the CPU or a value read back would fail here.
            weights = {name: own.to("meta") for name, own in runner._weights.items()}
            given = (torch.tensor(inputs[name], device="meta") for name in runner._graph.inputs)
            assert (
                TracedRunner(runner._graph, weights, torch.device("meta"))._compute(*given).is_meta
            )
        return run(runner, inputs)

    run, seen = TracedRunner.run, set()
    monkeypatch.setattr(TracedRunner, "run", run_on_no_device_too)
    exact, half = verdicts(case, tmp_path, gpu, ["f32", "bf16"])
    assert exact.failure is None
    assert exact.error < (1e-8 if case.startswith("embed") else 2e-5)
    assert 10 * exact.error < half.error < (2e-3 if case.startswith("embed") else 0.2)


def test_tiles_come_in_few_shapes_and_a_recording_serves_all_of_one(tmp_path, monkeypatch):
    monkeypatch.setattr(replays, "_recorder", decoders.traced_recorder(recorded := []))
    (verdict,) = verdicts("embed tuned bert", tmp_path, None, ["f32"])
    assert verdict.error < 1e-8 and 1 < len(recorded) < 16


@pytest.mark.parametrize("task", ["embed", "tensor"])
def test_a_build_passes_through_triton(build, sources, tmp_path, task):
    source, options = sources[task], ["--precision", "f32"]
    if task == "tensor":
        checkpoints.image_classifier(tmp_path)
        source, options = tmp_path / "vit", ["--samples", tmp_path / "private-photos"]
    build(source, "--repo", tmp_path / "models", "--name", "m", "--engine", "torch", *options)
    folder = Repository(tmp_path / "models").require("m")
    assert Manifest.read(folder).served_verdict.failure is None
    assert [*folder.glob("*.traced")] and not [*folder.glob("*.onnx")]


def test_an_onnx_file_is_refused(build, sources, tmp_path):
    with pytest.raises(SlipwayError, match="torch runs only PyTorch checkpoints"):
        build(sources["tensor"], "--repo", tmp_path / "models", "--engine", "torch")


@pytest.mark.parametrize("operator", ["print", "aten.from_file.default", "aten.add.op", "a.b.c"])
def test_a_graph_can_name_only_operators_on_tensors(tmp_path, operator):
    call = Call(result="y", operator=operator, args=[], kwargs={}, frees=[])
    graph = Traced(inputs=[], calls=[call], output="y")
    save_file({"w": torch.ones(1)}, tmp_path / "graph", {DESCRIPTION_KEY: graph.model_dump_json()})
    with pytest.raises(SlipwayError, match="has no operator"):
        engines.get("torch").load(tmp_path / "graph", "f32", Threads.fit(1), None)


@on_both
def test_threads_share_recordings_and_shapes_past_the_last_run_plainly(gpu, monkeypatch):
    monkeypatch.setattr(replays, "MOST_RECORDINGS", 5)
    if gpu is None:
        monkeypatch.setattr(replays, "_recorder", decoders.traced_recorder([]))
    device = torch.device("cpu" if gpu is None else "cuda")
    runner = replays.Replays(lambda x, order: (x @ x.T)[order], device, torch.float32)

    def check(seed):
        rng = np.random.default_rng(seed)
        x = rng.integers(9, size=(rng.integers(2, 10), 64)).astype("f")
        order = rng.permutation(len(x))
        return runner.replay(x, order), (x @ x.T)[order]

    with ThreadPoolExecutor(1 if gpu is None else 4) as pool:
        assert all(np.array_equal(*pair) for pair in list(pool.map(check, range(400))))


@pytest.mark.parametrize(
    ("kind", "precision", "gpu"),
    [
        ("qwen2", "f32", None),
        *(
            pytest.param(kind, precision, 0, marks=on_card)
            for kind in decoders.KINDS
            for precision in ("f32", "f16", "bf16", "int8")
        ),
    ],
)
def test_padded_steps_match_transformers(tmp_path, monkeypatch, kind, precision, gpu):
    if gpu is None:
        monkeypatch.setattr(replays, "_recorder", decoders.traced_recorder([]))
        monkeypatch.setattr(groups, "MOST_COPIED_BLOCKS", 16)
    model, rng = decoders.save(tmp_path, kind), random.Random(0)
    runner, free = decoders.runner(tmp_path, "torch", precision, blocks=16, gpu=gpu), [*range(16)]
    rotary = runner.architecture.rotary
    sequences = [rng.choices(range(decoders.VOCABULARY), k=k) for k in (125, 37, 5, 64)]
    found = [[] for _ in sequences]
    while unfinished := [n for n, ids in enumerate(sequences) if len(found[n]) < len(ids)]:
        chunks = []
        for n in unfinished:
            past, is_long = len(found[n]), rotary.is_long(len(sequences[n]))
            ids = sequences[n][past:][: rng.choice((1, 1, 1, 1, 2, 19, 70))]
            chunks.append(Chunk(ids, past, free[n::4], len(ids), is_long))
        rows = iter(runner.run(Step.of(chunks, rotary)._asdict())["logits"])
        for n, chunk in zip(unfinished, chunks, strict=True):
            found[n] += [next(rows) for _ in chunk.ids]
    errors = abs(np.vstack(found) - np.vstack([decoders.logits(model, ids) for ids in sequences]))
    assert errors.max() < 5e-4 if precision == "f32" else np.median(errors) < 0.1


@pytest.mark.gpu
@needs_card
@pytest.mark.parametrize(
    "task", ["embed", "rerank", "classify", "decide", "tensor", "generate", "music"]
)
def test_every_task_builds_under_the_gate_on_a_card(tmp_path, monkeypatch, task):
    monkeypatch.setenv("SLIPWAY_CACHE", str(tmp_path / "cache"))
    source, samples = songs.CHECKPOINT, None
    if task == "tensor":
        checkpoints.image_classifier(tmp_path)
        source, samples = tmp_path / "vit", str(tmp_path / "private-photos")
    elif task != "music":
        source = {
            "embed": checkpoints.embedder,
            "rerank": checkpoints.ranker,
            "classify": checkpoints.classifier,
            "decide": checkpoints.extractor,
            "generate": decoders.chat_model,
        }[task](tmp_path / "source")
    recipe = Recipe(source=str(source), samples=samples, engine="torch", target="gpu")
    with workspace.scratch() as work:
        manifest = Manifest.read(unserved(Repository(tmp_path), "m", recipe, work))
    assert manifest.deployment.gpu == 0
    assert all(tried.verdict and tried.verdict.error is not None for tried in manifest.candidates)
