"""Building a `tensor` model: ranges, samples, the cache, and bad sources."""

import os
import shutil
import subprocess
from contextlib import closing

import numpy as np
import onnx
import pytest

import paddle_models
from harness import QUICK, snapshot
from onnx_graphs import WORDS_SHAPE, answers, assert_same, normal, words, words_inputs, write
from slipway import Client, InvalidRequest, SlipwayError
from slipway_backend import engines
from slipway_backend.manifest import Manifest
from slipway_build import launcher, tasks
from slipway_build.recipe import Recipe
from slipway_build.repository import Repository
from slipway_build.source import resolve
from slipway_build.tensor import interface

IMAGE = "(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Tanh(x) }"
ROWS = {"x": "1x8:4x8:16x8"}

needs_int8 = pytest.mark.skipif(
    "int8" not in engines.get("onnxruntime").precisions(None), reason="no int8"
)


def settings(source, samples=None, **shapes):
    """What a build finds out about a source."""
    recipe = Recipe(source=str(source), samples=samples and str(samples), shapes=shapes or None)
    found = resolve(str(source), None, source.parent)
    with closing(tasks.get("tensor").load(found, recipe)) as checkpoint:
        return {**checkpoint.settings()["signature"], **checkpoint.notes()}


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=0>(x)",
        "y = CumSum(x, zero)",
        "peak = ReduceMax(x) y = Div(x, peak)",
        "q, scale, offset = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, offset)",
        "n = Shape<end=1>(x) f = Cast<to=1>(n) y = Add(x, f)",
        "n = Size(x) many = Greater(n, hundred) z = Neg(x) y = Where(many, z, x)",
        "low = ReduceMin<keepdims=0>(x, last) ok = Greater(low, floor) y = Compress<axis=0>(x, ok)",
        "y = Transpose(x)",
        "y = Squeeze(x)",
        "y = Sub(x, x)",
    ],
)
def test_batching_is_off_unless_rows_are_shown_to_be_independent(tmp_path, body):
    text = f"(float[N,8] x) => (float[] y) {{ {body} }}"
    graph = write(
        tmp_path / "m.onnx",
        text,
        zero=np.array(0),
        hundred=np.array(100),
        last=np.array([1]),
        floor=np.float32(-99),
    )
    assert not settings(graph, **ROWS)["batched"]


def test_axes_of_one_name_are_tied_only_if_the_graph_ties_them(tmp_path):
    text = """(float[N,T] a, float[N,T] b, float[N,T] c) => (float[N,T] y, float[N,T] z) {
        y = Add(a, b) z = Neg(c) }"""
    found = settings(write(tmp_path / "m.onnx", text), a="1x1:2x4:4x9")
    assert found["tied_axes"] == [[["a", 0], ["b", 0], ["c", 0]], [["a", 1], ["b", 1]]]


def test_ranges_come_from_samples_and_a_flag_wins(tmp_path):
    graph, folder = write(tmp_path / "m.onnx", IMAGE), tmp_path / "samples"
    folder.mkdir()
    np.save(folder / "batch.npy", normal(5, 3, 16, 24))
    np.save(folder / "doubles.npy", normal(3, 8, 32).astype(float))
    np.savez(folder / "named.npz", x=normal(1, 3, 20, 20), label=7)
    assert settings(graph, folder)["Inputs"] == "x: float32 [1..32, 3, 8..20, 20..32]"
    wider = settings(graph, folder, x="1x3x4x4:2x3x8x8:2x3x40x40")
    assert wider["Inputs"] == "x: float32 [1..2, 3, 4..40, 4..40]"
    with pytest.raises(SlipwayError, match=r"doubles.npy has shape \[1, 3, 8, 32\], outside"):
        settings(graph, folder, x="1x3x4x4:2x3x8x8:2x3x24x24")


def test_a_stack_of_samples_is_cut_for_a_fixed_batch(tmp_path):
    graph = write(tmp_path / "m.onnx", "(float[1,8] x) => (float[1,8] y) { y = Tanh(x) }")
    np.save(tmp_path / "stack.npy", normal(10, 8))
    assert settings(graph, tmp_path / "stack.npy")["Inputs"] == "x: float32 [1, 8]"


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda at: np.save(at, normal(2, 4, 8, 8)), r"\[2, 4, 8, 8\]; the model takes \[\?, 3,"),
        (lambda at: np.save(at, np.ones((3, 8, 8), np.uint8)), "uint8; the model takes float32"),
        (lambda at: np.save(at, np.full((3, 8, 8), np.nan)), "a NaN in s.npy"),
        (lambda at: np.save(at, np.zeros((0, 3, 8, 8))), r"has shape \[0, 3, 8, 8\]"),
        (lambda at: np.save(at, np.array([{}])), "Cannot read"),
        (lambda at: at.write_text("1,2,3"), "Cannot read"),
        (lambda at: at.touch(), "Cannot read"),
    ],
)
def test_bad_samples_are_named(tmp_path, save, message):
    save(tmp_path / "s.npy")
    with pytest.raises(SlipwayError, match=message):
        settings(write(tmp_path / "m.onnx", IMAGE), tmp_path / "s.npy")


def edited(change):
    def edit(graph):
        model = onnx.load(graph, load_external_data=False)
        change(model)
        graph.write_bytes(model.SerializeToString())

    return edit


def data_of(graph):
    return graph.with_name(f"{graph.name}.data")


def reach_outside(model):
    model.graph.initializer[2].external_data[0].value = "../secret"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: os.truncate(graph, 200), "truncated, corrupt or not ONNX"),
        (lambda graph: os.truncate(graph, 0), "truncated, corrupt or not ONNX"),
        (lambda graph: os.truncate(data_of(graph), 2000), r"data is truncated: it has 2,000 bytes"),
        (lambda graph: data_of(graph).unlink(), "which is not beside it"),
        (lambda graph: graph.write_text("version https://git-lfs.github.com"), "git lfs pull"),
        (edited(reach_outside), "outside its own folder"),
        (edited(lambda m: setattr(m.graph.node[2], "op_type", "Warp")), "cannot load.*Warp"),
        (edited(lambda m: setattr(m, "ir_version", 99)), "IR version: 99.*an older ONNX"),
        (edited(lambda m: setattr(m.opset_import[0], "version", 99)), "99.*an older ONNX"),
    ],
)
def test_a_bad_onnx_file_is_named_and_nothing_is_published(build, tmp_path, damage, message):
    damage(graph := words(tmp_path / "m.onnx"))
    with pytest.raises(SlipwayError, match=message):
        build(graph, "--repo", tmp_path / "models", *WORDS_SHAPE)
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], r"no range: \[N, T\]. Add --shape ids=1x32:4x128:8x512 --shape mask="),
        (["--shape", "idz=1x1"], "names 'idz'; the model's inputs are ids, mask"),
        (["--shape", "ids=1:2:3"], r"but the model takes \[N, T\]"),
        (["--shape", "ids=4x4:2x4:8x4"], "MIN <= OPT <= MAX"),
        (["--shape", "ids=1x1:1x1:99999x99999"], "the limit is 1,073,741,824"),
        (["--shape", "ids=1x2", "--shape", "mask=1x3"], "The source itself fails on .*Check its"),
        pytest.param(
            [*WORDS_SHAPE, "--precision", "int8"], "int8 needs --samples", marks=needs_int8
        ),
        (["--max-tokens", "5"], "does not apply to the tensor task"),
    ],
)
def test_bad_options_are_refused(build, tmp_path, options, message):
    with pytest.raises(SlipwayError, match=message):
        build(words(tmp_path / "m.onnx"), "--repo", tmp_path / "models", *options)


def test_an_ascend_model_is_refused(build, tmp_path):
    (tmp_path / "inference.om").write_bytes(b"IMOD")
    for source in (tmp_path, tmp_path / "inference.om"):
        with pytest.raises(SlipwayError, match="Ascend NPU, which Slipway cannot run"):
            build(source, "--repo", tmp_path / "models")


def test_an_operator_that_one_engine_lacks_loses_that_engine(build, tmp_path):
    graph = write(tmp_path / "m.onnx", "(float[3,3] x) => (float y) { y = Det(x) }")
    build(graph, "--repo", tmp_path / "models")
    built = Manifest.read(Repository(tmp_path / "models").require("m"))
    lost = {(c.engine, c.precision): c.lost_because for c in built.candidates}
    assert built.deployment.engine == "onnxruntime"
    assert "Det" in lost["openvino", "f32"]


def test_a_wrong_graph_is_never_published(build, tmp_path, monkeypatch):
    def spoil(model, signature):
        conform(model, signature)
        next(node for node in model.graph if node.op_type == "Mul").op_type = "Add"

    conform = interface.conform
    monkeypatch.setattr(interface, "conform", spoil)
    with pytest.raises(SlipwayError, match=r"(?s)No candidate passed.*relative L2 is"):
        build(words(tmp_path / "m.onnx"), "--repo", tmp_path / "models", *WORDS_SHAPE)


def test_each_part_of_the_key_rebuilds_and_gives_the_new_answers(
    build, tmp_path, capsys, monkeypatch
):
    graph, root = words(tmp_path / "m.onnx"), tmp_path / "models"
    edited(lambda model: model.graph.output.pop())(graph)  # rounding may flip an arg-max
    np.savez(tmp_path / "samples.npz", **words_inputs(40, 8))
    options = [*QUICK, *WORDS_SHAPE, "--samples", tmp_path / "samples.npz", "--tolerance", 0.5]

    def rebuilt(reason, inputs):
        build(graph, "--repo", root, *options)
        assert reason in capsys.readouterr().err
        with launcher.serve(root) as server, Client(server.address) as client:
            return client.infer("m", inputs)

    inputs, long = words_inputs(2, 8), words_inputs(2, 30)
    first = rebuilt("not built yet", inputs)
    with pytest.raises(InvalidRequest):
        rebuilt("is up to date", long)

    weights = data_of(graph)
    stat = weights.stat()
    weights.write_bytes((-np.fromfile(weights, np.float32)[::-1]).tobytes())
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert weights.stat().st_size == stat.st_size
    assert not np.allclose(first["scores"], answers(graph, inputs)["scores"])
    assert_same(rebuilt("changed checkpoint.", inputs), answers(graph, inputs))

    options[options.index(WORDS_SHAPE[1])] = "ids=1x2:4x8:16x30"
    assert_same(rebuilt("changed shapes.", long), answers(graph, long))

    version = engines.version
    monkeypatch.setattr(engines, "version", lambda e: "9.9" if e == "onnxruntime" else version(e))
    assert_same(rebuilt("changed libraries.", inputs), answers(graph, inputs))

    if "int8" in engines.get("onnxruntime").precisions(None):
        options += ["--precision", "int8"]
        np.savez(tmp_path / "samples.npz", **words_inputs(40, 30))
        found, wanted = rebuilt("changed options", long), answers(graph, long)
        error = np.linalg.norm(found["scores"] - wanted["scores"])
        assert 1e-4 < error / np.linalg.norm(wanted["scores"]) < 0.2


def test_new_paddle_weights_are_converted_again_past_a_stale_onnx_file(build, tmp_path):
    source, root = tmp_path / "conv", tmp_path / "models"
    for seed in paddle_models.SEEDS:
        saved = paddle_models.save(source, "conv", seed)
        os.utime(source / "inference.pdiparams", (0, 0))
        write(source / "inference.onnx", IMAGE)
        build(source, "--repo", root, *QUICK)
    inputs, (wanted,) = saved.cases[1]
    with launcher.serve(root) as server, Client(server.address) as client:
        np.testing.assert_allclose(*client.infer("conv", inputs).values(), wanted, atol=1e-5)


@pytest.mark.parametrize("kind", ["onnx", "paddle"])
def test_a_read_only_source_builds(build, tmp_path, kind):
    source = tmp_path / "source"
    source.mkdir()
    words(source / "model.onnx") if kind == "onnx" else paddle_models.save(source)
    subprocess.run(["chmod", "-R", "a-w", source], check=True)
    # Root may write all the same, which would change the folder's time.
    before = snapshot(source), source.stat().st_mtime_ns
    build(source, "--repo", tmp_path / "models", *QUICK, *(WORDS_SHAPE * (kind == "onnx")))
    assert (snapshot(source), source.stat().st_mtime_ns) == before
    source.chmod(0o700)


def test_links_as_in_a_hubs_cache(build, tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    words(tmp_path / "blobs" / "m.onnx")
    for index, file in enumerate(sorted((tmp_path / "blobs").iterdir())):
        (tmp_path / "snapshot" / file.name).symlink_to(file.rename(file.with_name(str(index))))
    build(tmp_path / "snapshot" / "m.onnx", "--repo", tmp_path / "models", *QUICK, *WORDS_SHAPE)
    assert Repository(tmp_path / "models").current("m")


def test_one_bad_row_fails_a_batch_and_nan_never_passes():
    def worst(found, wanted):
        return tasks.get("tensor").compare({"y": found}, [{"y": wanted}, True], 1e-2).errors.max()

    wanted = normal(400, 32)
    found = wanted.copy()
    found[7] *= 1.05
    assert worst(found, wanted) == pytest.approx(0.05, rel=1e-3)
    wanted[0, 0] = -np.inf
    assert worst(wanted, wanted) == 0
    assert not worst(found, wanted) < 1
    found[:] = np.nan
    assert np.isnan(worst(found, wanted))


@pytest.mark.skipif("bf16" not in engines.get("openvino").precisions(None), reason="no bf16 here")
def test_bf16_keeps_in_fp32_the_product_that_it_would_spoil(build, tmp_path):
    # The fourth product's input has a large offset, which its result then loses again.
    layers = "".join(f"p{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(p{n}) " for n in range(24))
    layers = layers.replace(
        "p3 = MatMul(h3, w3)", "up = Add(h3, offset) far = MatMul(up, w3) p3 = Sub(far, shift)"
    )
    weights = {f"w{n}": np.linalg.qr(normal(256, 256, seed=n))[0] for n in range(24)}
    offset = np.full(256, 40, np.float32)
    text = f"(float[N,256] h0) => (float[N,256] h24) {{ {layers} }}"
    graph = write(tmp_path / "m.onnx", text, **weights, offset=offset, shift=offset @ weights["w3"])
    np.save(tmp_path / "samples.npy", normal(40, 256))
    options = ["--samples", tmp_path / "samples.npy", "--precision", "bf16", "--tolerance", 0.03]
    build(graph, "--repo", tmp_path / "models", *options)
    folder = Repository(tmp_path / "models").require("m")
    built = Manifest.read(folder)
    nodes = onnx.load(folder / built.deployment.graphs["model"]).graph.node
    products = [node.output[0] for node in nodes if node.op_type == "MatMul"]
    assert [name for name in products if not name.endswith(".bfloat16")] == ["far"]
    assert built.candidates[-1].detail == "(4% in fp32)"


def test_a_model_of_over_2_gb(build, tmp_path):
    rows, text = 2_200_000, "(int64[2] ids) => (float[2,256] y) { y = Gather(table, ids) }"
    graph = write(tmp_path / "m.onnx", text, table=(4, 256))
    table = np.memmap(data_of(graph), np.float32, "w+", shape=(rows, 256))  # a sparse file
    table[-1] = np.arange(256)
    table.flush()

    def lengthen(model):
        (tensor,) = model.graph.initializer
        tensor.dims[0] = rows
        next(e for e in tensor.external_data if e.key == "length").value = str(table.nbytes)

    edited(lengthen)(graph)
    build(graph, "--repo", tmp_path / "models", *QUICK)
    with launcher.serve(tmp_path / "models") as server, Client(server.address) as client:
        found = client.infer("m", {"ids": [rows - 1, 0]})["y"]
    shutil.rmtree(tmp_path / "models")
    np.testing.assert_array_equal(found, [np.arange(256), np.zeros(256)])


def test_a_hash_that_overflows_32_bits_is_kept_from_openvino(build, tmp_path):
    text = """(int64[N,2] x) => (float[N,2,4] y) {
        h = Mul(x, prime) slot = Mod(h, slots) y = Gather(table, slot) }"""
    numbers = {"prime": np.array(1_000_003), "slots": np.array(97)}
    graph = write(tmp_path / "m.onnx", text, table=(97, 4), **numbers)
    with pytest.raises(SlipwayError, match=r"openvino f32: .*past 32 bits"):
        build(graph, "--repo", tmp_path / "m", "--shape", "x=1x2", "--engine", "openvino")


@needs_int8
def test_int8_takes_an_old_opset_and_needs_a_product(build, tmp_path):
    np.save(tmp_path / "s.npy", normal(40, 32).clip(-1, 1))
    options = ["--repo", tmp_path / "models", "--samples", tmp_path / "s.npy", "--tolerance", 0.5]
    options += ["--precision", "int8", "--engine", "onnxruntime"]
    text = "(float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }"
    build(write(tmp_path / "old.onnx", text, 11, w=(32, 32)), *options)
    assert Manifest.read(Repository(tmp_path / "models").require("old")).served_verdict.error > 1e-3
    with pytest.raises(SlipwayError, match="no fp32 products to quantise"):
        build(write(tmp_path / "none.onnx", text.replace("MatMul(x, w)", "Tanh(x)")), *options)


def test_a_missing_onnx_file_is_not_looked_for_on_the_hub(build, tmp_path):
    with pytest.raises(SlipwayError, match=r"models/typo\.onnx does not exist"):
        build("models/typo.onnx", "--repo", tmp_path / "models")
