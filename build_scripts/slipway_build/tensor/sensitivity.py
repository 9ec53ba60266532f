"""Measures how much each product's rounding to bf16 moves a model's answers."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from slipway.wire import Tensors
from slipway_backend import engines
from slipway_backend.cores import Threads
from slipway_build.graphs import editing
from slipway_build.graphs.files import save
from slipway_build.tensor import comparing

# With this for k, `k * x - (k * x - x)` rounds an fp32 to bf16's 8 bits (Veltkamp). With 1 it is x.
_ROUNDING, _EXACT = np.array(65537, np.float32), np.array(1, np.float32)
# Casting an element on the way in or out takes as long as this many multiply-adds in fp32 add.
_CAST_COST = 100


class Product(NamedTuple):
    # Of its output.
    name: str
    squared_error: float
    # Of keeping it in fp32, in multiply-adds.
    cost: float


def measure(graph: Path, names: Sequence[str], samples: Sequence[Tensors]) -> list[Product]:
    """One run for each product and sample, of a graph whose inputs turn each rounding on."""
    if not names:
        return []
    model = ir.load(graph)
    outputs = [str(value.name) for value in model.graph.outputs]
    nodes = {str(node.outputs[0].name): node for node in model.graph if node.outputs}
    kinds = {name: nodes[name].op_type for name in names if name in nodes}
    weights = {name: _instrument(model.graph, nodes[name], name) for name in kinds}
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    save(model, switched := graph.with_suffix(".switched.onnx"))
    threads = Threads.fit()
    runner = engines.get("onnxruntime").load(switched, "f32", threads, None)
    off = {f"{name}.switch": _EXACT for name in kinds}
    plain = {key: array for own in weights.values() for key, array in own.items()}
    exact = [runner.run({**sample, **off, **plain}) for sample in samples]

    def product(name: str) -> Product:
        rounded = {key: _rounded(array) for key, array in weights[name].items()}
        feeds = {**off, **plain, **rounded, f"{name}.switch": _ROUNDING}
        errors = [
            comparing.worst(runner.run({**sample, **feeds}), {key: base[key] for key in outputs})
            for sample, base in zip(samples, exact, strict=True)
        ]
        left, right, result = (exact[0][f"{name}.shape{place}"].tolist() for place in range(3))
        depth = math.prod(right[1:]) if kinds[name].startswith("Conv") else left[-1]
        cost = math.prod(result) * (depth + _CAST_COST) + math.prod(left) * _CAST_COST
        return Product(name, float(np.mean(np.square(errors))), max(cost, 1))

    with ThreadPoolExecutor(threads.streams) as pool:
        return list(pool.map(product, kinds))


def _instrument(graph: ir.Graph, node: ir.Node, name: str) -> dict[str, NDArray[Any]]:
    """Returns its weights, which become inputs: rounding those in each run would take long."""

    def add_input(key: str, shape: Sequence[int]) -> ir.Value:
        graph.inputs.append(ir.val(key, ir.DataType.FLOAT, list(shape)))
        return graph.inputs[-1]

    op = partial(editing.add, graph)

    def switched(value: ir.Value) -> ir.Value:
        scaled = op("Mul", value, switch)
        return op("Sub", scaled, op("Sub", scaled, value))

    switch, weights, result = add_input(f"{name}.switch", ()), {}, node.outputs[0]
    for place, value in enumerate(node.inputs[:2]):
        assert value is not None
        if value.const_value is None:
            node.replace_input_with(place, switched(value))
        else:
            array = weights[f"{name}.weights{place}"] = value.const_value.numpy()
            node.replace_input_with(place, add_input(f"{name}.weights{place}", array.shape))
    readers, rounded = list(result.uses()), switched(result)
    for reader, place in readers:
        reader.replace_input_with(place, rounded)
    if result.is_graph_output():
        graph.outputs[graph.outputs.index(result)] = rounded
        result.name, rounded.name, rounded.type = f"{name}.exact", name, result.type
    for place, value in enumerate([*node.inputs[:2], result]):
        assert value is not None
        graph.outputs.append(op("Shape", value))
        graph.outputs[-1].name, graph.outputs[-1].dtype = f"{name}.shape{place}", ir.DataType.INT64
    return weights


def _rounded(array: NDArray[Any]) -> NDArray[Any]:
    scaled = array * _ROUNDING
    return np.asarray(scaled - (scaled - array))
