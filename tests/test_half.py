"""Mixed-precision graphs: what goes to half, what must not, and that the answers hold."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from onnx_graphs import answers, normal, write
from slipway.shapes import ShapeRange
from slipway_build.gpu import plans
from slipway_build.graphs import half

TYPES = {"f16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
LIMITS = {"f16": 3e-3, "bf16": 3e-2}
LOWEST = np.finfo(np.float32).min
f32 = np.float32


def ints(*values):
    return np.array(values, np.int64)


# A graph, its weights, its inputs, and the values that must be computed in half: no others are.
CASES = {
    "convolutions": (
        """(float[2,3,8,8] x) => (float[2,5] y) {
            a = Conv<pads=[1,1,1,1]>(x, w) bias = Reshape(b, channels) biased = Add(a, bias)
            n = BatchNormalization(biased, b, b, b, variance) r = Relu(n)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) c = Conv(p, v) s = Add(c, p)
            g = GlobalAveragePool(s) f = Flatten(g) l = Gemm(f, u, d) y = Sigmoid(l) }""",
        {"w": (4, 3, 3, 3), "b": (4,), "variance": np.ones(4, f32), "v": (4, 4, 1, 1)}
        | {"u": (4, 5), "d": (5,), "channels": ints(1, 4, 1, 1)},
        {"x": normal(2, 3, 8, 8)},
        "a biased n r p c s g f l",
    ),
    "a row that is all masked": (
        """(float[4,32] x, bool[4,4] seen) => (float[4,32] y) {
            q = MatMul(x, w) k = Transpose(q) s = MatMul(q, k) mask = Where(seen, zero, lowest)
            m = Add(s, mask) p = Softmax(m) y = MatMul(p, q) }""",
        {"w": normal(32, 32) / 16, "zero": f32(0), "lowest": LOWEST},
        {"x": normal(4, 32, seed=2), "seen": np.tri(4, k=-1, dtype=bool)},
        "q k s y",
    ),
    "a huge constant": (
        """(float[4,8] x) => (float[4,8] y) {
            a = MatMul(x, w) b = Mul(a, gate) c = Add(b, lowest) d = Relu(c) y = MatMul(d, w) }""",
        {"w": (8, 8), "gate": (8,), "lowest": np.array([LOWEST, 1] * 4, f32)},
        {"x": normal(4, 8)},
        "a y",
    ),
    "norms of values whose squares overflow": (
        """(float[4,8] x) => (float[4,8] y) {
            a = MatMul(x, w) square = Mul(a, a) mean = ReduceMean(square, last) root = Sqrt(mean)
            rms = Div(a, root) b = MatMul(rms, w) n = LayerNormalization(b, scale)
            y = MatMul(n, w) }""",
        {"w": (8, 8), "scale": (8,), "last": ints(-1)},
        {"x": normal(4, 8) * 2000},
        "a b y",
    ),
    "positions": (
        """(int64[4,1] at) => (float[4,8] y) {
            p = Cast<to=1>(at) next = Add(p, one) angle = MatMul(next, rates) s = Sin(angle)
            y = MatMul(s, w) }""",
        {"one": f32(1), "rates": (1, 8), "w": (8, 8)},
        {"at": ints([3], [2050], [4098], [70001])},
        "y",
    ),
    "sizes and scales": (
        """(float[1,2,3,3] x) => (float[1,2,6,6] y, int64[4] size) {
            a = Conv(x, w) size = Shape(a) r = Resize(a, , scales) y = Conv(r, w) }""",
        {"w": (2, 2, 1, 1), "scales": np.array([1, 1, 2, 2], f32)},
        {"x": normal(1, 2, 3, 3)},
        "a r y",
    ),
    "branches": (
        """(float[4,8] x, bool flag) => (float[4,8] y, float[4,8] a) {
            a = MatMul(x, w)
            chosen = If(flag) <then_branch = yes () => (float[4,8] t) { t = MatMul(a, w) },
                               else_branch = no () => (float[4,8] e) { e = Neg(a) }>
            y = MatMul(chosen, w) }""",
        {"w": (8, 8)},
        {"x": normal(4, 8), "flag": np.array(True)},
        "a y",
    ),
    "integer products": (
        "(float[4,8] x, int32[2,2] i) => (float[4,8] y, int32[2,2] j) "
        "{ y = MatMul(x, w) j = MatMul(i, i) }",
        {"w": (8, 8)},
        {"x": normal(4, 8), "i": np.full((2, 2), 3001, np.int32)},
        "y",
    ),
    "int8": (
        """(float[4,32] x) => (float[4,32] y) {
            q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)
            w = DequantizeLinear<axis=1>(codes, scales, zeros) a = MatMul(d, w) r = Relu(a)
            v = DequantizeLinear<axis=0, block_size=16>(codes, groups) y = MatMul(r, v) }""",
        {"step": f32(0.03), "zero": np.int8(0), "zeros": np.zeros(32, np.int8)}
        | {"codes": (normal(32, 32) * 30).astype(np.int8), "scales": np.full(32, 0.01, f32)}
        | {"groups": np.abs(normal(2, 32)) / 100},
        {"x": normal(4, 32)},
        "y",
    ),
}


def computed_in_half(graph, precision):
    model = onnx.shape_inference.infer_shapes(onnx.load(graph), strict_mode=True)
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    made = (name for node in model.graph.node if node.op_type != "Cast" for name in node.output)
    return {name.partition(".")[0] for name in made if types.get(name) == TYPES[precision]}


def check(source, precision, inputs):
    """Converts, and holds the result to the source's interface and answers."""
    target = source.parent / "elsewhere" / "half.onnx"
    target.parent.mkdir()
    half.convert(source, precision, target)
    wanted, outputs = answers(source, inputs), onnx.load(source).graph.output
    source.with_name(f"{source.name}.data").unlink(missing_ok=True)
    assert {file.name for file in target.parent.iterdir()} == {"half.onnx", "half.onnx.data"}
    onnx.checker.check_model(target, full_check=True)
    graph = onnx.load(target).graph
    assert [value.name for value in graph.input] == list(inputs)
    assert [(v.name, v.type) for v in graph.output] == [(v.name, v.type) for v in outputs]
    for found, exact in zip(answers(target, inputs).values(), wanted.values(), strict=True):
        assert found.dtype == exact.dtype
        assert np.linalg.norm(found - exact) <= LIMITS[precision] * np.linalg.norm(exact)
    return target


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("case", CASES)
def test_only_what_is_safe_goes_to_half(case, precision, tmp_path):
    text, weights, inputs, lowered = CASES[case]
    target = check(write(tmp_path / "model.onnx", text, **weights), precision, inputs)
    scores = {"k", "s"} if "Softmax" in text and precision == "bf16" else set()
    assert computed_in_half(target, precision) == set(lowered.split()) - scores
    if case == "integer products":
        return  # TensorRT has none
    trt = pytest.importorskip("tensorrt_rtx")
    profile = {name: ShapeRange(*[array.shape] * 3) for name, array in inputs.items()}
    assert plans.build(trt, target, [profile], None).nbytes


@pytest.mark.parametrize("precision", TYPES)
@pytest.mark.parametrize("opset", [7, 11, 17, 23])
def test_any_opset(opset, precision, tmp_path):
    text = """(float[1,3,8,8] x) => (float[1,4,4,4] y) {
        a = Conv(x, w) r = Relu(a) c = Conv(r, v) y = Tanh(c) }"""
    source = write(tmp_path / "model.onnx", text, opset, w=(16, 3, 3, 3), v=(4, 16, 3, 3))
    target = check(source, precision, {"x": normal(1, 3, 8, 8)})
    assert computed_in_half(target, precision) == {"a", "r", "c"}
    weights = onnx.load(target).graph.initializer
    assert [tensor.data_type for tensor in weights] == [TYPES[precision]] * 2


def test_a_quantised_product_still_reads_its_dequantisers(tmp_path):
    text, weights, inputs, _ = CASES["int8"]
    nodes = onnx.load(check(write(tmp_path / "m.onnx", text, **weights), "f16", inputs)).graph.node
    makers = {name: node for node in nodes for name in node.output}
    assert [makers[name].op_type for name in makers["a"].input] == ["DequantizeLinear"] * 2


@pytest.mark.parametrize("scale", [1e6, 1e-8])
def test_weights_beyond_f16_stay_in_fp32(scale, tmp_path):
    text = "(float[4,8] x) => (float[4,8] y) { y = MatMul(x, w) }"
    source = write(tmp_path / "model.onnx", text, w=normal(8, 8) * f32(scale))
    assert not computed_in_half(check(source, "f16", {"x": normal(4, 8)}), "f16")


def test_a_square_between_products_stays_in_fp32(tmp_path):
    text = "(float[4,8] x) => (float[4,8] y) { a = MatMul(x, w) s = Mul(a, a) y = MatMul(s, w) }"
    source = write(tmp_path / "model.onnx", text, w=(8, 8))
    assert computed_in_half(check(source, "f16", {"x": normal(4, 8)}), "f16") == {"a", "y"}


def test_named_products_can_stay_in_fp32(tmp_path):
    text, weights, _, _ = CASES["convolutions"]
    source = write(tmp_path / "model.onnx", text, **weights)
    assert half.convert(source, "f16", tmp_path / "half.onnx", exact={"a", "c"}) == ["l"]
    assert computed_in_half(tmp_path / "half.onnx", "f16") == {"l"}
