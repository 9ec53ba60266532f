"""The split layout and the GPU target: native configs, their parts, and TensorRT's view of them."""

import os
import shutil
import site
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest
import tritonclient.grpc as triton

import ocr_pages
from harness import QUICK, SPLIT_TASKS, ready_address, refusal, running, slipway, snapshot
from onnx_graphs import WORDS_SHAPE, normal, words_inputs, write
from slipway import Client, SlipwayError, wire
from slipway_backend import engines, gpu
from slipway_backend.manifest import Manifest
from slipway_build import launcher, lowering, tasks, triton_config
from slipway_build.gpu import plans
from slipway_build.recipe import Recipe
from slipway_build.repository import Repository
from slipway_build.source import of_recipe

SPLIT = ["--name", "embed", "--layout", "split", *QUICK]
has_card = bool(gpu.devices())


def folders(root):
    return Repository(root).models()


def test_native_models_are_bounded_and_warmed(repository):
    assert triton_config.parts(triton_config.read(repository / "embed-split")) == {
        "encoder": "embed-split.encoder.v1"
    }
    assert not (repository / "tensor-split" / "1" / "model.py").exists()
    for name, rows in {"embed-split.encoder.v1": 0, "tensor-split": 16}.items():
        config = triton_config.read(repository / name)
        assert (config.platform, config.max_batch_size) == ("onnxruntime_onnx", rows)
        assert config.dynamic_batching.default_queue_policy.max_queue_size == 128
        assert len(config.model_warmup) == 1
        assert (repository / name / "1" / "model.onnx").is_file()


@pytest.mark.parametrize("layout", ["fused", "split"])
def test_a_full_queue_refuses_at_once_and_recovers(build, tmp_path, layout):
    text = """(float[600,600] x) => (float[1,1] y) {
        a = MatMul(x, x) b = MatMul(a, x) c = MatMul(b, x) y = ReduceMax(c) }"""
    write(tmp_path / "slow.onnx", text)
    (tmp_path / "models").mkdir()
    recipe = f'source = "../slow.onnx"\nlayout = "{layout}"\nqueue_requests = 2\nstreams = 1\n'
    (tmp_path / "models" / "slow.toml").write_text(recipe)
    build("--repo", tmp_path / "models")
    x = triton.InferInput("x", [600, 600], "FP32").set_data_from_numpy(normal(600, 600))
    with launcher.serve(tmp_path / "models") as server, Client(server.address) as client:
        with triton.InferenceServerClient(server.address) as stock:
            outcomes = SimpleQueue()
            for _ in range(80):
                stock.async_infer("slow", [x], lambda result, error: outcomes.put(error))
            errors = [outcomes.get(timeout=60) for _ in range(80)]
        assert None in errors and any(errors)
        assert all(wire.QUEUE_FULL in str(error) for error in errors if error)
        assert client.infer("slow", {"x": normal(600, 600)})["y"] > 0


def test_parts_follow_their_model(build, sources, tmp_path, capsys):
    root = tmp_path / "models"
    build(sources["embed"], "--repo", root, *SPLIT)
    (root / "embed").rename(root / "kept")
    build("--repo", root)
    assert folders(root) == ["embed", "embed.encoder.v1", "embed.encoder.v2", "kept"]
    (root / "embed.encoder.v2" / "1" / "model.onnx").write_bytes(b"")
    build("--repo", root)
    assert "its model.onnx is damaged" in capsys.readouterr().err
    assert folders(root) == ["embed", "embed.encoder.v1", "embed.encoder.v3", "kept"]
    with launcher.serve(root) as server, Client(server.address) as client:
        np.testing.assert_array_equal(client.embed("kept", ["a"]), client.embed("embed", ["a"]))
    with pytest.raises(SlipwayError, match="Pass another --name"):
        build(sources["embed"], "--repo", root, "--name", "embed.encoder.v3")
    shutil.rmtree(root / "kept")
    build("--repo", root, "--name", "embed", "--layout", "fused")
    assert folders(root) == ["embed"]


@pytest.mark.skipif("int8" not in engines.get("onnxruntime").precisions(None), reason="no int8")
def test_two_graphs_that_share_weights_are_two_whole_models(build, sources, tmp_path):
    build(sources["embed"], "--repo", tmp_path, *SPLIT, "--precision", "int8")
    assert folders(tmp_path) == ["embed", "embed.encoder.v1", "embed.exact_encoder.v1"]


def test_a_failed_publish_leaves_no_part(repository, tmp_path, monkeypatch):
    built = shutil.copytree(repository / "embed-split" / "1", tmp_path / "built")
    shutil.copytree(repository / "embed-split.encoder.v1" / "1", built / "encoder")
    root = Repository(tmp_path / "models")
    root.publish("embed", built)
    before, replace = snapshot(root.root), Path.replace

    def fail_on_the_front(staged, target):
        return replace(staged, "/" if target == root.root / "embed" / "config.pbtxt" else target)

    monkeypatch.setattr(Path, "replace", fail_on_the_front)
    with pytest.raises(OSError):
        root.publish("embed", built)
    assert snapshot(root.root) == before


@pytest.mark.skipif(has_card, reason="this machine has a GPU")
def test_a_gpu_target_without_a_gpu_says_what_to_run_where(sources, tmp_path):
    message = refusal("build", sources["tensor"], "--repo", tmp_path / "models", "--target", "gpu")
    assert "On a machine with the GPU that will serve it" in message
    assert not (tmp_path / "models").exists()


def options_for(task, tmp_path):
    if task == "ocr":
        return {"parts": {role: str(file) for role, file in ocr_pages.PARTS.items()}}
    if task != "tensor":
        return {"tolerance": 0.2}  # so that some layers go to int8
    np.savez(tmp_path / "samples.npz", **words_inputs(20, 8))
    return {"shapes": {"ids": "1x8:16x8:256x8"}, "samples": str(tmp_path / "samples.npz")}


@pytest.mark.parametrize("task", SPLIT_TASKS)
def test_tensorrt_builds_every_graph_and_the_config_agrees(task, sources, tmp_path, monkeypatch):
    """Through TensorRT-RTX, whose plans only its own runtime could run."""
    rtx = pytest.importorskip("tensorrt_rtx")
    networks = {}

    def write_plan(graph, precision, profiles, device, plan, timings):
        plan.write_bytes(plans.build(rtx, graph, profiles, None))
        networks[plan.name] = plans.describe(rtx, graph), len(profiles)

    monkeypatch.setattr(plans, "write", write_plan)
    monkeypatch.setattr(lowering, "_tensorrt_specs", lambda graph, _: plans.describe(rtx, graph))
    monkeypatch.setattr(lowering.worker, "call", lambda function, *given: function(*given))
    named = str(sources[task]) if task in sources else None
    recipe = Recipe(source=named, target="gpu", **options_for(task, tmp_path))
    choices = [tasks.Choice("tensorrt", precision) for precision in ("f32", "f16", "bf16", "int8")]
    source = of_recipe(recipe, tmp_path)
    with closing(tasks.get(task).load(source, recipe)) as checkpoint:
        variants = checkpoint.export(tmp_path, choices)
        lower = lowering.Lowering(tmp_path, task, checkpoint.settings(), recipe)
    for choice, variant in variants.items():
        deployment = lower.deployment(choice, variant)
        for role, plan in deployment.graphs.items():
            (tmp_path / "config.pbtxt").write_text(triton_config.render_part("m", deployment, role))
            config = triton_config.read(tmp_path)
            (inputs, outputs), profiles = networks[plan]
            batch = (-1,) * bool(config.max_batch_size)
            for listed, specs in ((config.input, inputs), (config.output, outputs)):
                assert [(t.name, (*batch, *t.dims)) for t in listed] == [
                    (spec.name, spec.dims) for spec in specs
                ]
            assert (config.platform, config.default_model_filename) == (
                "tensorrt_plan",
                "model.plan",
            )
            assert profiles > 1
            assert config.instance_group[0].profile == [str(index) for index in range(profiles)]
            assert len(config.model_warmup) == profiles
            assert config.optimization.cuda.graphs == (task == "tensor")
            assert config.max_batch_size == (256 if task == "tensor" else 0)
    if not has_card:
        # Triton checks all of a config before it looks for the devices.
        (tmp_path / "models" / "m" / "1").mkdir(parents=True)
        config.parameters.clear()  # a part is served only with its owner
        (tmp_path / "models" / "m" / "config.pbtxt").write_text(str(config))
        log = []
        with pytest.raises(SlipwayError), launcher.serve(tmp_path / "models", on_log=log.append):
            pass
        assert any("unsupported gpu id 0" in line for line in log), log


@pytest.fixture(scope="module")
def mocked(tmp_path_factory):
    """The command, in an environment that is this one with the mock GPU before it.

    Triton's Python ignores PYTHONPATH.
    """
    pytest.importorskip("tensorrt_rtx")
    folder = tmp_path_factory.mktemp("mocked")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    added = "; ".join(f"site.addsitedir({path!r})" for path in site.getsitepackages())
    (packages,) = folder.glob("lib/*/site-packages")
    mock = Path(__file__).parent / "simulated_gpu"
    (packages / "mock.pth").write_text(f"{mock}\nimport site; {added}\n")
    return [folder / "bin" / "python", "-m", "slipway_build"]


@pytest.mark.parametrize("task", ["rerank", "tensor"])
def test_a_whole_gpu_build_on_the_mock(mocked, sources, tmp_path, task):
    repo, options = ["--repo", tmp_path / "models"], WORDS_SHAPE * (task == "tensor")
    on_gpu = ["--target", "gpu", "--layout", "fused", "--precision", "f32"]
    slipway("build", sources[task], *repo, *on_gpu, *options, command=mocked)
    deployment = Manifest.read(Repository(tmp_path / "models").require(task)).deployment
    assert (deployment.engine, deployment.gpu) == ("tensorrt", 0)
    with running("serve", *repo, "--port", 0, command=mocked) as server:
        slipway("verify", task, *repo, "--address", ready_address(server))
    env = {**os.environ, "MOCK_GPU_NAME": "Other GPU"}
    message = refusal("serve", *repo, "--port", 0, command=mocked, env=env)
    assert "on Mock GPU" in message and "on Other GPU" in message
    assert "GPUs are 0 (Mock GPU)" in refusal(
        "build", *repo, "--name", task, "--device", 3, command=mocked
    )


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["fused", "split"])
@pytest.mark.parametrize("engine", ["tensorrt", "onnxruntime"])
@pytest.mark.parametrize("task", SPLIT_TASKS)
def test_every_task_passes_the_gate_on_a_card(build, sources, tmp_path, task, engine, layout):
    if not has_card or not engines.version(engine) or not engines.get(engine).precisions(0):
        pytest.skip(f"needs an NVIDIA GPU that {engine} can use")
    root, options = tmp_path / "models", WORDS_SHAPE * (task == "tensor")
    on_gpu = ["--target", "gpu", "--engine", engine, "--layout", layout]
    source = ocr_pages.flags(ocr_pages.PARTS) if task == "ocr" else [sources[task]]
    build(*source, "--repo", root, *on_gpu, *options)
    with launcher.serve(root) as server:
        slipway("verify", task, "--repo", root, "--address", server.address)
