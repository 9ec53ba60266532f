"""Small ONNX graphs, written as text."""

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator


def write(path, text, opset=21, **weights):
    """`text` is a signature and a body. A weight is an array, or the shape of a random one."""
    version = 10 if opset > 8 else 3
    model = onnx.parser.parse_model(f'<ir_version: {version}, opset_import: ["": {opset}]> g{text}')
    random = np.random.default_rng(0)
    for name, given in weights.items():
        if isinstance(given, tuple):
            given = (random.standard_normal(given) / 4).astype(np.float32)
        tensor = numpy_helper.from_array(np.asarray(given), name)
        model.graph.initializer.append(tensor)
        if version == 3:
            declared = onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
            model.graph.input.append(declared)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


WORDS_SHAPE = ["--shape", "ids=1x2:4x8:16x24"]


def words(path, seed=0):
    """Pools the vectors of `ids` under `mask`, and scores them. Its rows are independent."""
    text = """(int64[N,T] ids, float[N,T] mask) => (float[N,20] scores, int64[N,1] best) {
        vectors = Gather(table, ids) column = Unsqueeze(mask, last) kept = Mul(vectors, column)
        pooled = ReduceSum<keepdims=0>(kept, middle) scores = MatMul(pooled, head)
        best = ArgMax<axis=1>(scores) }"""
    weights = {"table": normal(50, 32, seed=seed), "head": normal(32, 20, seed=seed + 1)}
    return write(path, text, last=np.array([2]), middle=np.array([1]), **weights)


def words_inputs(rows, length, seed=0):
    random = np.random.default_rng(seed)
    ids = random.integers(50, size=(rows, length))
    return {"ids": ids, "mask": random.random((rows, length), np.float32)}


def answers(graph, inputs):
    """By ONNX's own evaluator, which no engine shares."""
    evaluator = ReferenceEvaluator(onnx.load(graph))
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def assert_same(found, wanted, tolerance=1e-4):
    assert list(found) == list(wanted)
    for name, array in wanted.items():
        np.testing.assert_allclose(found[name], np.atleast_1d(array), tolerance, tolerance)
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape or (1,))
