"""Every architecture, pooling and precision, on both engines, against the makers' libraries."""

import os
import re

import onnx
import pytest

import checkpoints
from checkpoints import embedder
from encoders import CASES
from harness import slipway
from slipway import SlipwayError
from slipway_backend import cpu, engines
from slipway_backend.manifest import Deployment, Manifest
from slipway_build import gate, launcher, local, tasks
from slipway_build.recipe import Recipe
from slipway_build.repository import Repository
from slipway_build.source import Source

needs_int8 = pytest.mark.skipif(not cpu.has_int8(), reason="this CPU has no 8-bit products")
needs_bf16 = pytest.mark.skipif(
    "bf16" not in engines.get("openvino").precisions(None), reason="no bf16 here"
)


def verdicts(folder, work, precision, tolerance=None):
    """The checkpoint's task and graph, and the gate's verdict on each engine."""
    source = Source("checkpoint", folder, None)
    name = tasks.detect(source)
    task = tasks.get(name)
    samples = tasks.Samples.split(task.read_samples(task.BUNDLED_SAMPLES))
    checkpoint = task.load(source, Recipe(source="checkpoint", tolerance=tolerance))
    probes = checkpoint.probes(samples.gate[::4], "samples")
    choices = [tasks.Choice(engine, precision) for engine in ("onnxruntime", "openvino")]
    found = []
    for (engine, _), variant in checkpoint.export(work, choices).items():
        deployment = Deployment(
            task=name,
            engine=engine,
            precision=precision,
            graphs=variant.graphs,
            f32_graphs=variant.f32_graphs,
            settings=checkpoint.settings(),
        )
        with local.load(work, deployment) as caller:
            found.append(gate.run(caller, "model", name, probes, checkpoint.limit))
    return f"{name} {checkpoint.graph}", found


@pytest.mark.parametrize("case", CASES)
def test_f32_matches_the_reference(case, tmp_path):
    described, found = verdicts(CASES[case](tmp_path / "checkpoint"), tmp_path, "f32")
    assert described == case
    for verdict in found:
        assert verdict.failure is None
        assert verdict.error < (1e-8 if case.startswith("embed") else 2e-5)
    model = onnx.load(tmp_path / "encoder.onnx", load_external_data=False)
    assert model.ir_version <= 10
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 21)]


@needs_int8
@pytest.mark.parametrize(
    "case", ["embed tuned mpnet", "rerank tuned xlm-roberta", "decide tuned deberta-v2"]
)
def test_int8_really_rounds_and_passes(case, tmp_path):
    _, found = verdicts(CASES[case](tmp_path / "checkpoint"), tmp_path, "int8")
    assert all(verdict.failure is None and verdict.error > 1e-6 for verdict in found), found
    nodes = onnx.load(tmp_path / "encoder.int8.onnx", load_external_data=False).graph.node
    assert sum(node.op_type == "DequantizeLinear" for node in nodes) >= 6


@needs_bf16
def test_a_cpu_without_the_precision_runs_in_f32(build, tmp_path):
    root = tmp_path / "models"
    build(checkpoints.embedder(tmp_path / "half"), "--repo", root, "--precision", "bf16")
    assert Manifest.read(Repository(root).require("half")).served_verdict.error > 1e-7
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "ONEDNN_MAX_CPU_ISA", "AVX2")
        with launcher.serve(root) as server:
            verdict = slipway(
                "verify", "half", "--repo", root, "--address", server.address, "--json"
            )
    assert gate.Verdict.model_validate_json(verdict.stdout).error < 1e-9


def test_a_cpu_without_int8_runs_the_plain_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "features", set)
    _, found = verdicts(embedder(tmp_path / "checkpoint"), tmp_path, "int8")
    assert all(verdict.error < 1e-8 for verdict in found)


def test_a_checkpoint_without_prompts_offers_none(tmp_path):
    source = Source("checkpoint", embedder(tmp_path), None)
    assert tasks.get("embed").load(source, Recipe(source="checkpoint")).settings()["prompts"] == {}


@needs_bf16
def test_a_heavy_model_stores_bf16_and_is_not_calibrated_unasked(build, tmp_path, monkeypatch):
    monkeypatch.setattr("slipway_build.text.checkpoint._HEAVY_PARAMETERS", 0)
    source = Source("checkpoint", CASES["decide tuned deberta-v2"](tmp_path / "heavy"), None)
    checkpoint = tasks.get("decide").load(source, Recipe(source="checkpoint"))
    (reason,) = checkpoint.export(tmp_path, [tasks.Choice("openvino", "int8")]).values()
    assert "only with --precision int8" in reason
    build(source.folder, "--repo", tmp_path / "models", "--precision", "bf16")
    folder = Repository(tmp_path / "models").require("heavy")
    manifest = Manifest.read(folder)
    assert manifest.deployment.graphs == {"encoder": "encoder.bf16.onnx"}
    assert manifest.served_verdict.error > 1e-5
    half, full = ((folder / f"encoder{kind}.onnx.data").stat().st_size for kind in (".bf16", ""))
    assert half < 0.6 * full


@needs_bf16
def test_bf16_that_fails_is_tried_in_the_products_only(build, tmp_path):
    with pytest.raises(SlipwayError, match="No candidate passed") as refusal:
        build(
            embedder(tmp_path / "e"),
            "--repo",
            tmp_path / "models",
            "--precision",
            "bf16",
            "--tolerance",
            1e-9,
        )
    everywhere, in_products = map(float, re.findall(r"cosine is (\S+);", str(refusal.value)))
    assert "bf16 (products only): failed the gate" in str(refusal.value)
    assert in_products != everywhere and in_products < 1e-4
