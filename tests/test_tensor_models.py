"""Models of every form go in, and the real Triton gives their sources' answers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import checkpoints
import paddle_models
from harness import QUICK, refusal, slipway, snapshot
from onnx_graphs import answers, assert_same, normal, write
from slipway import Client, InvalidRequest, SlipwayError
from slipway_backend import engines
from slipway_backend.manifest import Manifest
from slipway_build import launcher, triton_config
from slipway_build.repository import Repository

# A graph, its --shape flags, inputs, and whether its rows are independent.
GRAPHS = {
    "no-batch-axis": (
        "(float[T] wave) => (float[T] sums, float total) "
        "{ sums = CumSum(wave, first) total = ReduceSum<keepdims=0>(wave) }",
        ["wave=1:16:400"],
        {"wave": normal(37)},
        False,
    ),
    "batch-of-one": (
        "(float[1,8] x) => (float[1,8] y) { y = MatMul(x, w) }",
        [],
        {"x": normal(1, 8)},
        False,
    ),
    "shared-mean": (
        "(float[N,8] x) => (float[N,8] y) { m = ReduceMean(x, axis0) y = Sub(x, m) }",
        ["x=1x8:4x8:8x8"],
        {"x": normal(3, 8)},
        False,
    ),
    "scalars": (
        "(float[N,8] x, float gain, bool[N,8] keep) => (float[N,8] y) "
        "{ scaled = Mul(x, gain) y = Where(keep, scaled, x) }",
        ["x=1x8:2x8:4x8"],
        {"x": normal(3, 8), "gain": np.array(2.5, np.float32), "keep": normal(3, 8) > 0},
        False,
    ),
    "one-number-a-row": (
        "(int64[N] a) => (int64[N] b) { b = Mul(a, a) }",
        ["a=1:4:64"],
        {"a": np.array([3, -5, 2**31 - 1])},
        True,
    ),
    "even-sizes": (
        "(float[T] x) => (float[?,2] y) { y = Reshape(x, pairs) }",
        ["x=2:4:8"],
        {"x": normal(6)},
        False,
    ),
    "logarithm": (
        "(double[N,8] x) => (double[N,8] file) { file = Log(x) }",
        ["x=1x8:4x8:8x8"],
        {"x": np.full((2, 8), 1e-300)},
        True,
    ),
}
WEIGHTS = {"w": (8, 8), "first": np.array(0), "axis0": np.array([0]), "pairs": np.array([-1, 2])}
PADDLE = {"conv": [], "old": [], "pair": ["ids=1x2:2x6:4x12", "features=1x4:2x4:4x4"]}


def flags(shapes):
    return [part for shape in shapes for part in ("--shape", shape)]


def manifest(root, name):
    return Manifest.read(Repository(root).require(name))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tensor")


@pytest.fixture(scope="module")
def classifier(folder):
    return checkpoints.image_classifier(folder)


@pytest.fixture(scope="module")
def root(folder, build, classifier):
    root = folder / "models"
    for name, (text, shapes, *_) in GRAPHS.items():
        graph = write(folder / f"{name}.onnx", text, **WEIGHTS)
        build(graph, "--repo", root, *flags(shapes))
        build(graph, "--repo", root, *flags(shapes), "--layout", "split", "--name", f"{name}-split")
    for kind, shapes in PADDLE.items():
        source = paddle_models.save(folder / kind, kind).folder
        build(source, "--repo", root, *flags(shapes), *(["--engine", "paddle"] * (kind == "old")))
    build(folder / "vit", "--repo", root, "--samples", folder / "private-photos")
    return root


@pytest.fixture(scope="module")
def address(root):
    with launcher.serve(root) as server:
        yield server.address


@pytest.fixture
def client(address):
    with Client(address) as connected:
        yield connected


@pytest.mark.parametrize("suffix", ["", "-split"])
@pytest.mark.parametrize("name", GRAPHS)
def test_an_onnx_file_gives_its_own_answers_among_other_callers(client, folder, name, suffix):
    _, _, inputs, is_batched = GRAPHS[name]
    wanted = answers(folder / f"{name}.onnx", inputs)
    others = {key: array[::-1] if array.ndim else array for key, array in inputs.items()}
    with ThreadPoolExecutor(8) as callers:
        found = list(callers.map(lambda i: client.infer(name + suffix, i), [inputs, others] * 20))
    for outputs in found[::2]:
        assert_same(outputs, wanted)
    assert client.signature(name + suffix).batched == is_batched


def test_triton_batches_only_independent_rows(root):
    limits = {name: triton_config.read(root / f"{name}-split").max_batch_size for name in GRAPHS}
    assert {name: limit for name, limit in limits.items() if limit} == {"logarithm": 8}
    assert "changes with the other rows" in manifest(root, "shared-mean").notes["Batching"]


def test_an_engine_that_narrows_numbers_loses(root):
    for name, words in {"one-number-a-row": "past 32 bits", "logarithm": "FP64"}.items():
        lost = {(c.engine, c.precision): c.lost_because for c in manifest(root, name).candidates}
        assert words in lost["openvino", "f32"]


def test_without_samples_only_f32_is_tried(root):
    built = manifest(root, "batch-of-one")
    assert built.served_verdict.limit == 1e-4
    assert {c.precision for c in built.candidates if c.verdict} == {"f32"}


@pytest.mark.parametrize("kind", PADDLE)
def test_a_paddle_model_gives_paddles_eager_answers(client, root, tmp_path, kind):
    for inputs, wanted in paddle_models.save(tmp_path, kind).cases:
        found = client.infer(kind, inputs)
        assert_same(found, dict(zip(found, wanted, strict=True)))
    built = manifest(root, kind)
    assert built.reference.startswith("paddlepaddle")
    passed = {c.engine for c in built.candidates if c.verdict and not c.verdict.failure}
    assert passed == ({"paddle"} if kind == "old" else {"onnxruntime", "openvino", "paddle"})


def test_ranges_come_from_inference_yml(client):
    assert str(client.signature("conv").ranges["x"]) == "1x3x8x8:2x3x16x16:4x3x32x48"
    with pytest.raises(InvalidRequest, match=r"float32 \[1..4, 3, 8..32, 8..48\]"):
        client.infer("conv", {"x": normal(1, 3, 33, 8)})


def test_paddle_serves_what_the_converter_cannot_convert(build, tmp_path):
    source = paddle_models.save(tmp_path / "odd", "unconvertible").folder
    before = snapshot(source)
    build(source, "--repo", tmp_path / "models", "--shape", "x=1x4:2x4:4x4")
    built = manifest(tmp_path / "models", "odd")
    assert built.deployment.engine == "paddle"
    assert "paddle2onnx cannot convert" in built.candidates[0].lost_because
    assert "lgamma" in built.candidates[0].lost_because
    assert snapshot(source) == before


def test_an_image_classifier_is_held_to_transformers(client, root, classifier):
    pixels = normal(3, 3, 32, 32).clip(-1, 1)
    with torch.no_grad():
        wanted = classifier(torch.tensor(pixels)).logits.numpy()
    (found,) = client.infer("vit", {"pixel_values": pixels}).values()
    assert np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted)
    built = manifest(root, "vit")
    assert built.served_verdict.limit == 1e-2
    offered = {p for e in ("onnxruntime", "openvino") for p in engines.get(e).precisions(None)}
    assert {c.precision for c in built.candidates if c.verdict} == offered
    assert all(c.verdict.error > 1e-4 for c in built.candidates if c.precision != "f32")


def test_samples_are_never_stored_but_verify_takes_them(root, folder, address):
    assert b"photos" not in (root / "vit" / "1" / "gate.json").read_bytes()
    assert str(folder) not in (root / "vit" / "1" / "manifest.json").read_text()
    verify = ["verify", "vit", "--repo", root, "--address", address, "--json"]
    assert (
        json.loads(slipway(*verify, "--samples", folder / "private-photos").stdout)["answers"] >= 24
    )


def test_the_infer_command(folder, address, tmp_path):
    inputs, server = GRAPHS["scalars"][2], ["--address", address]
    wanted = answers(folder / "scalars.onnx", inputs)
    np.savez(tmp_path / "all.npz", **inputs)
    slipway("infer", "scalars", tmp_path / "all.npz", "-o", tmp_path / "out.npz", *server)
    assert_same(dict(np.load(tmp_path / "out.npz")), wanted)
    for name, array in inputs.items():
        np.save(tmp_path / name, array.astype(float) if name == "x" else array)
    each = [f"{name}={tmp_path / name}.npy" for name in inputs]
    printed = json.loads(slipway("infer", "scalars", *each, "--json", *server).stdout)
    np.testing.assert_allclose(printed["y"], wanted["y"], 1e-6)
    assert "float32 [1..4, 8]" in slipway("infer", "scalars", *server).stdout
    assert "'gain' is missing" in refusal("infer", "scalars", each[0], *server)
    assert "np.savez(file, x=..., gain=" in refusal("infer", "scalars", tmp_path / "x.npy", *server)


def test_a_moved_model_needs_neither_its_source_nor_its_name(tmp_path, build):
    graph = write(tmp_path / "gone.onnx", GRAPHS["batch-of-one"][0], w=(8, 8))
    wanted = answers(graph, inputs := {"x": normal(1, 8)})
    build(graph, "--repo", tmp_path / "first", *QUICK)
    shutil.move(tmp_path / "first" / "gone", tmp_path / "second" / "renamed")
    for file in tmp_path.glob("gone.onnx*"):
        file.unlink()
    with launcher.serve(tmp_path / "second") as server, Client(server.address) as client:
        assert_same(client.infer("renamed", inputs), wanted)


def test_the_infer_command_with_awkward_outputs(address, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(-1.0, 7)[np.newaxis])
    options = ["--json", "-o", tmp_path / "out.npz", "--address", address]
    printed = slipway("infer", "logarithm", tmp_path / "x.npy", *options).stdout
    assert printed.startswith('{"file": [[null, null, 0.0, ')
    assert np.load(tmp_path / "out.npz")["file"][0, 1] == -np.inf


def test_a_size_that_the_graph_cannot_take_is_named(client):
    with pytest.raises(SlipwayError, match=r"failed on x \[5\]. It may take only some"):
        client.infer("even-sizes", {"x": normal(5)})
