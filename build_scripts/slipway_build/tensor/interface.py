"""Gives a source's ONNX graph the inputs and outputs that its signature promises."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from slipway.signature import Signature
from slipway.wire import Tensors, TensorSpec
from slipway_build.graphs import editing


def output_specs(
    model: ir.Model | None, datatypes: Mapping[str, str], seen: Sequence[Tensors], batched: bool
) -> tuple[TensorSpec, ...]:
    """A size is fixed if the graph says so and every run agreed. Exporters are often wrong."""
    declared = {value.name: value.shape for value in model.graph.outputs} if model else {}
    specs = []
    for name, datatype in datatypes.items():
        shapes = {outputs[name].shape for outputs in seen}
        rank = max(map(len, shapes))
        said = declared.get(name)
        said_dims = (1,) if said is not None and not said.rank() else tuple(said or ())
        dims = [
            size
            if len(said_dims) == rank
            and isinstance(size := said_dims[axis], int)
            and all(shape[axis : axis + 1] == (size,) for shape in shapes)
            else -1
            for axis in range(rank)
        ]
        specs.append(TensorSpec(name, datatype, (-1, *dims[1:]) if batched else tuple(dims)))
    return tuple(specs)


def conform(model: ir.Model, signature: Signature) -> None:
    """Axes that have one size become fixed, since engines compile better for those."""
    model.ir_version = max(model.ir_version, 4)  # before it, each weight had to be an input too
    passes.RemoveInitializersFromInputsPass()(model)
    passes.LiftConstantsToInitializersPass()(model)  # only these can be saved outside the file
    graph = model.graph
    for node in graph:
        for value in node.outputs:
            value.shape = None  # made for the source's own input shapes
    tied = {axis: f"tied_{n}" for n, group in enumerate(signature.tied_axes) for axis in group}
    for number, value in enumerate(graph.inputs):
        span = signature.ranges[str(value.name)]
        is_scalar = value.shape is not None and not value.shape.rank()
        # Engines take axes of one name to be equal.
        value.shape = ir.Shape(
            low if low == high else tied.get((str(value.name), axis), f"input_{number}_{axis}")
            for axis, (low, _, high) in enumerate(span.axes)
        )
        if is_scalar:
            reshape_input(graph, value, constant(graph, []), list(value.uses()))
    specs = {spec.name: spec for spec in signature.outputs}
    for place, value in enumerate(graph.outputs):
        dims = specs[str(value.name)].dims
        if dims in ((1,), (-1,)) and not value.is_graph_input():
            value = graph.outputs[place] = _flattened(graph, value)  # it may be a scalar
        if not value.is_graph_input():
            value.shape = ir.Shape(None if size < 0 else size for size in dims)
    graph.sort()
    passes.NameFixPass()(model)


def constant(graph: ir.Graph, values: Sequence[int]) -> ir.Value:
    return editing.constant(graph, np.array(values, np.int64))


def reshape_input(
    graph: ir.Graph, value: ir.Value, target: ir.Value, readers: Sequence[tuple[ir.Node, int]]
) -> ir.Node:
    """Put a Reshape between an input and `readers`. The graph then needs sorting."""
    reshape = ir.node("Reshape", [value, target], graph=graph)
    reshape.outputs[0].type = value.type
    for node, place in readers:
        node.replace_input_with(place, reshape.outputs[0])
    return reshape


def _flattened(graph: ir.Graph, value: ir.Value) -> ir.Value:
    (flat,) = ir.node("Reshape", [value, constant(graph, [-1])], graph=graph).outputs
    name, value.name = value.name, f"{value.name}.unflattened"
    flat.name, flat.type = name, value.type
    return flat
