"""Profiles, the builder (through TensorRT-RTX, which needs no GPU) and the runners.

Tests of `device` run on the mock in simulated_gpu/, and again on a real card if there is one.
"""

import ast
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import slipway_backend
from onnx_graphs import normal, write
from slipway.errors import InvalidRequest, SlipwayError
from slipway.shapes import ShapeRange
from slipway.wire import TensorSpec
from slipway_backend import engines, gpu
from slipway_backend.cores import Threads
from slipway_build.gpu import plans
from slipway_build.gpu.profiles import split
from slipway_build.graphs import half

MOCK = Path(__file__).parent / "simulated_gpu"
LINEAR = "(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }"
WEIGHTS = normal(32, 32, seed=0)
ONE_STREAM = Threads(1, 1, 1)


def ranges(**written):
    def parse(text):
        return ShapeRange(*(tuple(map(int, shape.split("x"))) for shape in text.split(":")))

    return {name: parse(text) for name, text in written.items()}


ROWS = [ranges(x="1x32:2x32:4x32"), ranges(x="1x32:32x32:64x32")]


@st.composite
def wholes(draw):
    """Inputs that share a few axes among them, the first being the batch."""
    sizes = st.integers(0, 40) | st.integers(1, 5000)
    axes = draw(st.lists(st.lists(sizes, min_size=3, max_size=3).map(sorted), min_size=1))
    others = st.lists(st.sampled_from([*axes, [3, 3, 3]]), max_size=3)
    inputs = draw(st.lists(others, min_size=1, max_size=3))
    return {f"x{i}": ShapeRange(*zip(axes[0], *rest, strict=True)) for i, rest in enumerate(inputs)}


def axes_of(profile):
    return [axis for r in profile.values() for axis in zip(r.min, r.opt, r.max, strict=True)]


@given(wholes(), st.booleans())
def test_profiles_cover_the_range_and_no_more(whole, batched):
    parts = split(whole, batched)
    assert 1 <= len(parts) <= 4
    # One profile holds both corners, and so every mixture of sizes and every sum of requests.
    assert all(parts[-1][n].holds(r.min) and parts[-1][n].holds(r.max) for n, r in whole.items())
    assert any(all(part[name].opt == whole[name].opt for name in whole) for part in parts)
    for part, wider in zip(parts, [*parts[1:], whole], strict=True):
        assert all(wider[n].holds(r.min) and wider[n].holds(r.max) for n, r in part.items())
        assert all(low <= usual <= high for low, usual, high in axes_of(part))
        assert len(set(zip(axes_of(whole), axes_of(part), strict=True))) == len(set(axes_of(whole)))
        assert parts.count(part) == 1


def test_only_a_wide_range_is_divided():
    narrow = ranges(x="1x3x224x224:2x3x224x224:4x3x224x224")
    assert split(narrow, True) == [narrow]
    parts = split(ranges(x="1x48x32:8x48x320:32x48x4160"), True)
    tops = [(1, 48, 320), (8, 48, 320), (17, 48, 1760), (32, 48, 4160)]
    assert [part["x"].max for part in parts] == tops


def test_new_shapes_keep_the_relations_among_the_given_ones():
    parts = split(ranges(new="32:64:4096", past="0:128:8192", mask="32:192:12288"), False)
    assert len(parts) == 3
    for part in parts:
        (new,), (past,), (mask,) = (limits.max for limits in part.values())
        assert (mask, new % 32) == (new + past, 0)


@pytest.fixture
def rtx():
    return pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def linear(tmp_path):
    return write(tmp_path / "linear.onnx", LINEAR, w=WEIGHTS)


def test_a_graph_with_external_data_builds(rtx, linear):
    assert linear.with_name("linear.onnx.data").exists()
    assert plans.build(rtx, linear, [p | ranges(absent="1:2:3") for p in ROWS], None).nbytes


def test_the_network_is_described_in_tritons_terms(rtx, tmp_path):
    text = (
        "(int64[N,2] a, float16 b) => (bool[N,2] c, float d) { c = Equal(a, a) d = Cast<to=1>(b) }"
    )
    assert plans.describe(rtx, write(tmp_path / "m.onnx", text)) == (
        [TensorSpec("a", "INT64", (-1, 2)), TensorSpec("b", "FP16", ())],
        [TensorSpec("c", "BOOL", (-1, 2)), TensorSpec("d", "FP32", ())],
    )


@pytest.mark.parametrize(
    ("text", "profile", "words"),
    [
        ("(float[3,3] x) => (float y) { y = Det(x) }", {}, "cannot read m.onnx.*Det"),
        ("(float[4] x, int64[2] s) => (float[?,?] y) { y = Reshape(x, s) }", {}, "input 's'"),
        ("(double[4] x) => (double[4] y) { y = Neg(x) }", {}, "no FP64, which 'x'"),
        (LINEAR, ranges(x="4x32:2x32:8x32"), "rejects the shapes x=4x32:2x32:8x32.*MIN<=OPT"),
        (LINEAR, ranges(x="1x32:2:8x32"), "rejects the shapes x=1x32:2:8x32"),
        (LINEAR, ranges(x="1x9:2x9:8x9"), "cannot build m.onnx.*mismatch for tensor x"),
        (LINEAR, {}, "cannot build m.onnx.*x is missing dimensions"),
    ],
)
def test_a_refusal_gives_its_cause(rtx, tmp_path, text, profile, words):
    with pytest.raises(SlipwayError, match=words):
        plans.build(rtx, write(tmp_path / "m.onnx", text, w=WEIGHTS), [profile], None)


def test_a_truncated_graph_is_refused(rtx, linear):
    linear.write_bytes(linear.read_bytes()[:40])
    with pytest.raises(SlipwayError, match=r"cannot read linear\.onnx"):
        plans.build(rtx, linear, ROWS, None)


def test_the_mock_invents_no_name(rtx):
    """The runner can call only what the mock has, so this holds it to the real libraries."""
    driver = pytest.importorskip("cuda.bindings.driver")

    def functions(node):
        defined = (child.name for child in node.body if isinstance(child, ast.FunctionDef))
        return {name for name in defined if not name.startswith("_")}

    for node in ast.parse((MOCK / "tensorrt.py").read_text()).body:
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            assert functions(node) <= set(dir(getattr(rtx, node.name)))
    counts = {"device_memory_size_v2", "num_io_tensors", "num_optimization_profiles"}
    assert counts <= set(dir(rtx.ICudaEngine))
    mocked = functions(ast.parse((MOCK / "cuda/bindings/driver.py").read_text()))
    assert {name for name in mocked if name.startswith("cu")} <= set(dir(driver))


@pytest.fixture
def mock(rtx, monkeypatch):
    """The mock's driver. Modules that hold on to either library are imported anew."""

    def forget():
        ours = ("slipway_backend.cuda", "slipway_backend.engines.tensorrt")
        vars(slipway_backend).pop("cuda", None)
        names = [n for n in sys.modules if n in ours or n.split(".")[0] in ("cuda", "tensorrt")]
        return {name: sys.modules.pop(name) for name in names}

    real = forget()
    monkeypatch.syspath_prepend(MOCK)
    yield import_module("cuda.bindings.driver")
    forget()
    sys.modules.update(real)


@pytest.fixture(params=["mock", pytest.param("card", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "mock":
        request.getfixturevalue("mock")
    elif not gpu.devices() or not engines.version("tensorrt"):
        pytest.skip("needs an NVIDIA GPU and TensorRT")


def plan_of(graph, profiles, precision="f32"):
    plan = graph.with_name("model.plan")
    plans.write(graph, precision, profiles, 0, plan, graph.parent / "cache")
    return plan


def load(plan, streams=1):
    return engines.get("tensorrt").load(plan, "f32", Threads(streams, streams, 1), 0)


def error_of(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def test_callers_at_once_each_keep_their_own_answers(device, linear):
    runner = load(plan_of(linear, ROWS), streams=3)
    # Transposed, so not contiguous.
    batches = [normal(32, rows, seed=rows).T for rows in [*range(1, 65), *range(64, 0, -1)]]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda x: runner.run({"x": x, "unknown": x})["y"], batches))
    assert all(error_of(y, x @ WEIGHTS) < 1e-5 for x, y in zip(batches, found, strict=True))


@pytest.mark.parametrize(("precision", "limit"), [("f16", 3e-3), ("bf16", 3e-2)])
def test_half_precision_plans(device, linear, precision, limit):
    lowered = linear.with_name("half.onnx")
    half.convert(linear, precision, lowered)
    if precision not in engines.get("tensorrt").precisions(0):
        with pytest.raises(SlipwayError, match=f"cannot compute {precision} on"):
            plan_of(lowered, ROWS, precision)
        return
    x = normal(3, 32)
    found = load(plan_of(lowered, ROWS, precision)).run({"x": x})["y"]
    assert 1e-5 < error_of(found, x @ WEIGHTS) < limit


def test_scalars_integers_booleans_and_empty_tensors(device, tmp_path):
    text = "(int64[N] a, int64 k) => (int64[N] s, bool[N] g) { s = Add(a, k) g = Greater(a, k) }"
    runner = load(plan_of(write(tmp_path / "m.onnx", text), [ranges(a="0:4:8")]))
    for size in (0, 5, 0):
        a = np.arange(size) + 2**40
        found = runner.run({"a": a, "k": np.array(2**40 + 2)})
        np.testing.assert_array_equal(found["s"], a + 2**40 + 2, strict=True)
        np.testing.assert_array_equal(found["g"], a > 2**40 + 2, strict=True)


def test_an_output_whose_size_depends_on_the_data(device, tmp_path):
    text = "(float[N] x) => (int64[1,?] at) { at = NonZero(x) }"
    runner = load(plan_of(write(tmp_path / "m.onnx", text), [ranges(x="1:8:500")]))
    for count in (2, 0, 400, 3):
        x = (np.arange(500) < count).astype(np.float32)
        np.testing.assert_array_equal(runner.run({"x": x})["at"], [np.arange(count)], strict=True)


def test_a_bad_request_is_refused_and_harms_no_other(device, tmp_path):
    text = "(float[N] a, float[M] b) => (float[?] y) { y = Add(a, b) }"
    runner = load(plan_of(write(tmp_path / "m.onnx", text), [ranges(a="1:4:8", b="1:4:8")]))
    a = normal(4)
    for inputs, words in [
        ({"b": normal(9)}, r"^Input 'b' has the shape \[9\].* 1:4:8 "),
        ({"b": normal(2, 2)}, r"^Input 'b' has the shape \[2, 2\]"),
        ({"b": np.zeros(4)}, "'b' is float64; it must be float32"),
        ({}, "'b' is missing"),
        ({"b": normal(3)}, r"cannot take a \[4\], b \[3\]"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            runner.run({"a": a, **inputs})
        np.testing.assert_array_equal(runner.run({"a": a, "b": a})["y"], a + a)


def test_a_damaged_plan_is_refused(device, linear):
    plan = plan_of(linear, ROWS)
    plan.write_bytes(b"rubbish" * 100)
    with pytest.raises(SlipwayError, match=r"could not load .*model\.plan: (?!It gave no)"):
        load(plan)
    plan.with_name("model.plan.json").unlink()
    with pytest.raises(SlipwayError, match=r"Cannot read .*model\.plan\.json"):
        load(plan)


def test_the_nearest_profile_that_holds_the_shape_runs(mock, linear):
    runner = load(plan_of(linear, ROWS[::-1]))
    for rows in (1, 4, 5, 64):
        runner.run({"x": normal(rows, 32)})
    assert import_module("tensorrt").profiles_run == [1, 1, 0, 0]


def test_a_plan_from_elsewhere_is_refused_by_name(mock, linear, monkeypatch):
    plan = plan_of(linear, ROWS)
    monkeypatch.setenv("MOCK_GPU_NAME", "Other GPU")
    with pytest.raises(SlipwayError, match=r"built for .* Mock GPU .* this is .* Other GPU"):
        load(plan)
    monkeypatch.delenv("MOCK_GPU_NAME")
    monkeypatch.setattr("tensorrt.__version__", "10.5.0")
    with pytest.raises(SlipwayError, match=r"for TensorRT 11\.0\.0.* this is TensorRT 10\.5\.0"):
        load(plan)


def test_timings_are_kept_for_each_gpu_and_dropped_if_corrupt(mock, linear, monkeypatch):
    def after_a_build():
        plan_of(linear, ROWS)
        return [file.read_bytes() for file in sorted((linear.parent / "cache").iterdir())]

    assert after_a_build() == [b"mock."]
    assert after_a_build() == [b"mock.."]
    next((linear.parent / "cache").iterdir()).write_bytes(b"rubbish")
    assert after_a_build() == [b"mock."]
    monkeypatch.setenv("MOCK_GPU_NAME", "Other/GPU")
    assert after_a_build() == [b"mock.", b"mock."]


def test_memory_is_freed_even_after_it_ran_out(mock, linear):
    plan = plan_of(linear, ROWS)
    runner = load(plan, streams=2)
    mock.largest_block = 2048
    with pytest.raises(SlipwayError, match="OUT_OF_MEMORY"):
        runner.run({"x": normal(64, 32)})
    for rows in (1, 2, 8, 9, 16, 16):
        x = normal(rows, 32)
        assert error_of(runner.run({"x": x})["y"], x @ WEIGHTS) < 1e-5
    assert mock.device_blocks and mock.pinned_blocks and mock.streams
    del runner
    mock.largest_block = 0
    with pytest.raises(SlipwayError, match="OUT_OF_MEMORY"):
        load(plan)
    gc.collect()
    assert not (mock.device_blocks or mock.pinned_blocks or mock.streams)


def test_precisions_follow_the_device(mock):
    offered = engines.get("tensorrt").precisions
    assert gpu.devices() == [gpu.Device(0, "Mock GPU", (7, 5))]
    assert (offered(0), offered(1), offered(None)) == (["f32", "f16", "int8"], [], [])
    mock.capability = (8, 0)
    assert "bf16" in offered(0)
    mock.capability = (7, 0)
    assert offered(0) == []


def test_no_driver_means_no_devices(mock, monkeypatch, capfd):
    def fail(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr(mock, "cuInit", fail)
    assert gpu.devices() == []
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnxruntime_never_passes_the_cpu_off_as_a_gpu(mock, linear, monkeypatch):
    engine = engines.get("onnxruntime")
    if "CUDAExecutionProvider" in engine.onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has CUDA")
    assert engine.precisions(0) == []
    with pytest.raises(SlipwayError, match="Install onnxruntime-gpu"):
        engine.load(linear, "f32", ONE_STREAM, 0)
    # As when the provider is listed, but its libraries do not load.
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    assert (engine.precisions(0), engine.precisions(1)) == (["f32", "f16"], [])
    with pytest.raises(SlipwayError, match="could not start CUDA on Mock GPU"):
        engine.load(linear, "f32", ONE_STREAM, 0)


@pytest.mark.gpu
def test_onnxruntime_on_a_card_is_exact_in_f32(linear):
    engine = engines.get("onnxruntime")
    if not engine.precisions(0):
        pytest.skip("needs an NVIDIA GPU and onnxruntime-gpu")
    x = normal(64, 32)
    found = engine.load(linear, "f32", ONE_STREAM, 0).run({"x": x})["y"]
    assert error_of(found, x @ WEIGHTS) < 1e-5


def test_onnxruntime_describes_its_tensors(tmp_path):
    def specs(text):
        graph = write(tmp_path / "m.onnx", text)
        return engines.get("onnxruntime").load(graph, "f32", ONE_STREAM, None).specs()

    assert specs(
        "(string[N,2] a, uint8 b) => (int64 c, bool d) { c = Size(a) d = Equal(b, b) }"
    ) == (
        [TensorSpec("a", "BYTES", (-1, 2)), TensorSpec("b", "UINT8", ())],
        [TensorSpec("c", "INT64", ()), TensorSpec("d", "BOOL", ())],
    )
    with pytest.raises(SlipwayError, match=r"Output 's' has the type seq\(tensor\(float\)\)"):
        specs("(float[2] a) => (seq(float[2]) s) { s = SequenceConstruct(a) }")
